"""A callback that reports what clipping does during `fit`."""

from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_clipada import _checks
from keras_clipada._clipping.levels import MovingLevel
from keras_clipada._fit.dispatcher import StepDispatcher
from keras_clipada._keras import internals, model_link, tasks
from keras_clipada._step.snapshot import Snapshots
from keras_clipada._step.statistics import Statistics
from keras_clipada._types import Tensor
from keras_clipada.diagnostics import plots
from keras_clipada.diagnostics._high_rate import warn_of_high_rate
from keras_clipada.diagnostics._job_queue import JobQueue
from keras_clipada.diagnostics._snapshot_history import Numbers, SnapshotHistory
from keras_clipada.diagnostics._trace import LocalSpike, local_spikes
from keras_clipada.optimizers.base import ClipadaOptimizer, find_ours, statistics_of


class Spike(NamedTuple):
    """The largest global norm, its batch counted from 0, and its largest part."""

    norm: float
    step: int
    variable: str


class _Source(NamedTuple):
    optimizer: ClipadaOptimizer
    snapshots: Snapshots


class ClipMonitor(model_link.LinkedCallback):
    """Adds gradient norms and clipping counts to the logs of `fit`.

    For the epoch so far, it logs:

    - `grad_norm`: the mean global norm, before clipping;
    - `max_grad_norm`: the largest, also if `skip_above` skipped its update;
    - `clip_level`: the level now. Automatic or relative levels for each variable or
      unit are given as the global norm that they allow;
    - `clip_rate`: the share of updates in which anything was clipped;
    - `skipped_steps`: the number of updates that were skipped;
    - `capped_weights`, with `rate_cap`: the share of the weights whose rate the last
      update lowered.

    A mean or a share is NaN until an update of the epoch has been applied, and the
    largest norm is NaN until there is one. After each batch it also logs
    `step_grad_norm`, that update's own norm, as `trace` has it.

    The optimizer keeps these, so they cover every update, whatever
    `steps_per_execution` is, and the next step does not wait for them. The monitor runs
    before Keras' callbacks, so `CSVLogger` and `TensorBoard` get them too. It warns
    after 10 skipped updates in a row. For an optimizer like Adam that has no
    `rate_cap`, it also warns of a rate that is, or will be, far above the cap.

    Args:
        optimizer: The optimizer to watch, if it is not the model's own.
        prefix: Put before each name in the logs, to tell two monitors apart.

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

    # Keras may then end a batch in another thread, while the next ones run.
    async_safe = True

    def __init__(
        self, optimizer: keras.optimizers.Optimizer | None = None, prefix: str = ""
    ) -> None:
        super().__init__()
        if not isinstance(prefix, str):
            raise _checks.rejected("prefix", "a string", prefix)
        self._chosen = None if optimizer is None else _unwrapped(optimizer)
        self._prefix = prefix
        self._monitored: keras.Model | None = None
        self._source: _Source | None = None
        self._history, self._jobs = SnapshotHistory(), JobQueue[Numbers]()
        self._are_logs_unread = False
        self._level_label = ""
        self._has_looked_ahead = self._has_warned_of_rate = False

    @property
    def spike(self) -> Spike | None:
        """The largest norm that the monitor has seen, as `(norm, step, variable)`.

        `variable` is the path of the one with the largest gradient. This is `None`
        until an update has had a gradient.
        """
        peak = self._caught_up().peak
        return None if peak is None else Spike(*peak)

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
        return self._caught_up().trace.columns()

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
        trace = self._caught_up().variable_trace
        steps, norms = trace.table()
        if not len(steps):
            raise ValueError(
                "There is nothing to plot: make the optimizer with "
                "`track_variables=True`, and pass this monitor to `fit`."
            )
        return plots.variable_norms(steps, norms, trace.names, ax)

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._jobs.catch_up()
        # On JAX, each reading of `self.model` would copy the state into its variables.
        self._monitored, self._source = self.model, None

    def on_train_begin(self, logs: Any = None) -> None:
        self._has_looked_ahead = self._has_warned_of_rate = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        history, source = self._caught_up(), self._find_source()
        history.start_epoch(source.snapshots.start_period())
        self._jobs = JobQueue()
        self._are_logs_unread = bool(self._others) and not self._are_batch_logs_read()
        self._level_label = _level_label(source.snapshots.statistics)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._has_looked_ahead:
            self._check_rate()
        if getattr(self._monitored, "train_function", None):
            reader = (self._source or self._find_source()).snapshots.reader
            dispatcher = StepDispatcher.of(self._monitored, "train")
            dispatcher.read_after_next_call(
                reader, self, partial(self._postpone, batch)
            )

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._are_logs_unread and self._jobs.has_had_jobs:
            self._jobs.run_soon(batch)
        else:
            # A loop of the user's leaves nothing in the queue.
            self._log(self._jobs.result(batch) or self._numbers_now(), logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._log(self._numbers_now(), logs)
        self._check_rate()

    def _check_rate(self) -> None:
        """Check the rate now, and the first time also that of the rest of `fit`."""
        optimizer = (self._source or self._find_source()).optimizer
        # The first batch may build the optimizer. During an epoch, JAX has its state.
        if not optimizer.built or internals.is_detached(optimizer.skipped_steps):
            return
        params = {} if self._has_looked_ahead else self.params or {}
        self._has_looked_ahead = True
        if optimizer.rate_cap is None and not self._has_warned_of_rate:
            now = self._history.batches
            last = now + (params.get("steps") or 0) * (params.get("epochs") or 1)
            self._has_warned_of_rate = warn_of_high_rate(optimizer, now, last)

    def _find_source(self) -> _Source:
        model = self._monitored
        optimizer = self._chosen or _unwrapped(getattr(model, "optimizer", None), model)
        if self._source is None or self._source.optimizer is not optimizer:
            make = partial(Snapshots, statistics_of(optimizer), model)
            if getattr(model, "train_function", None):
                # A step that was compiled with a reader serves every later `fit`.
                make = partial(
                    StepDispatcher.of(model, "train").cached, optimizer, make
                )
            self._source = _Source(optimizer, make())
        return self._source

    def _are_batch_logs_read(self) -> bool:
        base = keras.callbacks.Callback
        hooks = [(self.on_train_batch_end, ClipMonitor.on_train_batch_end)] + [
            (getattr(other, name), getattr(base, name))
            for other in self._others
            for name in ("on_train_batch_end", "on_batch_end")
        ]
        return any(getattr(hook, "__func__", None) is not own for hook, own in hooks)

    def _postpone(self, batch: int, reading: Tensor) -> None:
        self._jobs.add(batch, partial(self._numbers, reading))

    def _caught_up(self) -> SnapshotHistory:
        self._jobs.catch_up()
        return self._history

    def _numbers(self, reading: Tensor) -> Numbers:
        optimizer, snapshots = self._source or self._find_source()
        return self._history.add(snapshots.fetch(reading), optimizer)

    def _numbers_now(self) -> Numbers:
        self._jobs.catch_up()
        return self._numbers(self._find_source().snapshots.reader.take()[0])

    def _log(self, numbers: Numbers, logs: dict[str, Any] | None) -> None:
        if logs is not None:
            logs.update({self._prefix + name: x for name, x in numbers.items()})


def _unwrapped(optimizer: Any, model: keras.Model | None = None) -> ClipadaOptimizer:
    ours = find_ours(optimizer)
    if ours is None:
        chosen = getattr(optimizer, "inner_optimizer", optimizer)
        raise ValueError(
            "ClipMonitor needs an optimizer from keras_clipada: compile the model with "
            "one, such as `Clipped(your_optimizer)`, or pass one as `optimizer`. "
            f"Received: {type(chosen).__name__}{tasks.advice_for(model)}"
        )
    return ours


def _level_label(statistics: Statistics) -> str:
    level, mode = statistics.clip_config.level, statistics.clip_config.mode
    if mode == "global":
        return "clip level"
    is_given = isinstance(level, float | MovingLevel)
    return f"clip level of each {mode}" if is_given else "clip levels, combined"
