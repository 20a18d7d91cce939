"""Tables and a chart from the losses of `networks.py`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

SCHEDULES = ("decaying", "constant")
# A run that diverges counts as this loss.
_LOST = 1000.0
_GOOD = 0.25


class Regret(NamedTuple):
    value: float
    error: float

    @property
    def is_poor(self) -> bool:
        return self.value > max(_GOOD, 2 * self.error)


@dataclass
class Results:
    """`losses[task][contender]` is by schedule, rate and seed."""

    losses: dict[str, dict[str, np.ndarray]]
    fixed: Collection[str]
    held_out: Collection[str]

    def cases(self) -> list[tuple[str, int]]:
        return [(task, s) for task in self.losses for s in range(len(SCHEDULES))]

    def logs(self, task: str, schedule: int, name: str) -> np.ndarray:
        return np.log(np.fmin(self.losses[task][name][schedule], _LOST))

    def tuned(self, task: str, schedule: int, name: str) -> np.ndarray:
        """Return each seed's log loss, at the rate with the lowest mean."""
        return min(self.logs(task, schedule, name), key=np.mean)

    def gaps(self, task: str, name: str, peer: str) -> np.ndarray:
        """Return each seed's log(loss / peer's), each at its best rate and schedule."""
        own, peers = (
            min((self.tuned(task, s, each) for s in range(len(SCHEDULES))), key=np.mean)
            for each in (name, peer)
        )
        return own - peers

    def ends(self, task: str, schedule: int) -> tuple[str, str]:
        """Return the best and the worst of the fixed levels."""
        order = sorted(self.fixed, key=lambda n: self.tuned(task, schedule, n).mean())
        return order[0], order[-1]

    def regret(self, task: str, schedule: int, name: str) -> Regret:
        """Return log(loss / best) / log(worst / best). Seeds are compared in pairs."""
        names = name, *self.ends(task, schedule)
        own, best, worst = (self.tuned(task, schedule, each) for each in names)
        each_seed = (own - best) / np.mean(worst - best)
        return Regret(each_seed.mean(), each_seed.std(ddof=1) / len(each_seed) ** 0.5)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def regrets(results: Results, names: Sequence[str]) -> str:
    def cell(regret: Regret) -> str:
        text = f"{regret.value:.2f} ±{regret.error:.2f}"
        return f"**{text}**" if regret.is_poor else text

    def row(case: tuple[str, int]) -> list[str]:
        ends = results.ends(*case)
        best, worst = (np.exp(results.tuned(*case, end).mean()) for end in ends)
        level = ends[0].split()[-1].replace("clipping", "none")
        title = f"{case[0]}, {SCHEDULES[case[1]]}"
        cells = (cell(results.regret(*case, name)) for name in names)
        return [title, f"{level}: {best:.4g} to {worst:.4g}", *cells]

    rows = []
    for title, is_held_out in (("chosen on", False), ("held out", True)):
        cases = [
            c for c in results.cases() if (c[0] in results.held_out) == is_held_out
        ]
        means = [np.mean([results.regret(*c, n).value for c in cases]) for n in names]
        rows += [
            *map(row, cases),
            [f"*Mean, {title}*", "", *(f"*{m:.2f}*" for m in means)],
        ]
    return _table(["Task, rate", "Best level: loss", *names], rows)


def over_rates(results: Results, names: Sequence[str]) -> str:
    """The geometric mean over all rates, schedules and seeds, over the best level's."""

    def ratio(task: str, name: str) -> float:
        gaps = [
            results.logs(task, s, name).mean()
            - results.tuned(task, s, results.ends(task, s)[0]).mean()
            for s in range(len(SCHEDULES))
        ]
        return np.exp(np.mean(gaps))

    rows = ([task, *(_ratio(ratio(task, n)) for n in names)] for task in results.losses)
    return _table(["Task", *names], rows)


def beside(results: Results, names: Sequence[str], peer: str) -> str:
    """The loss over a peer's, each at its best rate and schedule."""
    rows = (
        [task, *(_ratio(np.exp(results.gaps(task, n, peer).mean())) for n in names)]
        for task in results.losses
    )
    return _table(["Task", *names], rows)


def paired(results: Results, peers: Mapping[str, str]) -> str:
    """As `beside`, with a peer for each name. A clear difference is bold."""

    def cell(task: str, name: str) -> str:
        gaps = results.gaps(task, name, peers[name])
        error, text = gaps.std(ddof=1) / len(gaps) ** 0.5, _ratio(np.exp(gaps.mean()))
        return f"**{text}**" if abs(gaps.mean()) > max(0.01, 2 * error) else text

    rows = ([task, *(cell(task, name) for name in peers)] for task in results.losses)
    return _table(["Task", *peers], rows)


def _ratio(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:,.0f}"


def chart(results: Results, names: Sequence[str]) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, cases = figure.subplots(), results.cases()
    is_held_out = np.array([task in results.held_out for task, _ in cases])
    values = np.array([[results.regret(*c, n).value for c in cases] for n in names])
    places = np.arange(len(names))[:, None] + np.linspace(-0.25, 0.25, len(cases))
    for label, which in (("chosen on", ~is_held_out), ("held out", is_held_out)):
        axes.scatter(values[:, which], places[:, which], 14, label=label)
    axes.scatter(values.mean(1), range(len(names)), 500, "k", "|", label="mean")
    axes.axvspan(0, _GOOD, color="0.9", zorder=0)
    axes.set_xscale("symlog", linthresh=1, linscale=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_xlabel("regret: 0 is the best fixed level, and 1 the worst")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
