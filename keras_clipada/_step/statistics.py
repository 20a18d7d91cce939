"""What an optimizer notes inside the compiled step. `snapshot.py` fetches it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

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


class PeakCheck(NamedTuple):
    """Whether `norm` is the largest since the last snapshot. `parts` make it up."""

    is_new: Tensor
    norm: Tensor
    parts: Tensor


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

    def check_peak(self, outcome: Outcome, measured: GradientNorms) -> PeakCheck:
        """Compare the norm with the largest so far. This writes nothing."""
        norm = _in_float32(measured.whole.value)
        if ops.peek(outcome.is_nonfinite) is not False:
            norm = ops.where(outcome.is_nonfinite, 0.0, norm)
        return PeakCheck(is_new_peak(self.counters, norm), norm, measured.whole.parts)

    def note(self, outcome: Outcome, peak: PeakCheck, plan: Plan) -> None:
        """Note the skips and the peak, for any update."""
        kept = self.counters
        lists.assign_if(outcome.is_spike, [(kept.level, plan.level)])
        self.skips.note_update(outcome)
        if ops.peek(peak.is_new) is False:
            return
        parts = ops.where(ops.isfinite(peak.parts), peak.parts, math.inf)
        if_peak = [
            (kept.peak_norm, peak.norm),
            (kept.peak_step, ops.read(self.batch_count)),
            (kept.peak_variable, ops.argmax(parts)),
        ]
        lists.assign_if(peak.is_new, if_peak)


def _in_float32(norm: Tensor) -> Tensor:
    return ops.cast(ops.minimum(norm, _LARGEST), "float32")
