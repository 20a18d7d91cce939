"""A callback that reports what clipping does during `fit`."""

import warnings
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_clipada import _checks
from keras_clipada._clipping.levels import MovingLevel
from keras_clipada._keras import internals, model_link
from keras_clipada._step.snapshot import Snapshot, SnapshotReader
from keras_clipada._step.statistics import Statistics
from keras_clipada.diagnostics import plots
from keras_clipada.diagnostics._trace import (
    LocalSpike,
    Trace,
    VariableTrace,
    local_spikes,
    row_between,
)
from keras_clipada.optimizers.base import (
    ClipadaOptimizer,
    find_ours,
    skips_spikes,
    statistics_of,
)

_ALARMING_SKIP_RUN = 10


class Spike(NamedTuple):
    """The largest global norm, its batch counted from 0, and its largest part."""

    norm: float
    step: int
    variable: str


class ClipMonitor(model_link.LinkedCallback):
    """Adds gradient norms and clipping counts to the logs of `fit`.

    For the epoch so far, it logs:

    - `grad_norm`: the mean global norm, before clipping;
    - `max_grad_norm`: the largest, also if `skip_above` skipped its update;
    - `clip_level`: the level now. Automatic or relative levels for each variable or
      unit are given as the global norm that they allow;
    - `clip_rate`: the share of updates in which anything was clipped;
    - `skipped_steps`: the number of updates that were skipped.

    After each batch it also logs `step_grad_norm`, that update's own norm, as `trace`
    has it.

    The optimizer keeps these, so they cover every update, whatever
    `steps_per_execution` is. The monitor runs before Keras' callbacks, so `CSVLogger`
    and `TensorBoard` get them too. It warns after 10 skipped updates in a row.

    Args:
        optimizer: The optimizer to watch, if it is not the model's own.
        prefix: Put before each name in the logs, to tell two monitors apart.

    Attributes:
        spike: The largest norm that the monitor has seen, as `(norm, step, variable)`,
            where `variable` is the path of the one with the largest gradient. It is
            `None` until an update has had a gradient.

    Examples:
        >>> import keras, numpy as np
        >>> from keras_clipada import ClipAdam, ClipMonitor
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(ClipAdam(), "mse")
        >>> x, y = np.ones((8, 1)), np.array([0, 0, 0, 0, 0, 1e6, 0, 0])
        >>> monitor = ClipMonitor()
        >>> history = model.fit(x, y, 2, shuffle=False, callbacks=[monitor], verbose=0)
        >>> monitor.spike.step
        2
    """

    def __init__(
        self, optimizer: keras.optimizers.Optimizer | None = None, prefix: str = ""
    ) -> None:
        super().__init__()
        if not isinstance(prefix, str):
            raise _checks.rejected("prefix", "a string", prefix)
        self._chosen = None if optimizer is None else _unwrapped(optimizer)
        self._prefix = prefix
        self._reader: SnapshotReader | None = None
        self._at_epoch_start = self._at_last_batch = Snapshot()
        self._largest_norm = 0.0
        self._has_warned = False
        self._names: list[str] = []
        self._trace = Trace()
        self._variable_trace = VariableTrace()
        self._level_label = ""
        self.spike: Spike | None = None

    @property
    def trace(self) -> dict[str, np.ndarray]:
        """Each update so far, as columns that `pandas.DataFrame` takes.

        - `step`: the optimizer's count of batches before this one;
        - `norm`: the global norm before clipping, or NaN if a NaN, an infinity or an
          overflow skipped the update;
        - `level`: as `clip_level` in the logs;
        - `clipped`, `skipped`: whether the update was;
        - `variable`: the path of the one with the largest gradient, or "" if unknown.

        With `steps_per_execution`, a row stands for one execution: for its last
        non-finite update if it had one, or else for its largest norm.
        """
        return self._trace.columns()

    def spikes(self, top: int = 10) -> list[LocalSpike]:
        """Return the steps that stand out most from their neighbours, worst first.

        Each is `(step, norm, ratio, variable)`. The ratio is the norm over the median
        of the 10 rows of `trace` before it or the 10 after it, whichever is higher.
        Non-finite steps are left out: `trace` has them.

        Args:
            top: The most steps to return.
        """
        return local_spikes(self.trace, _checks.integer("top", top, 1))

    def plot(self, ax: Any = None) -> Any:
        """Draw `trace` against the level, and return the Matplotlib axes."""
        trace = self.trace
        if not len(trace["step"]):
            raise ValueError(
                "There is nothing to plot: pass this monitor to `fit` first."
            )
        return plots.norms_and_level(trace, self.spike, self._level_label, ax)

    def plot_variables(self, ax: Any = None) -> Any:
        """Draw each variable's norm over time, and return the Matplotlib axes.

        The optimizer needs `track_variables=True`. The eight variables with the largest
        norms are named. A long run is drawn as 100 points, each the largest norm of the
        steps from there to the next. Skipped updates are left out, and with
        `steps_per_execution` so are all but each execution's last.
        """
        steps, norms = self._variable_trace.table()
        if not len(steps):
            raise ValueError(
                "There is nothing to plot: make the optimizer with "
                "`track_variables=True`, and pass this monitor to `fit`."
            )
        return plots.variable_norms(steps, norms, self._variable_trace.names, ax)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        statistics = statistics_of(self._optimizer())
        reader = self._reader_of(statistics)
        reader.restart_period()
        self._at_epoch_start = self._at_last_batch = reader.read()
        self._largest_norm = 0.0
        self._has_warned = False
        self._names = []
        self._level_label = _level_label(statistics)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._report(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._report(logs)

    def _optimizer(self) -> ClipadaOptimizer:
        # On JAX, reading `self.model` is what brings the variables up to date.
        model = self.model
        return self._chosen or _unwrapped(getattr(model, "optimizer", None))

    def _reader_of(self, statistics: Statistics) -> SnapshotReader:
        if self._reader is None or not self._reader.is_for(statistics):
            self._reader = SnapshotReader(statistics)
        return self._reader

    def _report(self, logs: dict[str, Any] | None) -> None:
        optimizer = self._optimizer()
        # On TensorFlow, the first batch builds the optimizer.
        self._names = self._names or [
            internals.path(v) for v in internals.model_variables(optimizer)
        ]
        now, start = (
            self._reader_of(statistics_of(optimizer)).read(),
            self._at_epoch_start,
        )
        step_norm = self._remember(self._at_last_batch, now)
        self._at_last_batch = now
        updates = max(now.updates - start.updates, 1)
        skipped = now.skipped_steps - start.skipped_steps
        numbers = {
            "grad_norm": now.norm_sum / updates,
            "max_grad_norm": self._largest_norm,
            "clip_level": now.level,
            "clip_rate": (now.clipped_steps - start.clipped_steps) / updates,
            "skipped_steps": skipped,
        }
        if step_norm is not None:
            numbers["step_grad_norm"] = step_norm
        if logs is not None:
            logs.update({self._prefix + name: x for name, x in numbers.items()})
        if skipped:
            self._warn_of_skips(now.longest_skip_run)

    def _remember(self, then: Snapshot, now: Snapshot) -> float | None:
        """Add what happened between two readings, and return its norm in `trace`."""
        names, peak = self._names, now.peak
        self._largest_norm = max(self._largest_norm, peak.norm)
        if peak.norm > (self.spike.norm if self.spike else 0):
            self.spike = Spike(peak.norm, peak.step, names[peak.position])
        if now.updates > then.updates and len(now.variable_norms):
            if names != self._variable_trace.names:
                self._variable_trace = VariableTrace(names)
            self._variable_trace.append(now.batches - 1, now.variable_norms)
        row = row_between(then, now, names)
        if row is None:
            return None
        self._trace.append(row)
        return row.norm

    def _warn_of_skips(self, run: int) -> None:
        if run >= _ALARMING_SKIP_RUN and not self._has_warned:
            self._has_warned = True
            is_on = skips_spikes(self._optimizer())
            cause = " or a norm over `skip_above` levels" * is_on
            warnings.warn(
                f"{run} updates in a row were skipped for a non-finite gradient"
                f"{cause}, so the model is not learning. Look for NaN in the data, "
                f"the loss and the weights{', or raise the level' * is_on}.",
                RuntimeWarning,
                stacklevel=2,
            )


def _unwrapped(optimizer: Any) -> ClipadaOptimizer:
    ours = find_ours(optimizer)
    if ours is None:
        chosen = getattr(optimizer, "inner_optimizer", optimizer)
        raise ValueError(
            "ClipMonitor needs an optimizer from keras_clipada: compile the model with "
            "one, such as `Clipped(your_optimizer)`, or pass one as `optimizer`. "
            f"Received: {type(chosen).__name__}"
        )
    return ours


def _level_label(statistics: Statistics) -> str:
    level, mode = statistics.clip_config.level, statistics.clip_config.mode
    if mode == "global":
        return "clip level"
    is_given = isinstance(level, float | MovingLevel)
    return f"clip level of each {mode}" if is_given else "clip levels, combined"
