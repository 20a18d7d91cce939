"""Turns snapshots into `ClipMonitor`'s logs, trace and spike."""

import math
import warnings
from typing import TypeAlias

from keras_clipada._keras import internals
from keras_clipada._step.snapshot import Snapshot
from keras_clipada.diagnostics._trace import Trace, VariableTrace, row_between
from keras_clipada.optimizers.base import ClipadaOptimizer, skips_spikes

Numbers: TypeAlias = dict[str, float]

_ALARMING_SKIP_RUN = 10


class SnapshotHistory:
    """Takes one optimizer's snapshots in order."""

    def __init__(self) -> None:
        self.trace, self.variable_trace = Trace(), VariableTrace()
        self.peak: tuple[float, int, str] | None = None
        self.start_epoch(Snapshot())

    def start_epoch(self, start: Snapshot) -> None:
        self._start = self._last = start
        self._largest_norm = math.nan
        self._has_warned = False
        self._names: list[str] = []

    @property
    def batches(self) -> int:
        """The optimizer's count at the last snapshot."""
        return self._last.batches

    def add(self, now: Snapshot, optimizer: ClipadaOptimizer) -> Numbers:
        """Add a snapshot, and return the logs of the epoch so far."""
        # On TensorFlow, the first batch builds the optimizer.
        self._names = self._names or [
            internals.path(v) for v in internals.model_variables(optimizer)
        ]
        step_norm, start = self._remember(self._last, now), self._start
        self._last = now
        updates = now.updates - start.updates or math.nan
        skipped = now.skipped_steps - start.skipped_steps
        numbers = {
            "grad_norm": now.norm_sum / updates,
            "max_grad_norm": self._largest_norm,
            "clip_level": now.level,
            "clip_rate": (now.clipped_steps - start.clipped_steps) / updates,
            "skipped_steps": skipped,
        }
        if now.capped_share is not None:
            numbers["capped_weights"] = now.capped_share
        if step_norm is not None:
            numbers["step_grad_norm"] = step_norm
        if skipped:
            self._warn_of_skips(now.longest_skip_run, optimizer)
        return numbers

    def _remember(self, then: Snapshot, now: Snapshot) -> float | None:
        """Add what happened between two readings, and return its norm in `trace`."""
        names, peak = self._names, now.peak
        if peak.norm > 0 or now.updates > then.updates:
            # In this order, `max` passes over the NaN that an epoch starts with.
            self._largest_norm = max(peak.norm, self._largest_norm)
        if peak.norm > (self.peak[0] if self.peak else 0):
            self.peak = peak.norm, peak.step, names[peak.position]
        if now.updates > then.updates and len(now.variable_norms):
            if names != self.variable_trace.names:
                self.variable_trace = VariableTrace(names)
            self.variable_trace.append(now.batches - 1, now.variable_norms)
        row = row_between(then, now, names)
        if row is None:
            return None
        self.trace.append(row)
        return row.norm

    def _warn_of_skips(self, run: int, optimizer: ClipadaOptimizer) -> None:
        if run >= _ALARMING_SKIP_RUN and not self._has_warned:
            self._has_warned = True
            is_on = skips_spikes(optimizer)
            cause = " or a norm over `skip_above` levels" * is_on
            warnings.warn(
                f"{run} updates in a row were skipped for a non-finite gradient"
                f"{cause}, so the model is not learning. Look for NaN in the data, "
                f"the loss and the weights{', or raise the level' * is_on}.",
                RuntimeWarning,
                stacklevel=2,
            )
