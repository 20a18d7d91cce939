"""The training rows whose own gradients are the largest."""

import html
import math
import warnings
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_clipada import _checks
from keras_clipada._fit.screening import labels
from keras_clipada._keras import internals, model_calls
from keras_clipada.diagnostics import plots
from keras_clipada.diagnostics._gradients import check_model, measuring
from keras_clipada.diagnostics._minibatches import DataSet, minibatches
from keras_clipada.diagnostics._normalization import assign_missing_statistics
from keras_clipada.diagnostics._preprocessing import Preprocessed
from keras_clipada.diagnostics._rows import (
    FAULTS,
    Tally,
    causes_in,
    row_norms,
    screened_rows,
)
from keras_clipada.diagnostics._text import one_line
from keras_clipada.diagnostics.clip_rows import ClipRows

_HEADINGS = ("row", "norm", "x typical", "mostly in", "text")


@dataclass(frozen=True, repr=False, eq=False)
class OutlierReport:
    """What `gradient_outliers` returns. Print it, display it, or call `plot()`.

    Attributes:
        rows: The positions of the worst rows in one pass over the data: those with a
            reason first, then from the largest norm down.
        norms: The norm of each of those rows' own gradient. It is not finite for a row
            that has a reason.
        reasons: For each, "" or what is wrong with it: its gradient is not finite, its
            loss is not, or its label is not one of the classes.
        variables: For each, the path of the variable with the largest part of it, or
            of the first whose part is NaN.
        causes: Sentences that name the column, variable, layer or loss behind those
            reasons, and say what to do. Up to four batches are searched for them.
        texts: For each, the strings that it holds, joined by " | ", or "" if none.
        typical_norm: The median of all finite norms. Beyond 65,536 rows, it is that
            of a random sample of so many.
        non_finite: The number of rows that have a reason, listed or not.
        left_out: With `clip_rows`, the positions of all rows that it would leave out.
        clipped: The rows whose loss it would clip. Without it, both are None.
    """

    rows: np.ndarray
    norms: np.ndarray
    reasons: list[str]
    variables: list[str]
    causes: list[str]
    texts: list[str]
    typical_norm: float
    non_finite: int
    left_out: np.ndarray | None
    clipped: np.ndarray | None
    _total: int
    _sample: np.ndarray

    def plot(self, ax: Any = None) -> Any:
        """Draw up to 50 rows against the usual norms, and return Matplotlib's axes."""
        return plots.outlier_rows(self.rows, self.norms, self._sample, ax)

    def _summary(self) -> str:
        if self.non_finite == self._total:
            return f"None of the {self._total:,} rows has a finite loss and gradient."
        return (
            f"Gradients of {self._total:,} rows: the typical norm is "
            f"{self.typical_norm:.3g}. Not finite: {self.non_finite:,}."
            + self._screening()
        )

    def _screening(self) -> str:
        if self.left_out is None or self.clipped is None:
            return ""
        return (
            f" ClipRows would leave out {len(self.left_out):,} rows"
            f"{_first(self.left_out)}, and clip {len(self.clipped):,}"
            f"{_first(self.clipped)}."
        )

    def _table(self) -> list[tuple[str, ...]]:
        with np.errstate(all="ignore"):
            ratios = self.norms / self.typical_norm
        places = [
            f"({reason})" if reason else variable
            for variable, reason in zip(self.variables, self.reasons, strict=True)
        ]
        columns = zip(self.rows, self.norms, ratios, places, self.texts, strict=True)
        lines = [
            (str(row), f"{norm:.3g}", _times(ratio), place, one_line(text))
            for row, norm, ratio, place, text in columns
        ]
        return [line if any(self.texts) else line[:-1] for line in (_HEADINGS, *lines)]

    def __repr__(self) -> str:
        table = self._table()
        width = max(len(cells[3]) for cells in table)
        lines = [
            f"{row:>9}{norm:>11}{times:>12}  {place:{width}}  {''.join(text)}".rstrip()
            for row, norm, times, place, *text in table
        ]
        return "\n".join([self._summary(), *self.causes, *lines])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            inside = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)
            return f"<tr>{inside}</tr>"

        headings, *rows = self._table()
        lines = [line("th", headings), *(line("td", row) for row in rows)]
        # These classes keep a notebook from reading dollar signs as mathematics.
        table = '<table class="tex2jax_ignore mathjax_ignore">'
        start = '<p class="tex2jax_ignore mathjax_ignore">'
        causes = "".join(f"{start}{html.escape(cause)}</p>" for cause in self.causes)
        return f"<p>{self._summary()}</p>{causes}{table}{''.join(lines)}</table>"


def _first(rows: np.ndarray, most: int = 10) -> str:
    shown = [*map(str, rows[:most]), *["..."] * (len(rows) > most)]
    return f" ({', '.join(shown)})" if shown else ""


def _times(ratio: float) -> str:
    if not math.isfinite(ratio):
        return "-"
    return f"{ratio:,.0f}" if 100 <= ratio < 1e7 else f"{ratio:.3g}"


def gradient_outliers(
    model: keras.Model,
    x: Any,
    y: Any = None,
    batch_size: int | None = None,
    *,
    top: int = 20,
    clip_rows: ClipRows | None = None,
    verbose: bool = True,
) -> OutlierReport:
    """Find the rows whose gradients are the largest, or are not finite.

    Each row gets its own gradient, as a batch of one. So rows cannot cancel each other,
    and a row is found even if its loss looks ordinary. The model runs in inference
    mode, and is left as it was. A `BatchNormalization` that has not trained yet gets
    the statistics of up to 1,024 rows, and a stateful RNN starts each row from zeros.
    The cost is that of a few epochs, and the memory does not grow with the rows.

    Args:
        model: A compiled model. Wrong features show best before it is trained, and
            wrong labels afterwards.
        x: An array, a list or dict of arrays, or a data set of `(x, y)` or
            `(x, y, sample_weight)` batches that has a length: `tf.data.Dataset`,
            `DataLoader` or `PyDataset`. A row is its position in one pass, so a data
            set should not shuffle. A keras-hub task takes what its `fit` takes, such as
            a list of strings, and the report then shows each row's text.
        y: The targets, if `x` is arrays.
        batch_size: The most rows to work on at once: 32 for arrays, unless given. It
            is a matter of speed and memory.
        top: The number of rows to report.
        clip_rows: A `ClipRows`, to learn which rows it would leave out or clip with the
            model as it is now. It compares the rows of each batch, so give the
            `batch_size` that you train with. Arrays are shuffled for this, as in `fit`.
        verbose: Whether to show a progress bar.

    Examples:
        >>> import keras, numpy as np
        >>> from keras_clipada import gradient_outliers
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x, y = np.ones((64, 2)), np.ones(64)
        >>> y[7], x[40, 1] = 1e4, np.nan
        >>> gradient_outliers(model, x, y, top=2, verbose=False).rows.tolist()
        [40, 7]
    """
    check_model(model)
    tally = Tally(_checks.integer("top", top, 1))
    if not isinstance(clip_rows, ClipRows | None):
        raise _checks.rejected("clip_rows", "a `ClipRows()` or None", clip_rows)
    raw = minibatches(x, y, batch_size)
    source = Preprocessed(model, raw)
    if isinstance(raw, DataSet) and raw.changes():
        warnings.warn(
            "The data set starts differently on each pass. If it shuffles, the "
            "reported rows are positions in a pass that you cannot repeat: turn the "
            "shuffling off.",
            stacklevel=2,
        )
    progress = keras.utils.Progbar(len(source), verbose=int(verbose), unit_name="batch")
    with measuring(model, source):
        assign_missing_statistics(model, source)
        with model_calls.losses_through(model, labels.marking):
            for batch, norms in row_norms(model, raw.everything()):
                tally.add(batch, norms)
                progress.add(1)
        causes = causes_in(model, tally.faulty_batches)
        left_out = clipped = None
        if clip_rows:
            left_out, clipped = screened_rows(model, source, clip_rows.factor)
    paths = [internals.path(v) for v in model.trainable_variables]
    return OutlierReport(
        rows=tally.worst.rows,
        norms=tally.worst.norms,
        reasons=[FAULTS[fault] for fault in tally.worst.faults],
        variables=[paths[position] for position in tally.worst.positions],
        causes=causes,
        texts=tally.worst.texts.tolist(),
        typical_norm=float(np.median(tally.sample)) if tally.finite else math.nan,
        non_finite=tally.non_finite,
        left_out=left_out,
        clipped=clipped,
        _total=tally.finite + tally.non_finite,
        _sample=tally.sample,
    )
