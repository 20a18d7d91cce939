"""`Statistics` as plain numbers, fetched from the device in one transfer."""

import math
from typing import NamedTuple

import keras
import numpy as np

from keras_clipada._backends import fit, ops
from keras_clipada._step.packed_counters import taken_peak, unpack_note
from keras_clipada._step.statistics import Statistics
from keras_clipada._types import Tensor, Variable

# A count travels as two digits in this base, each of which float32 holds exactly.
_BASE = 2**16
_COUNTS, _NUMBERS = 7, 4


class Peak(NamedTuple):
    """A norm, its batch, and the position of the variable with its largest part."""

    norm: float = 0.0
    step: int = -1
    position: int = 0


class Snapshot(NamedTuple):
    """The counts are since the optimizer was made.

    Attributes:
        norm_sum: Since the period's start, like the next two.
        longest_skip_run: The most updates in a row that were skipped.
        skip_stamp: Marks the last update skipped for a NaN or an overflow, or is 0.
        stamped_step: The batch that `skip_stamp` marks, if that is a recent one.
        peak: The largest norm of the last batches, from one snapshot to the next.
        capped_share: The share of the weights whose rate is capped, if there is a cap.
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
    capped_share: float | None = None
    variable_norms: np.ndarray = np.empty(0, "float32")


class SnapshotReader:
    """Reads one optimizer's statistics, in a `fit` of this model or in any other loop.

    Attributes:
        tap: Its reading lets the next norm replace the peak. `fetch` waits for the
            device, and can come at any later time and in any thread.
    """

    def __init__(self, statistics: Statistics, model: keras.Model | None) -> None:
        self.statistics = statistics
        self.tap = fit.make_tap(model, _take, self._counters)
        self._restart = fit.make_tap(model, _start_period, self._counters)

    def start_period(self) -> Snapshot:
        """Set what counts within a period to 0, and return a snapshot of that."""
        return self.fetch(self._restart.take()[0])

    def fetch(self, taken: Tensor) -> Snapshot:
        vector, end = ops.fetch(taken), 2 * _COUNTS + _NUMBERS
        numbers = vector[:end].tolist()
        peak, norm_sum, grad_norm, level = numbers[-_NUMBERS:]
        note, batches, updates, clipped, skipped, peak_step, position = [
            int(numbers[i] * _BASE + numbers[_COUNTS + i]) for i in range(_COUNTS)
        ]
        longest_run, stamp, stamped_step = unpack_note(note, batches)
        # A fixed level is known exactly, and before the first update. One that was
        # assigned is not in force until the step is compiled again.
        config = self.statistics.clip_config
        if not config.assigned and isinstance(config.level, float | None):
            level = math.inf if config.level is None else config.level
        has_cap = self.statistics.counters.capped_share is not None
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
            peak=Peak(abs(peak), peak_step, position),
            capped_share=float(vector[end]) if has_cap else None,
            variable_norms=vector[end + has_cap :],
        )

    def _counters(self) -> list[Variable]:
        kept = self.statistics.counters
        return [
            *(
                kept.peak_norm,
                kept.norm_sum,
                kept.skip_note,
                kept.grad_norm,
                kept.level,
            ),
            *(self.statistics.batch_count, kept.updates, kept.clipped_steps),
            *(kept.skipped_steps, kept.peak_step, kept.peak_variable),
            *(v for v in (kept.capped_share, kept.variable_norms) if v is not None),
        ]


def _take(values: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    peak, norm_sum, note, grad_norm, level, *rest = values
    counts, vectors = ops.stack([note, *rest[: _COUNTS - 1]]), rest[_COUNTS - 1 :]
    digits = [ops.cast(digit, "float32") for digit in (counts // _BASE, counts % _BASE)]
    numbers = ops.stack([peak, norm_sum, grad_norm, level])
    return ops.concatenate([*digits, numbers, *vectors]), [taken_peak(peak)]


def _start_period(values: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    zeros = list(map(keras.ops.zeros_like, values[:3]))
    return _take([*zeros, *values[3:]])[0], zeros
