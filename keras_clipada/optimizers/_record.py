"""What an optimizer notes inside the compiled step, and how the monitor reads it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_clipada._backends import ops
from keras_clipada._clipping.norms import Norms
from keras_clipada._clipping.plans import Plan
from keras_clipada._types import Tensor, Variable
from keras_clipada.optimizers._setting import Setting
from keras_clipada.optimizers._state import Counters

_LARGEST = float(np.finfo("float32").max)


class Counts(NamedTuple):
    """Updates since the optimizer was made: all applied, clipped, and skipped."""

    updates: int = 0
    clipped_steps: int = 0
    skipped_steps: int = 0


class Reading(NamedTuple):
    """A record as plain numbers. The last two are since `restart_period`."""

    counts: Counts
    batches: int
    grad_norm: float
    level: float
    norm_sum: float
    peak_norm: float


@dataclass(frozen=True)
class Record:
    """The counts and norms of an optimizer with this `setting`."""

    counters: Counters
    batch_count: Variable
    setting: Setting

    def note_update(self, whole: Norms, plan: Plan) -> None:
        """Note an update that was applied."""
        kept = self.counters
        norm = _in_float32(whole)
        self._note_peak(norm, whole)
        ops.assign(kept.norm_sum, ops.minimum(ops.read(kept.norm_sum) + norm, _LARGEST))
        ops.assign(kept.grad_norm, norm)
        ops.assign(kept.level, plan.level)
        clipped = ops.cast(plan.clipping.clipped, kept.clipped_steps.dtype)
        ops.add(kept.clipped_steps, clipped)
        ops.add(kept.updates, 1)

    def note_spike(self, is_spike: Tensor, whole: Norms, plan: Plan) -> None:
        """Note the norm and the level, if a finite update was skipped for its size."""
        self._note_peak(ops.where(is_spike, _in_float32(whole), 0.0), whole)
        kept, level = self.counters.level, ops.cast(plan.level, "float32")
        ops.assign(kept, ops.where(is_spike, level, ops.read(kept)))

    def note_skip(self, skipped: Tensor) -> None:
        """Note whether an update was skipped."""
        kept = self.counters
        count = ops.cast(skipped, kept.skipped_steps.dtype)
        run = (ops.read(kept.skip_run) + 1) * count
        ops.add(kept.skipped_steps, count)
        ops.assign(kept.skip_run, run)
        ops.assign(
            kept.longest_skip_run, ops.maximum(ops.read(kept.longest_skip_run), run)
        )

    def restart_period(self) -> None:
        kept = self.counters
        for variable in (kept.longest_skip_run, kept.norm_sum, kept.peak_norm):
            variable.assign(0)

    def read(self) -> Reading:
        """Fetch what is needed after every batch. Each number is a transfer."""
        kept, made = self.counters, self.setting.made_level
        level = math.inf if made is None else made
        # A fixed level is known exactly, and before the first update. One that was
        # assigned is not in force until the step is compiled again.
        if not isinstance(level, float) or self.setting.assigned:
            level = float(kept.level.numpy())
        counts = kept.updates, kept.clipped_steps, kept.skipped_steps
        return Reading(
            counts=Counts(*(int(count.numpy()) for count in counts)),
            batches=int(self.batch_count.numpy()),
            grad_norm=float(kept.grad_norm.numpy()),
            level=level,
            norm_sum=float(kept.norm_sum.numpy()),
            peak_norm=float(kept.peak_norm.numpy()),
        )

    def read_peak(self) -> tuple[int, int]:
        """Fetch the batch of `peak_norm`, and the position of its largest part."""
        kept = self.counters
        return int(kept.peak_step.numpy()), int(kept.peak_variable.numpy())

    def read_longest_skip_run(self) -> int:
        return int(self.counters.longest_skip_run.numpy())

    def _note_peak(self, norm: Tensor, whole: Norms) -> None:
        kept = self.counters
        is_peak = norm > ops.read(kept.peak_norm)
        for variable, value in (
            (kept.peak_norm, norm),
            (kept.peak_step, ops.read(self.batch_count)),
            (kept.peak_variable, ops.argmax(whole.parts)),
        ):
            value = ops.cast(value, variable.dtype)
            ops.assign(variable, ops.where(is_peak, value, ops.read(variable)))


def _in_float32(whole: Norms) -> Tensor:
    return ops.cast(ops.minimum(whole.value, _LARGEST), "float32")
