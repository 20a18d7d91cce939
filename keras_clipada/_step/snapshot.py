"""`Statistics` as plain numbers, fetched from the device in one transfer."""

import math
from typing import NamedTuple

import numpy as np

from keras_clipada._backends import ops
from keras_clipada._step.packed_counters import take_peak, unpack_note
from keras_clipada._step.statistics import Statistics
from keras_clipada._types import Tensor

# A count travels as two digits in this base, each of which float32 holds exactly.
_BASE = 2**16


class Peak(NamedTuple):
    """A norm, its batch, and the position of the variable with its largest part."""

    norm: float = 0.0
    step: int = -1
    position: int = 0


class Snapshot(NamedTuple):
    """The counts are since the optimizer was made.

    Attributes:
        norm_sum: Since `restart_period`, like the next two.
        longest_skip_run: The most updates in a row that were skipped.
        skip_stamp: Marks the last update skipped for a NaN or an overflow, or is 0.
        stamped_step: The batch that `skip_stamp` marks, if that is a recent one.
        peak: The largest norm of the last batches, from one snapshot to the next.
        variable_norms: Empty, unless the optimizer tracks them.
    """

    batches: int = 0
    updates: int = 0
    clipped_steps: int = 0
    skipped_steps: int = 0
    grad_norm: float = 0.0
    level: float = math.inf
    norm_sum: float = 0.0
    longest_skip_run: int = 0
    skip_stamp: int = 0
    stamped_step: int = -1
    peak: Peak = Peak()
    variable_norms: np.ndarray = np.empty(0, "float32")


class SnapshotReader:
    """Reads one optimizer's statistics. Make it once: its fetch may be compiled."""

    def __init__(self, statistics: Statistics) -> None:
        self._statistics, kept = statistics, statistics.counters
        self._variable_norms = kept.variable_norms
        counts = [
            statistics.batch_count,
            kept.updates,
            kept.clipped_steps,
            kept.skipped_steps,
            kept.skip_note,
            kept.peak_step,
            kept.peak_variable,
        ]
        numbers = [kept.grad_norm, kept.level, kept.norm_sum, kept.peak_norm]
        vectors = [] if kept.variable_norms is None else [kept.variable_norms]
        self._fetch = ops.fetcher(_pack, counts, numbers, vectors)
        self._cuts = np.cumsum([len(counts), len(counts), len(numbers)])

    def is_for(self, statistics: Statistics) -> bool:
        """Say whether it reads all of `statistics`, which can grow at the build."""
        norms = statistics.counters.variable_norms
        return statistics is self._statistics and norms is self._variable_norms

    def restart_period(self) -> None:
        kept = self._statistics.counters
        for variable in (kept.skip_note, kept.norm_sum, kept.peak_norm):
            variable.assign(0)

    def read(self) -> Snapshot:
        """Fetch the statistics, and let the next norm replace their peak."""
        high, low, values, variable_norms = np.split(self._fetch(), self._cuts)
        whole = high.astype("int64") * _BASE + low.astype("int64")
        batches, updates, clipped, skipped, note, peak_step, position = whole.tolist()
        grad_norm, level, norm_sum, peak = values.tolist()
        longest_run, stamp, stamped_step = unpack_note(note, batches)
        peak = take_peak(self._statistics.counters, peak)
        # A fixed level is known exactly, and before the first update. One that was
        # assigned is not in force until the step is compiled again.
        config = self._statistics.clip_config
        if not config.assigned and isinstance(config.level, float | None):
            level = math.inf if config.level is None else config.level
        return Snapshot(
            batches=batches,
            updates=updates,
            clipped_steps=clipped,
            skipped_steps=skipped,
            grad_norm=grad_norm,
            level=level,
            norm_sum=norm_sum,
            longest_skip_run=longest_run,
            skip_stamp=stamp,
            stamped_step=stamped_step,
            peak=Peak(peak, peak_step, position),
            variable_norms=variable_norms,
        )


def _pack(counts: list[Tensor], numbers: list[Tensor], vectors: list[Tensor]) -> Tensor:
    whole = ops.stack(counts)
    digits = [ops.cast(digit, "float32") for digit in (whole // _BASE, whole % _BASE)]
    return ops.concatenate([*digits, ops.stack(numbers), *vectors])
