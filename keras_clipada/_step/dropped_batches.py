"""The batches that a `LossScaleOptimizer` drops, and what they do to its scale."""

from dataclasses import dataclass
from typing import NamedTuple

from keras_clipada._backends import lists, ops
from keras_clipada._backends.protocols.runner import Runner
from keras_clipada._keras.loss_scale import LossScaleOptimizer
from keras_clipada._step.statistics import Statistics
from keras_clipada._types import Tensor

# With the scaled norm this low, a gradient must be 4,000 times as large to overflow.
_LOW_NORM = 16.0
# After this many drops in a row, the gradients may well have grown that much.
_LONG_RUN = 24
# At this scale, only an entry of 7e10 overflows.
_USELESS_SCALE = 2.0**-20
_SMALLEST = 2.0**-100


class Before(NamedTuple):
    scale: Tensor
    steps_at_scale: Tensor
    skip_run: Tensor
    batches: Tensor
    updates: Tensor


@dataclass(frozen=True)
class LossScale:
    """Keeps NaN in the data from taking a `LossScaleOptimizer`'s scale to 0.

    The wrapper drops a non-finite batch and halves its scale, to find one at which
    float16 does not overflow. If the scale was low enough already, we undo the halving
    and count the drop as a skipped update. A scale that has sunk too far is raised.
    """

    wrapper: LossScaleOptimizer
    statistics: Statistics
    runner: Runner

    @ops.entry_point
    def before(self) -> Before:
        wrapper, kept = self.wrapper, self.statistics.counters
        counts = kept.skip_run, self.statistics.batch_count, kept.updates
        if wrapper.built:
            own = map(ops.read_copy, (wrapper.dynamic_scale, wrapper.step_counter))
            return Before(*own, *map(ops.read_copy, counts))
        scale = ops.cast(float(wrapper.initial_scale), "float32")
        return Before(scale, ops.cast(0, "int32"), *map(ops.read_copy, counts))

    @ops.entry_point
    def after(self, before: Before) -> None:
        self.runner.on_each_device(self._settle, before)

    def hold_for_bad_batch(self, before: Before, is_batch_bad: Tensor) -> None:
        """Count a drop and hold the scale, if the loss shows the batch to be bad."""
        is_at_fault = self._was_dropped(before) & is_batch_bad
        self.statistics.skips.count_drop(is_at_fault, before.skip_run)
        # Of mirrored replicas Keras asks only the first, and may have let it through.
        self._hold(before, is_batch_bad)

    def is_low(self, scale: Tensor) -> Tensor:
        """Say whether the last update was far from an overflow at this scale."""
        norm = ops.read(self.statistics.counters.grad_norm)
        return (norm > 0) & (scale * norm <= _LOW_NORM)

    def _settle(self, before: Before) -> None:
        was_dropped = self._was_dropped(before)
        # The last update's norm. It is 0 before the first, and after an underflow.
        norm = ops.read(self.statistics.counters.grad_norm)
        if ops.peek(was_dropped) is not False:
            is_low = self.is_low(before.scale)
            self._hold(before, was_dropped & is_low)
            is_counted = is_low | (before.scale <= _USELESS_SCALE)
            self.statistics.skips.note_drop(was_dropped, is_counted)

        scale = ops.read(self.wrapper.dynamic_scale)
        may_have_sunk = ((norm > 0) & (scale < 1)) | (scale <= _USELESS_SCALE)
        may_have_sunk |= abs(before.skip_run) >= _LONG_RUN
        was_applied = ops.read(self.statistics.counters.updates) > before.updates
        safe = _LOW_NORM / ops.maximum(norm, _LOW_NORM / self.wrapper.initial_scale)
        least = ops.where(was_applied & may_have_sunk, safe, _SMALLEST)
        ops.assign(self.wrapper.dynamic_scale, ops.maximum(scale, least))

    def _hold(self, before: Before, is_wanted: Tensor) -> None:
        """Undo the wrapper's halving, unless many batches in a row were dropped."""
        is_held = is_wanted & (abs(before.skip_run) < _LONG_RUN)
        old = [
            (self.wrapper.dynamic_scale, before.scale),
            (self.wrapper.step_counter, before.steps_at_scale),
        ]
        lists.assign_if(is_held, old)

    def _was_dropped(self, before: Before) -> Tensor:
        return ops.read(self.statistics.batch_count) == before.batches
