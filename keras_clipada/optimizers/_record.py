"""What an optimizer notes inside the compiled step, and how the monitor reads it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_clipada._backends import ops
from keras_clipada._clipping.clippers import ClipLevel
from keras_clipada._clipping.norms import Norms
from keras_clipada._clipping.plans import Plan
from keras_clipada._types import Mode, Tensor, Variable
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
    """The counts and norms of an optimizer with this `level` and `mode`."""

    counters: Counters
    batch_count: Variable
    level: ClipLevel
    mode: Mode

    def note_update(self, whole: Norms, plan: Plan) -> None:
        """Note an update that was applied."""
        kept = self.counters
        norm = ops.cast(ops.minimum(whole.value, _LARGEST), "float32")
        is_peak = norm > ops.read(kept.peak_norm)
        for variable, value in (
            (kept.peak_norm, norm),
            (kept.peak_step, ops.read(self.batch_count)),
            (kept.peak_variable, ops.argmax(whole.parts)),
        ):
            value = ops.cast(value, variable.dtype)
            ops.assign(variable, ops.where(is_peak, value, ops.read(variable)))
        ops.assign(kept.norm_sum, ops.minimum(ops.read(kept.norm_sum) + norm, _LARGEST))
        ops.assign(kept.grad_norm, norm)
        ops.assign(kept.level, plan.level)
        clipped = ops.cast(plan.clipping.clipped, kept.clipped_steps.dtype)
        ops.add(kept.clipped_steps, clipped)
        ops.add(kept.updates, 1)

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
        kept, level = self.counters, self.level or math.inf
        counts = kept.updates, kept.clipped_steps, kept.skipped_steps
        return Reading(
            counts=Counts(*(int(count.numpy()) for count in counts)),
            batches=int(self.batch_count.numpy()),
            grad_norm=float(kept.grad_norm.numpy()),
            # A fixed level is known exactly, and before the first update.
            level=level if isinstance(level, float) else float(kept.level.numpy()),
            norm_sum=float(kept.norm_sum.numpy()),
            peak_norm=float(kept.peak_norm.numpy()),
        )

    def read_peak(self) -> tuple[int, int]:
        """Fetch the batch of `peak_norm`, and the position of its largest part."""
        kept = self.counters
        return int(kept.peak_step.numpy()), int(kept.peak_variable.numpy())

    def read_longest_skip_run(self) -> int:
        return int(self.counters.longest_skip_run.numpy())
