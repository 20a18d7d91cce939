"""The work of `ClipRows` around one step."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Self

import keras

from keras_clipada._backends import lists, ops
from keras_clipada._backends.protocols.fit import ModelStep, StepWrapper
from keras_clipada._fit.logs import repaired_logs
from keras_clipada._fit.screening import batches, events
from keras_clipada._fit.screening.cleaning import Weighing
from keras_clipada._fit.screening.counts import Counts, StepCounts
from keras_clipada._fit.screening.faults import Faults
from keras_clipada._fit.screening.mending import Mending
from keras_clipada._fit.screening.probe import Probe
from keras_clipada._fit.screening.verdict import judge
from keras_clipada._fit.screening.wildness import Verdict
from keras_clipada._keras import internals, model_internals
from keras_clipada._step.packed_counters import Skips
from keras_clipada._types import Condition, Tensor

_ROW_COUNTS = len(Counts._fields)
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

    With a `factor` it trains, and also mends the gradients. `skips` are those of the
    model's optimizer, if that is ours.

    Attributes:
        blind_spots: What was not judged, as phrases to follow "is not watching".
    """

    may_skip = True

    def __init__(
        self, model: keras.Model, factor: float | None, skips: Skips | None
    ) -> None:
        self._model, self._factor, self._skips = model, factor, skips
        self._probe = Probe(model, trains=factor is not None)
        self.blind_spots = self._probe.blind_spots
        self._has_had_error = False
        with model_internals.creating_for(model):
            self._counts = _zeros(
                "rows", (_ROW_COUNTS + len(StepCounts._fields),), "int"
            )
            self._mended = _zeros("mended", (), "float32")
            self.mending = Mending(model)
            self._history = _zeros("history", (events.HISTORY_SIZE,), "float32")
            self._failed_batches = _zeros("failed_batches", (), "int")
        self.own_variables = [
            self._counts,
            self._mended,
            self._history,
            self._failed_batches,
            self.mending.dropped,
        ]

    @property
    def is_rough(self) -> bool:
        return self._probe.is_rough

    def around(self, step: ModelStep, batch: Any) -> Any:
        finding, total = step.inspect(self._examine, batch)
        tally = _Tally.of(total)
        counts = tally.counts
        touched = counts.left_out + counts.clipped + counts.targets_missing
        is_usable, is_clean = lists.for_branching(
            tally.idle_replicas == 0, touched == 0
        )
        stamp = self._skips.stamp() if self._skips else 0
        logs = step.run_if(is_usable, batch, self._cleaned, *finding, total, is_clean)
        has_skipped = self._skips.stamp() != stamp if self._skips else False
        dropped = ops.read(self.mending.dropped)
        dropped = step.summed(dropped, batch) if self._factor else dropped
        step.write(self._record, total, dropped, ops.cast(has_skipped, "float32"))
        return repaired_logs(self._model, logs, is_usable)

    def forget(self) -> None:
        """Clear the counts, and the evidence about wild rows."""
        for variable in self.own_variables:
            variable.assign(keras.ops.zeros(variable.shape, variable.dtype))

    def reset_counts(self) -> None:
        self._counts.assign([0] * self._counts.shape[0])
        self._mended.assign(0)

    def reading(self) -> Tensor:
        """Return a copy of the counts for `decoded`, without waiting for the device."""
        return ops.copy(ops.read(self._counts))

    def fetch_mended(self) -> int:
        """Return the number of entries that were dropped from gradients."""
        return int(self._mended.numpy())

    def _examine(self, batch: Any) -> tuple[tuple[Any, Tensor | None, Any], Tensor]:
        """Return the first arguments of `_cleaned`, and this replica's `_Tally`."""
        history, failed = ops.read(self._history), ops.read(self._failed_batches)
        try:
            rows, count = batches.as_tensors(batch)
            probe, factor = self._probe, self._factor
            verdict, faults, response = judge(
                probe, rows, count, factor, history, failed
            )
        except Exception as error:
            # This ran the user's code in a way that Keras does not. If the fault is
            # that code's, the step raises the error again.
            if not self._has_had_error:
                self._has_had_error = True
                self.blind_spots.add(_failure(error))
            nothing = ops.cast([0.0] * (len(Counts._fields) + 2), "float32")
            return (batch, None, {}), ops.concatenate([nothing, 0 * history])
        finding = rows, verdict.weights, response.is_masked
        return finding, _tally(verdict, faults, response.missing_targets)

    @contextmanager
    def _cleaned(
        self,
        batch: Any,
        weights: Tensor | None,
        is_masked: dict[int, Tensor],
        total: Tensor,
        is_clean: Condition,
    ) -> Iterator[Any]:
        """Give the batch without its bad rows, and have the losses weigh the rest."""
        if weights is None:
            ops.assign(self.mending.dropped, 0 * ops.read(self.mending.dropped))
            yield batch
            return
        tally, model = _Tally.of(total), self._model
        # If the model fails as a whole, Keras' step must see that.
        mending = (
            self.mending.in_step(tally.counts.unjudged == 0)
            if self._factor
            else nullcontext()
        )
        if ops.peek(is_clean):
            with mending:
                yield batch
            return
        share = ops.maximum(tally.kept, 1.0) / ops.maximum(tally.counts.rows, 1.0)
        weighing = Weighing(weights, share, is_masked, self._probe.sums)
        with weighing.applied_to(model), mending:
            yield batches.rearranged(batch, batches.copy_sources(weights > 0))
        if model_internals.compiled_losses(model) and not weighing.is_used:
            self.blind_spots.add(_UNUSED_LOSS)

    def _record(self, total: Tensor, dropped: Tensor, has_skipped: Tensor) -> None:
        tally = _Tally.of(total)
        counts, is_usable = tally.counts, tally.idle_replicas == 0
        of_rows = counts._replace(
            stranded=ops.where(is_usable, 0.0, tally.kept),
            clipped=ops.where(is_usable, counts.clipped, 0.0),
        )
        # `dropped` is that of an earlier step if this one did not run.
        dropped = ops.where(is_usable, dropped, 0.0)
        ops.add(self._mended, dropped[0])
        one = ops.cast(1.0, "float32")
        steps = ops.concatenate(
            [one[None], ops.minimum(dropped, 1.0), has_skipped[None]]
        )
        dtype = internals.dtype_of(self._counts)
        change = ops.concatenate([ops.stack(list(of_rows)), steps])
        ops.add(self._counts, ops.cast(change, dtype))
        history = events.advanced(ops.read(self._history), tally.history_change)
        ops.assign(self._history, history)
        # A batch of which no row has finite data says nothing about the model.
        has_failed = counts.bad_result + counts.unexplained + counts.unjudged > 0
        failed = ops.read(self._failed_batches) + ops.cast(has_failed, dtype)
        ops.assign(self._failed_batches, ops.where(tally.sound > 0, 0, failed))


def decoded(reading: Tensor) -> tuple[Counts, StepCounts]:
    numbers = ops.fetch(reading).tolist()
    return Counts(*numbers[:_ROW_COUNTS]), StepCounts(*numbers[_ROW_COUNTS:])


def _zeros(name: str, shape: tuple[int, ...], dtype: str) -> keras.Variable:
    return keras.Variable("zeros", shape, dtype, trainable=False, name=name)


def _tally(verdict: Verdict, faults: Faults, missing_targets: Tensor) -> Tensor:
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
    sums = ops.row_sums(ops.cast(ops.stack([*flags[:-1], faults.is_sound]), "float32"))
    sums = ops.concatenate([sums[:-1], ops.sum(missing_targets)[None], sums[-1:]])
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
