"""Three counters that each hold two facts, since a new variable would break files.

skip_run    The updates in a row that were skipped. Below 0, the batches in a row
            that a `LossScaleOptimizer` dropped, and that are not yet skips.
skip_note   stamp * 2^12 + the longest run of skips. The stamp is 1 + batch % 2^18
            of the last update that was skipped for a NaN or an overflow, or 0.
peak_norm   The largest norm since the last snapshot. A snapshot makes it negative,
            so that the next norm replaces it, and a second monitor can still read it.
"""

from typing import NamedTuple

from keras_clipada._backends import ops
from keras_clipada._saving.variables import Counters
from keras_clipada._step.outcome import Outcome
from keras_clipada._types import Condition, Tensor, Variable

# The ranges of the two numbers in `skip_note`. Together they fit int32.
_RUNS, _STAMPS = 2**12, 2**18


class SkipRun(NamedTuple):
    """The last batches in a row that made no update. One of the counts is 0."""

    skipped: int
    uncounted: int


class Skips(NamedTuple):
    """Writes `skipped_steps`, `skip_run` and `skip_note`."""

    counters: Counters
    batch_count: Variable

    def note_update(self, outcome: Outcome) -> None:
        kept = self.counters
        if ops.peek(outcome.is_applied):
            ops.assign(kept.skip_run, 0)
            return
        count = 1 - ops.cast(outcome.is_applied, kept.skipped_steps.dtype)
        run = (ops.maximum(ops.read(kept.skip_run), 0) + 1) * count
        self._write(count, run, outcome.is_nonfinite)

    def note_drop(self, was_dropped: Tensor, is_counted: Tensor) -> None:
        """Note the last batch, if a `LossScaleOptimizer` dropped it.

        If `is_counted`, it and the uncounted drops just before it become skips.
        """
        run, is_counted = ops.read(self.counters.skip_run), was_dropped & is_counted
        waiting = ops.maximum(-run, 0) + 1
        self._write(
            ops.where(is_counted, waiting, 0),
            ops.where(is_counted, abs(run) + 1, ops.where(was_dropped, -waiting, run)),
            is_counted,
        )

    def count_drop(self, is_at_fault: Tensor, packed_run_before: Tensor) -> None:
        """Count an uncounted drop as a skip, if the batch itself was at fault."""
        run = ops.read(self.counters.skip_run)
        is_new = is_at_fault & (run < 0)
        self._write(
            ops.cast(is_new, self.counters.skipped_steps.dtype),
            ops.where(is_new, ops.maximum(packed_run_before, 0) + 1, run),
            is_new,
        )

    def stamp(self) -> Tensor:
        """Return a number that changes with each skip for a NaN or an overflow."""
        return ops.read(self.counters.skip_note) // _RUNS

    def fetch_run(self) -> SkipRun:
        run = int(self.counters.skip_run.numpy())
        return SkipRun(skipped=max(run, 0), uncounted=max(-run, 0))

    def _write(self, count: Tensor, run: Tensor, is_nonfinite: Condition) -> None:
        kept = self.counters
        ops.add(kept.skipped_steps, count)
        ops.assign(kept.skip_run, run)
        note = ops.read(kept.skip_note)
        now = ops.read(self.batch_count) % _STAMPS + 1
        stamp = ops.where(is_nonfinite, now, note // _RUNS)
        longest = ops.maximum(note % _RUNS, ops.minimum(run, _RUNS - 1))
        ops.assign(kept.skip_note, stamp * _RUNS + longest)


def unpack_note(note: int, batches: int) -> dict[str, int]:
    """Return the fields of a `Snapshot` that are packed in `skip_note`."""
    stamp, longest = divmod(note, _RUNS)
    step = batches - (batches - (stamp - 1)) % _STAMPS
    return {"longest_skip_run": longest, "skip_stamp": stamp, "stamped_step": step}


def is_new_peak(counters: Counters, norm: Tensor) -> Tensor:
    peak = ops.read(counters.peak_norm)
    return ops.where(peak > 0, norm > peak, norm >= 0)


def taken_peak(peak_norm: Tensor) -> Tensor:
    """Return `peak_norm` marked as read, so that the next norm replaces it."""
    return -abs(peak_norm)
