"""The work of `ClipRows` around one step."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import keras

from keras_clipada._backends import lists, ops
from keras_clipada._backends.protocols.fit import ModelStep, StepWrapper
from keras_clipada._fit.logs import repaired_logs
from keras_clipada._fit.screening import batches, cleaning, events
from keras_clipada._fit.screening.counts import Counts
from keras_clipada._fit.screening.faults import Faults
from keras_clipada._fit.screening.probe import Probe
from keras_clipada._fit.screening.verdict import judge
from keras_clipada._fit.screening.wildness import Verdict
from keras_clipada._keras import internals, model_internals
from keras_clipada._types import Condition, Tensor

_UNUSED_LOSS = (
    "the loss of the model's own step, which is not the one from `compile`. It cannot "
    "clip a wild target there. Have the step call `self.compute_loss`"
)


class _Tally(NamedTuple):
    """The counts that are summed over replicas. An idle replica keeps no row."""

    counts: Counts
    sound: Tensor
    idle_replicas: Tensor
    history_change: Tensor

    @classmethod
    def of(cls, total: Tensor) -> Self:
        size = len(Counts._fields)
        counts = Counts(*(total[i] for i in range(size)))
        return cls(counts, total[size], total[size + 1], total[size + 2 :])

    @property
    def kept(self) -> Tensor:
        return self.counts.rows - self.counts.left_out


class RowScreen(StepWrapper):
    """Keeps bad rows out of a step. With no `factor`, only non-finite rows are bad.

    Attributes:
        blind_spots: What was not judged, as phrases to follow "is not watching".
    """

    may_skip = True

    def __init__(self, model: keras.Model, factor: float | None) -> None:
        self._model, self._factor = model, factor
        self._probe = Probe(model, trains=factor is not None)
        self.blind_spots = self._probe.blind_spots
        self._has_had_error = False
        with model_internals.creating_for(model):
            self._counts = _zeros("rows", (len(Counts._fields),), "int")
            self._history = _zeros("history", (events.HISTORY_SIZE,), "float32")
            self._failed_batches = _zeros("failed_batches", (), "int")
        self.own_variables = [self._counts, self._history, self._failed_batches]

    def around(self, step: ModelStep, batch: Any) -> Any:
        finding, total = step.inspect(self._examine, batch)
        tally = _Tally.of(total)
        touched = tally.counts.left_out + tally.counts.clipped
        is_usable, is_clean = lists.for_branching(
            tally.idle_replicas == 0, touched == 0
        )
        logs = step.run_if(is_usable, batch, self._cleaned, *finding, total, is_clean)
        step.write(self._record, total)
        return repaired_logs(self._model, logs, is_usable)

    def forget(self) -> None:
        """Clear the counts, and the evidence about wild rows."""
        for variable in self.own_variables:
            variable.assign(keras.ops.zeros(variable.shape, variable.dtype))

    def reset_counts(self) -> None:
        self._counts.assign([0] * len(Counts._fields))

    def fetch(self) -> Counts:
        return Counts(*self._counts.numpy().tolist())

    def _examine(self, batch: Any) -> tuple[tuple[Any, Tensor | None], Tensor]:
        """Return the batch with its rows' weights, and this replica's `_Tally`."""
        history, failed = ops.read(self._history), ops.read(self._failed_batches)
        try:
            rows, count = batches.as_tensors(batch)
            probe, factor = self._probe, self._factor
            verdict, faults = judge(probe, rows, count, factor, history, failed)
        except Exception as error:
            # This ran the user's code in a way that Keras does not. If the fault is
            # that code's, the step raises the error again.
            if not self._has_had_error:
                self._has_had_error = True
                self.blind_spots.add(_failure(error))
            nothing = ops.cast([0.0] * (len(Counts._fields) + 2), "float32")
            return (batch, None), ops.concatenate([nothing, 0 * history])
        return (rows, verdict.weights), _tally(verdict, faults)

    @contextmanager
    def _cleaned(
        self, batch: Any, weights: Tensor | None, total: Tensor, is_clean: Condition
    ) -> Iterator[Any]:
        """Give the batch without its bad rows, and have the losses weigh the rest."""
        if weights is None or ops.peek(is_clean):
            yield batch
            return
        tally = _Tally.of(total)
        share = ops.maximum(tally.kept, 1.0) / ops.maximum(tally.counts.rows, 1.0)
        with cleaning.weighing(self._model, weights, share) as used:
            yield batches.rearranged(batch, batches.copy_sources(weights > 0))
        if model_internals.compiled_losses(self._model) and not used:
            self.blind_spots.add(_UNUSED_LOSS)

    def _record(self, total: Tensor) -> None:
        tally = _Tally.of(total)
        counts, is_usable = tally.counts, tally.idle_replicas == 0
        change = counts._replace(
            stranded=ops.where(is_usable, 0.0, tally.kept),
            clipped=ops.where(is_usable, counts.clipped, 0.0),
        )
        dtype = internals.dtype_of(self._counts)
        ops.add(self._counts, ops.cast(ops.stack(list(change)), dtype))
        history = events.advanced(ops.read(self._history), tally.history_change)
        ops.assign(self._history, history)
        # A batch of which no row has finite data says nothing about the model.
        has_failed = counts.bad_result + counts.unexplained + counts.unjudged > 0
        failed = ops.read(self._failed_batches) + ops.cast(has_failed, dtype)
        ops.assign(self._failed_batches, ops.where(tally.sound > 0, 0, failed))


def _zeros(name: str, shape: tuple[int, ...], dtype: str) -> keras.Variable:
    return keras.Variable("zeros", shape, dtype, trainable=False, name=name)


def _tally(verdict: Verdict, faults: Faults) -> Tensor:
    """Return one replica's `_Tally`, as a vector."""
    is_kept = verdict.weights > 0
    flags = Counts(
        rows=is_kept | ~is_kept,
        bad_data=faults.bad_data,
        bad_label=faults.bad_label,
        bad_result=faults.bad_result,
        unexplained=faults.unexplained,
        wild=faults.is_sound & ~is_kept,
        stranded=is_kept & ~is_kept,  # Only the sum over replicas shows these.
        clipped=is_kept & (verdict.weights < 1),
        spared=verdict.is_spared,
        unjudged=faults.unjudged,
    )
    sums = ops.row_sums(ops.cast(ops.stack([*flags, faults.is_sound]), "float32"))
    is_idle = ops.cast(ops.any(~is_kept) & ~ops.any(is_kept), "float32")
    return ops.concatenate([sums, is_idle[None], verdict.history_change])


def _failure(error: Exception) -> str:
    # Keras puts a long account of the call around the error's own words.
    words = re.search("\x1b\\[1m(.*?)\x1b\\[0m", str(error), re.DOTALL)
    cause = (words[1] if words else str(error)).strip().partition("\n")[0]
    return (
        "these rows, because it could not run the model and its loss on them in "
        f"inference mode ({type(error).__name__}: {cause})"
    )
