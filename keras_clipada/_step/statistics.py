"""What an optimizer notes inside the compiled step. `snapshot.py` fetches it."""

import math
from dataclasses import dataclass

import numpy as np

from keras_clipada._backends import lists, ops
from keras_clipada._clipping.clip_config import ClipConfig
from keras_clipada._clipping.norms import GradientNorms
from keras_clipada._clipping.plans import Plan
from keras_clipada._saving.variables import Counters
from keras_clipada._step.outcome import Outcome
from keras_clipada._step.packed_counters import Skips, is_new_peak
from keras_clipada._types import Tensor, Variable

_LARGEST = float(np.finfo("float32").max)


@dataclass(frozen=True)
class Statistics:
    """The counts and norms of an optimizer with this `clip_config`."""

    counters: Counters
    batch_count: Variable
    clip_config: ClipConfig

    @property
    def skips(self) -> Skips:
        return Skips(self.counters, self.batch_count)

    def add_applied(self, measured: GradientNorms, plan: Plan) -> None:
        """Add an update that is being applied to the counts and the norms."""
        kept, norm = self.counters, _in_float32(measured.whole.value)
        clipped = ops.cast(plan.scaling.clipped, kept.clipped_steps.dtype)
        ops.add(kept.updates, 1)
        ops.add(kept.clipped_steps, clipped)
        ops.assign(kept.grad_norm, norm)
        ops.assign(kept.norm_sum, ops.minimum(ops.read(kept.norm_sum) + norm, _LARGEST))
        ops.assign(kept.level, plan.level)
        if kept.variable_norms is not None:
            ops.assign(kept.variable_norms, _in_float32(measured.each.value))

    def note(self, outcome: Outcome, measured: GradientNorms, plan: Plan) -> None:
        """Note the skips and the peak, for any update."""
        kept, norm = self.counters, _in_float32(measured.whole.value)
        lists.assign_if(outcome.is_spike, [(kept.level, plan.level)])
        self.skips.note_update(outcome)

        if ops.peek(outcome.is_nonfinite) is not False:
            norm = ops.where(outcome.is_nonfinite, 0.0, norm)
        self._keep_peak(norm, measured.whole.parts)

    def _keep_peak(self, norm: Tensor, parts: Tensor) -> None:
        kept, is_peak = self.counters, is_new_peak(self.counters, norm)
        if ops.peek(is_peak) is False:
            return
        largest_part = ops.argmax(ops.where(ops.isfinite(parts), parts, math.inf))
        if_peak = [
            (kept.peak_norm, norm),
            (kept.peak_step, ops.read(self.batch_count)),
            (kept.peak_variable, largest_part),
        ]
        lists.assign_if(is_peak, if_peak)


def _in_float32(norm: Tensor) -> Tensor:
    return ops.cast(ops.minimum(norm, _LARGEST), "float32")
