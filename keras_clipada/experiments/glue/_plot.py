"""Finished runs side by side: the paper's Figures 3, 7 and 8, and a table."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from keras_clipada._extras import require
from keras_clipada.experiments._errors import InputError
from keras_clipada.experiments.glue import _results, _spread
from keras_clipada.experiments.glue._results import Studies

# With fewer runs, the 5th and 95th percentiles lie outside the sample.
_FEWEST_FOR_A_BAND = 20
# With fewer, hardly any outcome of the test of spread could be significant.
_FEWEST_FOR_A_TEST = 5


def plot(folders: list[Path], out: Path, optimizers: list[str] | None) -> None:
    """Print the final scores of the runs in `folders`, and draw one figure a task."""
    figures = require("matplotlib.figure")
    studies = _results.gather(folders)
    if optimizers:
        studies = _only(optimizers, studies)
    notes = _results.compare_settings(studies)
    out.mkdir(parents=True, exist_ok=True)
    _print_scores(studies)
    for note in notes:
        print(f"{note}\n")
    _print_spreads(studies)
    for task in dict.fromkeys(task for task, _ in studies):
        figure = figures.Figure(figsize=(9, 4), layout="constrained")
        ax = figure.subplots()
        for (its_task, optimizer), runs in studies.items():
            if its_task == task:
                _draw(ax, optimizer, runs)
        ax.set(title=task, xlabel="step", ylabel="validation loss")
        for text in figure.legend(loc="outside right upper").get_texts():
            text.set_parse_math(False)
        figure.savefig(out / f"{task}.png", dpi=100)
        print(f"Saved {out / f'{task}.png'}")


def _only(optimizers: list[str], studies: Studies) -> Studies:
    present = sorted({optimizer for _, optimizer in studies})
    for name in optimizers:
        if name.lower() not in map(str.lower, present):
            raise InputError(
                f"--optimizer {name}: the folders have no run of it. "
                f"They have: {', '.join(present)}."
            )
    wanted = set(map(str.lower, optimizers))
    return {key: runs for key, runs in studies.items() if key[1].lower() in wanted}


def _print_scores(studies: Studies) -> None:
    row = "{:<5} {:<26}{:>5}  {:<25}{:<25}{:<25}{}"
    print("Median of the last scores, with an interval for that median.\n")
    print(row.format("task", "optimizer", "seeds", *_results.SCORES, "confidence"))
    for (task, optimizer), runs in studies.items():
        rank, confidence = median_interval(len(runs))
        cells = []
        for name in _results.SCORES:
            x = np.sort(_scores(runs, name)[:, -1])
            interval = f" ({x[rank]:.3f} to {x[-1 - rank]:.3f})" if len(x) > 1 else ""
            cells.append(f"{np.median(x):.3f}{interval}")
        shown = f"{confidence:.0%}" if len(runs) > 1 else ""
        print(row.format(task, optimizer, len(runs), *cells, shown).rstrip())
    print()


def _print_spreads(studies: Studies) -> None:
    losses = {
        key: _scores(runs, "val_loss")[:, -1]
        for key, runs in studies.items()
        if len(runs) >= _FEWEST_FOR_A_TEST
    }
    for (task, optimizer), own in losses.items():
        if optimizer != "Adam" and (task, "Adam") in losses:
            found = _spread.compare(own, losses[task, "Adam"])
            print(
                f"On {task}, the last loss lies on average {found.own:.4f} from its "
                f"median with {optimizer}, and {found.other:.4f} with Adam.\n"
                f"Permutation test for a smaller spread: p = {found.p:.4f}\n"
            )


def median_interval(n: int) -> tuple[int, float]:
    """Return how many of `n` sorted values to drop at each end, and the confidence.

    The rest span the true median with 95% confidence or more, if `n` allows that.
    """
    below = require("scipy.stats").binom(n, 0.5)
    dropped = max(int(below.ppf(0.025)) - 1, 0)
    return dropped, 1 - 2 * below.cdf(dropped)


def _scores(runs: list[_results.Run], name: str) -> np.ndarray:
    """Return a row for each run. A loss that was not finite counts as the worst."""
    return np.array(
        [[math.inf if p[name] is None else p[name] for p in r.curve] for r in runs]
    )


def _draw(ax: Any, optimizer: str, runs: list[_results.Run]) -> None:
    steps, losses = [p["step"] for p in runs[0].curve], _scores(runs, "val_loss")
    label = f"{optimizer}, {len(runs)} seed{'s' * (len(runs) > 1)}"
    (line,) = ax.plot(steps, np.median(losses, axis=0), ".-", lw=2, label=label)
    if len(runs) >= _FEWEST_FOR_A_BAND:
        band = np.percentile(losses, [5, 95], axis=0, method="nearest")
        ax.fill_between(steps, *band, color=line.get_color(), alpha=0.2, lw=0)
    else:
        ax.plot(steps, losses.T, color=line.get_color(), lw=0.7, alpha=0.5)
