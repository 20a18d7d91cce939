"""Each row's own gradient norm and verdict, and a summary of bounded size."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_clipada._backends import models, ops
from keras_clipada._clipping.norms import SHRINK
from keras_clipada._fit.causes.replay import Replay
from keras_clipada._fit.screening import labels
from keras_clipada._fit.screening.batches import as_tensors
from keras_clipada._fit.screening.events import HISTORY_SIZE, advanced
from keras_clipada._fit.screening.probe import Probe
from keras_clipada._fit.screening.verdict import judge
from keras_clipada._keras import internals, model_internals
from keras_clipada._types import Tensor
from keras_clipada.diagnostics._gradients import lower_scales
from keras_clipada.diagnostics._minibatches import Batch
from keras_clipada.diagnostics._preprocessing import Preprocessed, preprocessed
from keras_clipada.diagnostics._text import row_texts

# The rows that are worked on together have at most this many entries of gradients.
_MOST_ENTRIES = 2**22
SAMPLE_SIZE = 2**16
_MOST_FAULTY = 4
# Why a row has no norm. A row's `fault` is a position here.
FAULTS = (
    "",
    "its gradient is not finite",
    "its label is not one of the classes",
    "its loss is not finite",
)
# A gradient of this norm is reason enough for a loss to overflow, and ranks by itself.
_HUGE = 1e18


class RowNorms(NamedTuple):
    """Arrays by row. `positions` say which variable has most of each row's norm."""

    rows: np.ndarray
    norms: np.ndarray
    positions: np.ndarray
    faults: np.ndarray
    texts: np.ndarray


_TYPES = (int, float, int, int, object)


def row_norms(
    model: keras.Model, batches: Iterator[Batch]
) -> Iterator[tuple[Batch, RowNorms]]:
    """Yield each batch as the model gets it, with its rows' numbers and norms."""
    variables = model.trainable_variables
    entries = sum(math.prod(v.shape) for v in variables)
    # A power of two divides the usual batch sizes, so few shapes are compiled.
    together = 2 ** int(math.log2(max(_MOST_ENTRIES / entries, 1)))
    is_gradient = [not internals.is_overwritten(v) for v in variables]
    row_squares, scales = models.row_squares(model), lower_scales(model)
    can_mark = any(map(labels.is_sparse, model_internals.compiled_losses(model)))

    def table_of(rows: Batch, scale: float = 1.0, factor: float = 1.0) -> np.ndarray:
        """Return each variable's squared norm, and then the loss, for each row."""
        table = keras.ops.convert_to_numpy(row_squares(tuple(rows), scale, factor))
        divisors = [*[(scale * factor) ** 2] * len(variables), scale]
        return np.where([*is_gradient, True], table, 0).astype(float) / divisors

    def without_overflow(rows: Batch) -> np.ndarray:
        table = table_of(rows)
        for scale in scales:
            if not (is_finite := np.isfinite(table)).all():
                table = np.where(is_finite, table, table_of(rows, scale))
        if (is_over := np.isinf(table)).any():
            return np.where(is_over, table_of(rows, factor=SHRINK["float32"]), table)
        return table

    first = 0
    for raw in batches:
        batch = preprocessed(model, raw)
        starts = range(0, batch.size, together)
        table = np.concatenate(
            [without_overflow(batch.take(slice(i, i + together))) for i in starts]
        )
        squares, losses = table[:, :-1], table[:, -1]
        norms = np.sqrt(squares.sum(axis=1))
        has_bad_loss = np.isnan(losses) | (np.isinf(losses) & (norms < _HUGE))
        has_bad_label = (losses < labels.STILL_MARKED) & can_mark
        causes = [~np.isfinite(norms), has_bad_label, has_bad_loss]
        faults = np.select(causes, list(range(1, len(FAULTS))))
        norms[np.isfinite(norms) & (faults > 0)] = math.nan
        rows = first + np.arange(batch.size)
        yield (
            batch,
            RowNorms(rows, norms, squares.argmax(axis=1), faults, row_texts(raw.x)),
        )
        first += batch.size


def causes_in(model: keras.Model, batches: list[Batch]) -> list[str]:
    """Name the cause of each fault in these batches, once."""
    replay, texts = Replay(model, is_screened=False, trains=True), dict[str, str]()
    for batch in batches:
        for cause in replay.causes([tuple(batch.as_tensors())], as_in_step=False):
            texts.setdefault(cause.subject, cause.text)
    return list(texts.values())


def screened_rows(
    model: keras.Model, source: Preprocessed, factor: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that `ClipRows` would leave out, and those it would clip."""
    probe = Probe(model, trains=True)

    def examine(given: tuple[Any, Tensor]) -> tuple[Tensor, Tensor]:
        batch, history = given
        failed_batches = ops.cast(0, "int32")
        verdict, *_ = judge(probe, *as_tensors(batch), factor, history, failed_batches)
        return verdict.weights, advanced(history, verdict.history_change)

    compiled, history = models.compiled(model, examine), keras.ops.zeros(HISTORY_SIZE)
    # The first pass learns whether wild rows are signal, as a first epoch would.
    for _ in range(2):
        left_out, clipped = [], []
        for rows, batch in source.as_in_fit():
            weights, history = compiled((tuple(batch.as_tensors()), history))
            weights = keras.ops.convert_to_numpy(weights)
            left_out.append(rows[weights == 0])
            clipped.append(rows[(weights > 0) & (weights < 1)])
    return np.sort(np.concatenate(left_out)), np.sort(np.concatenate(clipped))


class Tally:
    """The `top` worst rows, the first faulty batches, and a sample of the norms."""

    def __init__(self, top: int) -> None:
        self.worst = RowNorms(*(np.empty(0, t) for t in _TYPES))
        self.finite = self.non_finite = 0
        self.faulty_batches: list[Batch] = []
        self._top = top
        self._sample = np.empty(SAMPLE_SIZE)
        self._rng = np.random.default_rng(0)

    @property
    def sample(self) -> np.ndarray:
        return self._sample[: self.finite]

    def add(self, batch: Batch, new: RowNorms) -> None:
        if new.faults.any() and len(self.faulty_batches) < _MOST_FAULTY:
            self.faulty_batches.append(batch)
        both = RowNorms(*map(np.concatenate, zip(self.worst, new, strict=True)))
        sizes = np.where(np.isfinite(both.norms), both.norms, math.inf)
        order = np.argsort(-sizes, kind="stable")[: self._top]
        self.worst = RowNorms(*(column[order] for column in both))

        norms = new.norms[np.isfinite(new.norms)]
        places = self.finite + np.arange(len(norms))
        self.finite += len(norms)
        self.non_finite += len(new.norms) - len(norms)
        if self.finite > SAMPLE_SIZE:
            # Reservoir sampling: the nth norm takes one of n places, of which the
            # first few are kept.
            drawn = (self._rng.random(len(places)) * (places + 1)).astype(int)
            places = np.where(places < SAMPLE_SIZE, places, drawn)
        is_kept = places < SAMPLE_SIZE
        self._sample[places[is_kept]] = norms[is_kept]
