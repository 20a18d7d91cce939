"""Tables and a chart of the curves that `compare.py` measures."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import TypeAlias

import numpy as np
from matplotlib.figure import Figure

from benchmarks.networks.report import Ratio, markdown
from benchmarks.rates.sweep import Curve

Curves: TypeAlias = dict[str, Curve]
FAMILIES = ("factored Adam", "ClipSGD", "ClipRAdaGradD", "factored AdaGrad")
_CAPPED = "ClipAdam, capped"


def _ratio(own: np.ndarray, peer: np.ndarray) -> Ratio:
    """Compare seed by seed."""
    return Ratio.of(own - peer[: len(own)])


def _worst(ratios: Iterable[Ratio], allowed: float) -> str:
    """Return the highest ratio, in bold if it is clearly above `allowed`."""
    ratios = list(ratios)
    misses = [r for r in ratios if r.log > max(np.log(allowed), 2 * r.error)]
    text = _number(max(misses or ratios))
    return f"**{text}**" if misses else text


def _number(ratio: Ratio) -> str:
    value = np.exp(ratio.log)
    return f"{value:.2f}" if value < 9.5 else f"{value:.0f}" if value < 1e3 else "lost"


def _at(curve: Curve, places: Iterable[int], tuned: np.ndarray) -> str:
    return " / ".join(_number(_ratio(curve[place], tuned)) for place in places)


def _decaying(curves: Curves) -> dict[str, str]:
    tuned, capped, plain = curves["Adam"][0], curves[_CAPPED], curves["ClipAdam"]
    return {
        "Worst": _worst((_ratio(capped[k], tuned) for k in range(5)), 1.1),
        "Cost": _worst((_ratio(capped[k], plain[k]) for k in plain), 1.03),
        "Keras' Adam": _at(curves["Adam"], (2, 4), tuned),
        "Lamb": _at(curves["Lamb"], (0, 2, 4), tuned),
        "Adafactor": _at(curves["Adafactor"], (0, 2, 4), tuned),
    }


def _constant(curves: Curves) -> dict[str, str]:
    adam = curves["Adam, constant"]
    return {
        "Capped": _at(curves[f"{_CAPPED}, constant"], (0, 2, 4), adam[0]),
        "Keras' Adam": _at(adam, (2, 4), adam[0]),
    }


def _families(curves: Curves) -> dict[str, str]:
    def cell(plain: Curve, capped: Curve) -> str:
        cost = _worst([_ratio(capped[0], plain[0])], 1.03)
        high = _worst((_ratio(capped[k], plain[0]) for k in (2, 4)), 1.1)
        return f"{cost} / {high} / {_at(plain, [4], plain[0])}"

    present = (name for name in FAMILIES if name in curves)
    return {name: cell(curves[name], curves[f"{name}, capped"]) for name in present}


def tables(results: Mapping[str, Curves], tuned_on: Container[str]) -> list[str]:
    """Return the tables of `docs/benchmarks/rates.md`. A star marks a tuned-on task."""

    def table(cells: Callable[[Curves], dict[str, str]]) -> str:
        rows = {
            task + "\\*" * (task in tuned_on): row
            for task, curves in results.items()
            if (row := cells(curves))
        }
        titles = ["Task", *next(iter(rows.values()))]
        return markdown(titles, ([task, *row.values()] for task, row in rows.items()))

    return list(map(table, (_decaying, _constant, _families)))


def chart(results: Mapping[str, Curves]) -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    styles = {
        "Adam": {"label": "Keras' clipped Adam", "color": "C3"},
        "Lamb": {"label": "Lamb", "color": "0.6", "linestyle": ":"},
        "Adafactor": {"label": "Adafactor", "color": "0.6", "linestyle": "--"},
        _CAPPED: {
            "label": 'ClipAdam, rate_cap="auto"',
            "color": "C0",
            "linewidth": 2.5,
        },
    }
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (task, curves) in zip(panels, results.items(), strict=True):
        for name, style in styles.items():
            places = [place for place in curves[name] if place >= -1]
            losses = [np.exp(curves[name][place].mean()) for place in places]
            axes.plot(10 ** (np.array(places) / 2), losses, marker=".", **style)
        tuned = np.exp(curves["Adam"][0].mean())
        axes.set(xscale="log", ylim=(0.8 * tuned, 1.8 * tuned), title=task)
        axes.set_xticks([1, 10, 100], ["1", "10", "100"])
    panels[0].set_ylabel("test loss")
    figure.supxlabel("rate, as a multiple of the best one", fontsize="medium")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4
    )
    return figure
