"""The diagnostics' plots. Matplotlib is imported only when one is drawn."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import keras
import numpy as np

from keras_clipada._extras import require
from keras_clipada.diagnostics.tails import TailMetrics

_NAMED_VARIABLES = 8
_DRAWN_POINTS = 100
_DRAWN_ROWS = 50


def _axes(ax: Any, height: float = 3.8) -> Any:
    if ax is not None:
        return ax
    pyplot = require("matplotlib.pyplot", keras.backend.backend())
    return pyplot.subplots(figsize=(7.5, height), layout="constrained")[1]


def _legend_below(ax: Any, columns: int, **options: Any) -> None:
    legend = ax.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        # Room for the ticks and the label, in units of the font size.
        borderaxespad=3.6,
        ncols=columns,
        frameon=False,
        columnspacing=1.0,
        handletextpad=0.4,
        **options,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def norms_and_level(
    trace: dict[str, np.ndarray],
    spike: tuple[float, int, str] | None,
    level_label: str,
    ax: Any,
) -> Any:
    ax = _axes(ax)
    steps, norms, levels = trace["step"], trace["norm"], trace["level"]
    clipped, skipped = trace["clipped"], trace["skipped"]
    for label, color, shown in (
        ("not clipped", "C0", ~clipped & ~skipped),
        ("clipped", "C1", clipped),
    ):
        ax.plot(steps[shown], norms[shown], ".", ms=3, color=color, label=label)
    if (shown := np.isfinite(levels) & (levels > 0)).any():
        ax.plot(steps[shown], levels[shown], "k", lw=1.2, label=level_label)
    if (shown := skipped & np.isfinite(norms)).any():
        ax.plot(steps[shown], norms[shown], "x", ms=3, color="C3", label="skipped")
    if (shown := ~np.isfinite(norms)).any():
        # They have no height, so they go along the top edge.
        top, edge = np.full(shown.sum(), 0.985), ax.get_xaxis_transform()
        ax.plot(
            steps[shown], top, "v", ms=3, c="C3", transform=edge, label="not finite"
        )
    if spike is not None:
        norm, step, variable = spike
        ax.plot(step, norm, "o", mfc="none", ms=9, color="C3")
        ax.set_title(
            f"Largest norm: {norm:.3g} at step {step}, mostly in {variable}",
            fontsize="medium",
            parse_math=False,
        )
        ax.set(yscale="log", ymargin=0.08)
    ax.set(xlabel="step", ylabel="global gradient norm")
    _legend_below(ax, 5, markerscale=2.5)
    return ax


def variable_norms(
    steps: np.ndarray, norms: np.ndarray, names: Sequence[str], ax: Any
) -> Any:
    ax = _axes(ax, height=5.0)
    # Single steps would draw one tangle. The largest of each few keeps the spikes.
    width = -(-len(steps) // _DRAWN_POINTS)
    starts = np.arange(0, len(steps), width)
    steps, norms = steps[starts], np.fmax.reduceat(norms, starts)
    order = np.argsort(-np.fmax.reduce(norms), kind="stable")
    named, rest = order[:_NAMED_VARIABLES], order[_NAMED_VARIABLES:]
    # Matplotlib's eighth colour is the grey of the rest.
    lines = [
        ax.plot(steps, norms[:, i], lw=0.9, color=f"C{rank + (rank > 6)}")[0]
        for rank, i in enumerate(named)
    ]
    labels = [names[i] for i in named]
    if len(rest):
        lines += ax.plot(steps, norms[:, rest], lw=0.5, color="0.8", zorder=1)[:1]
        labels += [f"{len(rest)} more"]
    ax.set_yscale("log", nonpositive="mask")
    each = f", largest of every {width}" * (width > 1)
    ax.set(xlabel="step", ylabel=f"gradient norm{each}")
    columns = 2 if max(map(len, labels)) <= 40 else 1
    _legend_below(ax, columns, handles=lines, labels=labels)
    return ax


def outlier_rows(
    rows: np.ndarray, norms: np.ndarray, sample: np.ndarray, ax: Any
) -> Any:
    rows, norms = rows[:_DRAWN_ROWS], norms[:_DRAWN_ROWS]
    ax = _axes(ax, height=2.0 + 0.16 * len(rows))
    heights, is_finite = np.arange(len(rows)), np.isfinite(norms)
    if len(sample):
        low, typical, high = np.quantile(sample, [0.05, 0.5, 0.95])
        ax.axvspan(low, high, color="0.9", label="90% of the rows")
        ax.axvline(typical, color="k", lw=1.2, label="typical norm")
    ax.plot(norms[is_finite], heights[is_finite], "o", color="C1", label="largest")
    if not is_finite.all():
        right, edge = np.full((~is_finite).sum(), 0.985), ax.get_yaxis_transform()
        ax.plot(
            right, heights[~is_finite], ">", c="C3", transform=edge, label="not finite"
        )
    if (sample > 0).any():
        ax.set(xscale="log", xmargin=0.08)
    else:
        ax.set_xticks([])
    ax.set_yticks(heights, map(str, rows), fontsize="small")
    ax.set(xlabel="norm of the row's gradient", ylabel="row", ylim=(len(rows), -1))
    ax.grid(axis="y", color="0.93")
    _legend_below(ax, 4)
    return ax


def tail_title(tails: TailMetrics) -> str:
    return f"rho_mR = {tails.rho_mild:,.1f}, rho_eR = {tails.rho_extreme:,.0f}"


def noise_histogram(norms: np.ndarray, title: str, ax: Any) -> Any:
    ax = _axes(ax)
    counts, edges, _ = ax.hist(norms, bins=50, label="noise norms")
    if norms.std() > 0:
        normal = NormalDist(norms.mean(), norms.std())
        x = np.linspace(edges[0], edges[-1], 300)
        scale = len(norms) * (edges[1] - edges[0])
        ax.plot(
            x, [scale * normal.pdf(point) for point in x], "k", label="normal curve"
        )
    # On a linear axis, the single batches that make up the tail could not be seen.
    ax.set(yscale="log", ylim=(0.5, 2 * counts.max()))
    ax.set_title(title, fontsize="medium")
    ax.set(xlabel="|minibatch gradient - full gradient|", ylabel="batches")
    ax.legend(loc="upper right")
    return ax
