"""The tables and the plot of `benchmarks.rows.dirty`."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.rows.data import KINDS, TASKS

OURS, REFERENCE = "ClipRows", "auto"
LEVEL_ONE, CAREFUL = "level 1", "level 1, cleaned"
# These fit their scaling on the dirty rows.
RAW = DIRTY_SCALING, LAYER, LAYER_AND_ROWS = (
    "dirty scaling, ClipRows",
    "layer",
    "layer, ClipRows",
)
_SETTING = ["task", "batch", "normalizes"]
_CELL = [*_SETTING, "kind", "share"]
_LIMITS = {"clean": 1.01} | dict.fromkeys(KINDS, 1.03)


def cells(results: pd.DataFrame) -> pd.DataFrame:
    """Return each method's mean loss over that of its optimizer on clean rows.

    A cell passes within its limit, or within two standard errors of the difference.
    """
    results = results.assign(loss=results.loss.fillna(np.inf))
    losses = results.groupby([*_CELL, "method"]).loss.agg(["mean", "sem"]).reset_index()
    losses["against"] = np.where(
        losses.method.isin([OURS, REFERENCE, *RAW]), REFERENCE, LEVEL_ONE
    )
    clean = losses[losses.kind == "clean"].drop(columns=["kind", "share", "against"])
    both = losses.merge(
        clean.rename(columns={"method": "against"}),
        on=[*_SETTING, "against"],
        suffixes=("", "_clean"),
    )
    both["ratio"] = both["mean"] / both.mean_clean
    both["is_close"] = both.ratio <= both.kind.map(_LIMITS)
    is_noise = both["mean"] - both.mean_clean <= 2 * np.hypot(
        both["sem"], both.sem_clean
    )
    both["passes"] = both.is_close | (is_noise & np.isfinite(both.ratio))
    return both[both.method != REFERENCE]


def tables(results: pd.DataFrame) -> str:
    found = cells(results)
    dirty, ours = found[found.kind != "clean"], found[found.method == OURS]
    dirty = dirty.assign(
        half=["tuned" if TASKS[t].was_tuned_on else "held out" for t in dirty.task],
        whole="all",
    )
    clean = results[results.kind == "clean"]
    on_clean = ours[ours.kind == "clean"].groupby("task").ratio.agg(["min", "max"])
    touched = clean[clean.method == OURS].groupby("task")[["left_out", "clipped"]].max()
    misses = ours[~ours.passes & (ours.kind != "clean")]
    spending = clean[clean.task == "spending"]
    both = dirty.pivot_table("mean", _CELL, "method")
    parts = {
        "Share of dirty cells that pass": pd.concat(
            [
                dirty.pivot_table("passes", by, "method")
                for by in ("task", "half", "batch", "kind", "whole")
            ]
        ),
        "The same, by the 3% alone": pd.concat(
            [dirty.pivot_table("is_close", by, "method") for by in ("half", "whole")]
        ),
        "Number of cells": dirty.pivot_table("passes", "half", "method", "count"),
        "Median and worst ratio": dirty.pivot_table(
            "ratio", "kind", "method", ["median", "max"]
        ),
        "Our loss over each peer's, on the same rows": both.rdiv(
            both.get(OURS, np.nan), axis=0
        ).quantile([0.5, 0.9, 1], interpolation="higher"),
        "Our misses": misses.set_index(_CELL)[["ratio"]],
        "On clean rows: our ratio, and the most rows touched": on_clean.join(
            100 * touched.add_suffix(" %")
        ),
        "On clean rows: the loss": clean.pivot_table("loss", "task", "method"),
        "Where large rows are the signal: their loss": _on_large_rows(clean),
        "Mean prediction of spending, over the true mean": spending.pivot_table(
            "mean", ["batch", "normalizes"], "method"
        ),
    }
    return "\n\n".join(
        f"{title}\n{table.to_string(float_format='{:.4g}'.format)}"
        for title, table in parts.items()
        if len(table)
    )


def on_raw_rows(results: pd.DataFrame) -> str:
    found = cells(results)
    found = found[found.method.isin(RAW)]
    passes = [found.pivot_table("passes", by, "method") for by in ("task", "kind")]
    whole = (
        found[found.kind != "clean"].groupby("method").passes.mean().rename("all dirty")
    )
    ratios = found.pivot_table("ratio", "kind", "method", ["median", "max"])
    tables = pd.concat([*passes, whole.to_frame().T]), ratios
    text = "\n\n".join(x.to_string(float_format="{:.3g}".format) for x in tables)
    return f"With the scaling fitted on the dirty rows: passes, and ratios\n{text}"


def _on_large_rows(clean: pd.DataFrame) -> pd.DataFrame:
    """Return the loss with the callback over that without, and its standard error."""
    events = clean[[TASKS[name].form == "events" for name in clean.task]]
    if not {OURS, REFERENCE} <= set(events.method):
        return pd.DataFrame()
    losses = events.pivot_table("large_loss", [*_SETTING, "seed"], "method")
    reference = losses[REFERENCE].groupby(_SETTING).mean()
    changes = (losses[OURS] - losses[REFERENCE]).groupby(_SETTING)
    return pd.DataFrame(
        {
            REFERENCE: reference,
            "ratio": 1 + changes.mean() / reference,
            "error": changes.sem() / reference,
        }
    )


def plot(results: pd.DataFrame, path: Path) -> None:
    from matplotlib.figure import Figure

    found = cells(results)
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, len(KINDS), sharey=True)
    labels = {
        LEVEL_ONE: "Keras' Adam, global_clipnorm=1",
        CAREFUL: "the same, with Huber's loss, NaN rows dropped and features clipped",
        OURS: "ClipAdam with ClipRows",
    }
    titles = ["A NaN", "A placeholder, -999", "Wrong units", "A wild target"]
    rng, ceiling = np.random.default_rng(0), 10
    for axes, kind, title in zip(panels, KINDS, titles, strict=True):
        for position, (method, label) in enumerate(labels.items()):
            ratios = found.ratio[(found.kind == kind) & (found.method == method)]
            places = position + rng.uniform(-0.3, 0.3, len(ratios))
            axes.semilogy(
                places, ratios.clip(upper=ceiling), ".", ms=4, alpha=0.6, label=label
            )
        axes.axhline(1, color="gray", lw=0.5, zorder=0)
        axes.set(title=title, xticks=[])
    panels[0].set_yticks([1, 2, 5, ceiling], ["1", "2", "5", "10 or more,\nor NaN"])
    panels[0].set_yticks([], minor=True)
    panels[0].set_ylabel("test loss, over that from clean rows")
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        loc="outside lower center",
        markerscale=3,
        frameon=False,
    )
    figure.savefig(path, dpi=110)
