"""The work of `ClipRows` around one step, and its counts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras

from keras_clipada._backends import ops
from keras_clipada._backends.protocols.fit import Screen
from keras_clipada._keras import internals, model_internals
from keras_clipada._screening import batches, cleaning
from keras_clipada._screening.probe import Probe
from keras_clipada._screening.verdict import Verdict, judge
from keras_clipada._types import Tensor

# After so many failed batches in a row, the fault is the model's.
FAILURES = 3


class Counts(NamedTuple):
    """Numbers of rows, apart from the last two.

    Attributes:
        bad_data: Left out for a NaN or an infinity in its data.
        bad_result: Left out for one that the model or the loss made.
        wild: Left out for features that make its activations or its loss wild.
        stranded: Good, but in a batch of which one replica had no good row.
        failures: The latest batches in a row in which the model gave no row a finite
            result, though some had finite data.
    """

    rows: Any = 0
    bad_data: Any = 0
    bad_result: Any = 0
    wild: Any = 0
    stranded: Any = 0
    clipped: Any = 0
    batches: Any = 0
    failures: Any = 0

    @property
    def left_out(self) -> Any:
        return self.bad_data + self.bad_result + self.wild + self.stranded


class _Tally(NamedTuple):
    rows: Tensor
    kept: Tensor
    bad_data: Tensor
    bad_result: Tensor
    clipped: Tensor
    idle_replicas: Tensor

    @classmethod
    def of(cls, total: Tensor) -> "_Tally":
        return cls(*(total[i] for i in range(len(cls._fields))))


class RowScreen(Screen):
    """With no `factor` it serves validation, and leaves out only non-finite rows."""

    def __init__(self, model: keras.Model, factor: float | None) -> None:
        self._model, self._factor = model, factor
        self._probe = Probe(model, trains=factor is not None)
        self._has_run = False
        with model_internals.creating_for(model):
            self._counts = keras.Variable(
                "zeros", (len(Counts._fields),), "int", trainable=False, name="rows"
            )

    def reset(self) -> None:
        self._counts.assign([0] * len(Counts._fields))

    def fetch(self) -> Counts:
        return Counts(*self._counts.numpy().tolist())

    def own_variables(self) -> list[keras.Variable]:
        return [self._counts]

    def examine(self, batch: Any) -> tuple[tuple[Any, Verdict], Tensor]:
        batch, count = batches.as_tensors(batch)
        verdict = judge(self._probe, batch, count, self._factor)
        is_kept, is_bad = verdict.is_kept, ~verdict.is_finite
        flags = (
            is_kept | ~is_kept,
            is_kept,
            is_bad & verdict.has_nonfinite,
            is_bad & ~verdict.has_nonfinite,
            is_kept & (verdict.weights < 1),
            ops.any(~is_kept) & ~ops.any(is_kept),
        )
        tally = ops.stack([ops.sum(ops.cast(each, "float32")) for each in flags])
        return (batch, verdict), tally

    def is_usable(self, total: Tensor) -> Tensor:
        return _Tally.of(total).idle_replicas == 0

    @contextmanager
    def cleaned(self, finding: tuple[Any, Verdict], total: Tensor) -> Iterator[Any]:
        (batch, verdict), tally = finding, _Tally.of(total)
        is_clean = (tally.kept == tally.rows) & (tally.clipped == 0)
        # A first step finds out whether the model uses its compiled loss.
        if ops.peek(is_clean) and self._has_run:
            yield batch
            return
        share = ops.maximum(tally.kept, 1.0) / ops.maximum(tally.rows, 1.0)
        with cleaning.weighing(self._model, verdict, share):
            yield cleaning.with_copies(batch, verdict.is_kept)
        self._has_run = True

    def record(self, total: Tensor) -> None:
        tally, is_usable = _Tally.of(total), self.is_usable(total)
        has_failed = (tally.kept == 0) & (tally.bad_result > 0)
        failures = ops.cast(ops.read(self._counts)[-1], "float32")
        change = Counts(
            rows=tally.rows,
            bad_data=ops.where(has_failed, 0.0, tally.bad_data),
            bad_result=tally.bad_result + ops.where(has_failed, tally.bad_data, 0.0),
            wild=tally.rows - tally.kept - tally.bad_data - tally.bad_result,
            stranded=ops.where(is_usable, 0.0, tally.kept),
            clipped=ops.where(is_usable, tally.clipped, 0.0),
            batches=0 * failures + 1,
            failures=ops.where(
                tally.kept > 0, -failures, ops.cast(has_failed, "float32")
            ),
        )
        dtype = internals.dtype_of(self._counts)
        ops.add(self._counts, ops.cast(ops.stack(list(change)), dtype))

    def logs(self, logs: Any, total: Tensor) -> Any:
        is_usable = self.is_usable(total)
        if ops.peek(is_usable) or not isinstance(logs, dict | None):
            return logs
        results = model_internals.metric_results(self._model)
        shown = {
            name: ops.where(is_usable, value, results[name])
            if name in results
            else value
            for name, value in (logs or results).items()
        }
        if "loss" in shown:
            # As it would be without us, so that `TerminateOnNaN` ends the run.
            has_diverged = ops.read(self._counts)[-1] >= FAILURES
            shown["loss"] = ops.where(has_diverged, float("nan"), shown["loss"])
        return shown
