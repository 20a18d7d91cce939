"""What an optimizer notes inside the compiled step. `_reading.py` fetches it."""

import math
from dataclasses import dataclass

import numpy as np

from keras_clipada._backends import ops
from keras_clipada._clipping.clip_config import ClipConfig
from keras_clipada._clipping.norms import GradientNorms, Norms
from keras_clipada._clipping.plans import Plan
from keras_clipada._saving.variables import RUNS, STAMPS, Counters
from keras_clipada._types import Tensor, Variable

_LARGEST = float(np.finfo("float32").max)


@dataclass(frozen=True)
class Statistics:
    """The counts and norms of an optimizer with this `clip_config`."""

    counters: Counters
    batch_count: Variable
    clip_config: ClipConfig

    def note_update(self, measured: GradientNorms, plan: Plan) -> None:
        """Note an update that was applied."""
        kept = self.counters
        norm = _in_float32(measured.whole.value)
        ops.assign(kept.norm_sum, ops.minimum(ops.read(kept.norm_sum) + norm, _LARGEST))
        ops.assign(kept.grad_norm, norm)
        ops.assign(kept.level, plan.level)
        clipped = ops.cast(plan.scaling.clipped, kept.clipped_steps.dtype)
        ops.add(kept.clipped_steps, clipped)
        ops.add(kept.updates, 1)
        if kept.variable_norms is not None:
            ops.assign(kept.variable_norms, _in_float32(measured.each.value))

    def note_peak(self, whole: Norms, is_nonfinite: Tensor | None = None) -> None:
        """Keep the largest norm since the last reading. A refused one counts as 0."""
        kept, norm = self.counters, _in_float32(whole.value)
        if is_nonfinite is not None:
            norm = ops.where(is_nonfinite, 0.0, norm)
        peak = ops.read(kept.peak_norm)
        is_peak = ops.where(peak > 0, norm > peak, norm >= 0)
        if not ops.may_hold(is_peak):
            return
        parts = ops.where(ops.isfinite(whole.parts), whole.parts, math.inf)
        for variable, value in (
            (kept.peak_norm, norm),
            (kept.peak_step, ops.read(self.batch_count)),
            (kept.peak_variable, ops.argmax(parts)),
        ):
            value = ops.cast(value, variable.dtype)
            ops.assign(variable, ops.where(is_peak, value, ops.read(variable)))

    def note_spike(self, is_spike: Tensor, plan: Plan) -> None:
        """Note the level, if a finite update was skipped for its size."""
        kept, level = self.counters.level, ops.cast(plan.level, "float32")
        ops.assign(kept, ops.where(is_spike, level, ops.read(kept)))

    def note_skip(self, is_skipped: Tensor, is_nonfinite: Tensor) -> None:
        """Note whether an update was skipped, and whether for a NaN or an overflow."""
        kept = self.counters
        if not ops.may_hold(is_skipped):
            ops.assign(kept.skip_run, 0)
            return
        count = ops.cast(is_skipped, kept.skipped_steps.dtype)
        run = (ops.maximum(ops.read(kept.skip_run), 0) + 1) * count
        self._note_skips(count, run, is_nonfinite)

    def note_drop(self, is_counted: Tensor) -> None:
        """Note a batch that a `LossScaleOptimizer` dropped.

        One that is counted brings in the uncounted drops that led up to it.
        """
        run = ops.read(self.counters.skip_run)
        waiting = ops.maximum(-run, 0) + 1
        self._note_skips(
            ops.where(is_counted, waiting, 0),
            ops.where(is_counted, abs(run) + 1, -waiting),
            is_counted,
        )

    def count_drop(self, is_at_fault: Tensor, run_before: Tensor) -> None:
        """Count the batch just dropped, if it was itself at fault and is uncounted."""
        run = ops.read(self.counters.skip_run)
        is_new = is_at_fault & (run < 0)
        self._note_skips(
            ops.cast(is_new, self.counters.skipped_steps.dtype),
            ops.where(is_new, ops.maximum(run_before, 0) + 1, run),
            is_new,
        )

    def _note_skips(self, count: Tensor, run: Tensor, is_nonfinite: Tensor) -> None:
        kept = self.counters
        ops.add(kept.skipped_steps, count)
        ops.assign(kept.skip_run, run)
        note = ops.read(kept.skip_note)
        now = ops.read(self.batch_count) % STAMPS + 1
        stamp = ops.where(is_nonfinite, now, note // RUNS)
        longest = ops.maximum(note % RUNS, ops.minimum(run, RUNS - 1))
        ops.assign(kept.skip_note, stamp * RUNS + longest)


def _in_float32(norm: Tensor) -> Tensor:
    return ops.cast(ops.minimum(norm, _LARGEST), "float32")
