"""Tables and a chart of loss ratios, from the losses of `compare.py`."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

# By task and contender. Each array is by schedule, rate and seed.
Losses = Mapping[str, Mapping[str, np.ndarray]]
# Takes log losses, and returns those of each seed for each figure in a cell.
View = Callable[[np.ndarray], list[np.ndarray]]
# A run that diverges counts as this many times the task's best loss.
_LOST = 1e6


def by_schedule(logs: np.ndarray) -> list[np.ndarray]:
    """The best rate when it decays, and the best when it is constant."""
    return [min(rates, key=np.mean) for rates in logs]


def tuned(logs: np.ndarray) -> list[np.ndarray]:
    """The best rate and schedule."""
    return [min(by_schedule(logs), key=np.mean)]


def untuned(logs: np.ndarray) -> list[np.ndarray]:
    """The mean over all rates and schedules."""
    return [logs.mean(axis=(0, 1))]


class Ratio(NamedTuple):
    """The logarithm of a loss over a peer's, with its standard error over seeds."""

    log: float
    error: float

    @classmethod
    def of(cls, gaps: np.ndarray) -> "Ratio":
        """Summarize each seed's difference of logarithms. One seed gives no error."""
        error = gaps.std(ddof=1) / len(gaps) ** 0.5 if len(gaps) > 1 else 0.0
        return cls(gaps.mean(), error)

    def __str__(self) -> str:
        value = np.exp(self.log)
        text = f"{value:.2f}" if value < 10 else f"{value:,.0f}"
        is_clearly_worse = self.log > max(np.log(1.05), 2 * self.error)
        return f"**{text}**" if is_clearly_worse else text


def ratios(own: np.ndarray, peer: np.ndarray, view: View) -> list[Ratio]:
    """Compare two contenders seed by seed."""
    lost = _LOST * np.nanmin([own, peer])
    views = (view(np.log(np.fmin(losses, lost))) for losses in (own, peer))
    return [Ratio.of(a - b) for a, b in zip(*views, strict=True)]


def table(
    losses: Losses, tasks: Iterable[str], peers: Mapping[str, str], view: View = tuned
) -> str:
    """Return each contender's loss over that of its peer, as Markdown."""

    def cell(task: str, name: str) -> str:
        each = ratios(losses[task][name], losses[task][peers[name]], view)
        return " / ".join(map(str, each))

    rows = ([task, *(cell(task, name) for name in peers)] for task in tasks)
    return markdown(["Task", *peers], rows)


def markdown(titles: list[str], rows: Iterable[list[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def chart(losses: Losses, peers: Mapping[str, str]) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, spread = figure.subplots(), np.linspace(-0.25, 0.25, len(losses))
    for place, (name, peer) in enumerate(peers.items()):
        logs = [ratios(x[name], x[peer], tuned)[0].log for x in losses.values()]
        axes.scatter(np.exp(np.minimum(logs, np.log(10))), place + spread, 14, "C0")
    axes.axvline(1, color="0.6", zorder=0)
    axes.set_xscale("log")
    axes.set_xticks([0.1, 0.3, 1, 3, 10], ["0.1", "0.3", "1", "3", "10 or more"])
    axes.set_yticks(range(len(peers)), list(peers))
    axes.invert_yaxis()
    axes.set_xlabel("loss over that of Keras' level 1, on each task: lower is better")
    return figure
