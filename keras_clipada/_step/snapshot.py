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
# The counters in a reading, in its order. The vectors are optional.
_COUNTS = (
    *("batches", "updates", "clipped_steps", "skipped_steps"),
    *("skip_note", "peak_step", "peak_variable"),
)
_NUMBERS = ("grad_norm", "level", "norm_sum", "peak_norm")
_VECTORS = ("capped_share", "variable_norms")
_PER_PERIOD = ("norm_sum", "peak_norm", "skip_note")


class Peak(NamedTuple):
    """A norm, its batch, and the position of the variable with its largest part."""

    norm: float = 0.0
    step: int = -1
    position: int = 0


class Snapshot(NamedTuple):
    """The statistics at one moment. Counts are since the optimizer was made.

    Attributes:
        norm_sum: Since `start_period`, like the next two.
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


class Snapshots:
    """Reads one optimizer's statistics, in a `fit` of this model or in any other loop.

    Attributes:
        reader: Takes a reading, which stays on the device, and starts a new peak.
    """

    def __init__(self, statistics: Statistics, model: keras.Model | None) -> None:
        self.statistics = statistics
        self.reader = fit.variable_reader(model, _take, self._counters)
        self._restart = fit.variable_reader(model, _start_period, self._counters)

    def start_period(self) -> Snapshot:
        """Set what counts within a period to 0, and return a snapshot of that."""
        return self.fetch(self._restart.take()[0])

    def fetch(self, reading: Tensor) -> Snapshot:
        """Wait for a reading and decode it, at any later time and in any thread."""
        vector, size = ops.fetch(reading), len(_COUNTS)
        numbers = vector[: (end := 2 * size + len(_NUMBERS))].tolist()
        counts = [int(numbers[i] * _BASE + numbers[size + i]) for i in range(size)]
        found = dict(zip(_COUNTS + _NUMBERS, counts + numbers[2 * size :], strict=True))
        norm, step, place = map(found.pop, ("peak_norm", "peak_step", "peak_variable"))
        found |= unpack_note(found.pop("skip_note"), found["batches"])
        # A fixed level is known exactly, and before the first update. One that was
        # assigned is not in force until the step is compiled again.
        config = self.statistics.clip_config
        if not config.assigned and isinstance(config.level, float | None):
            found["level"] = math.inf if config.level is None else config.level
        if has_cap := self.statistics.counters.capped_share is not None:
            found["capped_share"] = float(vector[end])
        peak = Peak(abs(norm), step, place)
        return Snapshot(**found, peak=peak, variable_norms=vector[end + has_cap :])

    def _counters(self) -> dict[str, Variable]:
        kept = vars(self.statistics.counters) | {"batches": self.statistics.batch_count}
        names = _COUNTS + _NUMBERS + _VECTORS
        return {name: kept[name] for name in names if kept[name] is not None}


def _take(values: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    counts, numbers = (ops.stack([values[n] for n in x]) for x in (_COUNTS, _NUMBERS))
    digits = [ops.cast(digit, "float32") for digit in (counts // _BASE, counts % _BASE)]
    vectors = [values[name] for name in _VECTORS if name in values]
    reading = ops.concatenate([*digits, numbers, *vectors])
    return reading, {"peak_norm": taken_peak(values["peak_norm"])}


def _start_period(values: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    zeros = {name: keras.ops.zeros_like(values[name]) for name in _PER_PERIOD}
    return _take(values | zeros)[0], zeros
