"""What `ClipRows` counts in a step, and carries from one step to the next."""

from typing import NamedTuple, Self

import keras

from keras_clipada._backends import ops
from keras_clipada._fit.screening import events
from keras_clipada._fit.screening.counts import Counts, StepCounts
from keras_clipada._fit.screening.faults import Faults
from keras_clipada._fit.screening.wildness import Verdict
from keras_clipada._keras import internals
from keras_clipada._types import Tensor

_SIZE = len(Counts._fields)


class Tally(NamedTuple):
    """One batch's counts, summed over replicas. An idle replica keeps no row."""

    counts: Counts
    sound: Tensor
    idle_replicas: Tensor
    history_change: Tensor

    @classmethod
    def of(cls, total: Tensor) -> Self:
        counts = Counts(*(total[i] for i in range(_SIZE)))
        return cls(counts, total[_SIZE], total[_SIZE + 1], total[_SIZE + 2 :])

    @property
    def kept(self) -> Tensor:
        return self.counts.rows - self.counts.left_out


def packed_tally(verdict: Verdict, faults: Faults, missing_targets: Tensor) -> Tensor:
    """Return one replica's `Tally`, as a vector."""
    is_kept = verdict.weights > 0
    # The last count, that of missing targets, is no sum of flags.
    *flags, _ = Counts(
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
    counts = [sums[:-1], ops.sum(missing_targets)[None]]
    return ops.concatenate([*counts, sums[-1:], is_idle[None], verdict.history_change])


def empty_tally(history: Tensor) -> Tensor:
    return ops.concatenate([ops.cast([0.0] * (_SIZE + 2), "float32"), 0 * history])


class Ledger:
    """The variables of one phase.

    Attributes:
        history: The evidence about wild rows, as a packed `History`.
        failed_batches: The last batches in a row on which the model failed wholly.
    """

    def __init__(self) -> None:
        self._counts = _zeros("counts", (_SIZE + len(StepCounts._fields),), "int")
        self._mended = _zeros("mended", (), "float32")
        self.history = _zeros("history", (events.HISTORY_SIZE,), "float32")
        self.failed_batches = _zeros("failed_batches", (), "int")
        self.variables = [self._counts, self._mended, self.history, self.failed_batches]

    def add(self, total: Tensor, dropped: Tensor, has_skipped: Tensor) -> None:
        """Add a step, given its packed `Tally` and what `Mending` has dropped."""
        tally, dtype = Tally.of(total), internals.dtype_of(self._counts)
        counts, is_usable = tally.counts, tally.idle_replicas == 0
        of_rows = counts._replace(
            stranded=ops.where(is_usable, 0.0, tally.kept),
            clipped=ops.where(is_usable, counts.clipped, 0.0),
        )
        # `dropped` is that of an earlier step if this one did not run.
        dropped = ops.where(is_usable, dropped, 0.0)
        ops.add(self._mended, dropped[0])
        one = ops.cast([1.0], "float32")
        of_steps = one, ops.minimum(dropped, 1.0), has_skipped[None]
        change = ops.concatenate([ops.stack(list(of_rows)), *of_steps])
        ops.add(self._counts, ops.cast(change, dtype))

        history = events.advanced(ops.read(self.history), tally.history_change)
        ops.assign(self.history, history)
        # A batch of which no row has finite data says nothing about the model.
        has_failed = counts.bad_result + counts.unexplained + counts.unjudged > 0
        failed = ops.read(self.failed_batches) + ops.cast(has_failed, dtype)
        ops.assign(self.failed_batches, ops.where(tally.sound > 0, 0, failed))

    def forget(self) -> None:
        """Clear the counts, and the evidence about wild rows."""
        _clear(self.variables)

    def reset_counts(self) -> None:
        _clear([self._counts, self._mended])

    def reading(self) -> Tensor:
        """Return a copy of the counts for `decoded`, without waiting for the device."""
        return ops.copy(ops.read(self._counts))

    def fetch_mended(self) -> int:
        """Return the number of entries that were dropped from gradients."""
        return int(self._mended.numpy())


def decoded(reading: Tensor) -> tuple[Counts, StepCounts]:
    numbers = ops.fetch(reading).tolist()
    return Counts(*numbers[:_SIZE]), StepCounts(*numbers[_SIZE:])


def _zeros(name: str, shape: tuple[int, ...], dtype: str) -> keras.Variable:
    return keras.Variable("zeros", shape, dtype, trainable=False, name=name)


def _clear(variables: list[keras.Variable]) -> None:
    for variable in variables:
        variable.assign(keras.ops.zeros(variable.shape, variable.dtype))
