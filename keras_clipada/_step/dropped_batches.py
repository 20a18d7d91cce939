"""Which of a `LossScaleOptimizer`'s dropped batches count as skipped updates."""

from dataclasses import dataclass
from typing import NamedTuple

from keras_clipada._backends import lists, ops
from keras_clipada._keras.loss_scale import LossScaleOptimizer
from keras_clipada._step.statistics import Statistics
from keras_clipada._types import Tensor


class Before(NamedTuple):
    """What `LossScale.undo_drop` needs from before the step."""

    scale: Tensor
    steps_at_scale: Tensor
    skip_run: Tensor


@dataclass(frozen=True)
class LossScale:
    """The wrapper finds its scale by halving it until float16 stops overflowing.

    Those drops are not skips. A drop is one if the scale cannot be its cause: either
    the scale no longer enlarges the gradient, or the loss itself was not finite. Only
    `NonFiniteGuard` sees the loss.
    """

    wrapper: LossScaleOptimizer
    statistics: Statistics

    @property
    def floor(self) -> float:
        return min(1.0, float(self.wrapper.initial_scale))

    def note_drop(self) -> None:
        self.statistics.skips.note_drop(
            ops.read(self.wrapper.dynamic_scale) <= self.floor
        )

    def before(self) -> Before:
        kept = self.wrapper.dynamic_scale, self.wrapper.step_counter
        return Before(*map(ops.read_copy, (*kept, self.statistics.counters.skip_run)))

    def undo_drop(self, before: Before, is_batch_bad: Tensor) -> None:
        """Put the scale back, unless a lower one could have helped."""
        wrapper = self.wrapper
        scale = ops.read(wrapper.dynamic_scale)
        was_dropped = scale < before.scale
        is_undone = is_batch_bad | (was_dropped & (before.scale <= self.floor))
        self.statistics.skips.count_drop(was_dropped & is_batch_bad, before.skip_run)
        old = [
            (wrapper.dynamic_scale, before.scale),
            (wrapper.step_counter, before.steps_at_scale),
        ]
        lists.assign_if(is_undone, old)

    def restart_if_spent(self) -> None:
        """Let the wrapper search again, if skips have taken its scale to the floor."""
        wrapper = self.wrapper
        if not wrapper.built:
            return
        scale = wrapper.dynamic_scale.numpy()
        is_skipping = self.statistics.skips.fetch_run().skipped > 0
        if scale < self.floor or (scale == self.floor and is_skipping):
            wrapper.dynamic_scale.assign(float(wrapper.initial_scale))
