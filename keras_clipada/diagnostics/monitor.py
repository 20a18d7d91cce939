"""A callback that reports what clipping does during `fit`."""

import warnings
from typing import Any, NamedTuple

import keras

from keras_clipada import _checks
from keras_clipada._backends import internals
from keras_clipada._clipping.levels import MovingLevel
from keras_clipada.diagnostics import plots
from keras_clipada.optimizers._common import (
    GuardedOptimizer,
    find_guarded,
    record_of,
    skips_spikes,
)
from keras_clipada.optimizers._record import Counts, Record

_ALARMING_SKIP_RUN = 10


class Spike(NamedTuple):
    """The largest global norm, its batch counted from 0, and its largest part."""

    norm: float
    step: int
    variable: str


class ClipMonitor(keras.callbacks.Callback):
    """Adds gradient norms and clipping counts to the logs of `fit`.

    For the epoch so far, it logs:

    - `grad_norm`: the mean global norm, before clipping;
    - `max_grad_norm`: the largest, also if `skip_above` skipped its update;
    - `clip_level`: the level now. Automatic or relative levels for each variable or
      unit are given as the global norm that they allow;
    - `clip_rate`: the share of updates in which anything was clipped;
    - `skipped_steps`: the number of updates that were skipped.

    The optimizer keeps these, so they cover every update, whatever
    `steps_per_execution` is. List the monitor before `CSVLogger`, `TensorBoard` and
    other callbacks that read them. It warns after 10 skipped updates in a row.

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
        self._at_epoch_start = self._at_last_batch = Counts()
        self._has_warned = False
        self._trace: list[plots.NormSample] = []
        self._level_label = ""
        self.spike: Spike | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        record = record_of(self._optimizer())
        record.restart_period()
        self._at_epoch_start = self._at_last_batch = record.read().counts
        self._has_warned = False
        self._level_label = _level_label(record)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._report(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._report(logs)

    def plot(self, ax: Any = None) -> Any:
        """Draw the norms against the level, and return the Matplotlib axes.

        With `steps_per_execution`, there is one norm for each execution: its last.
        """
        if not self._trace or self.spike is None:
            raise ValueError(
                "There is nothing to plot: pass this monitor to `fit` first."
            )
        return plots.norms_and_level(self._trace, self.spike, self._level_label, ax)

    def _optimizer(self) -> GuardedOptimizer:
        # On JAX, reading `self.model` is what brings the variables up to date.
        model = self.model
        return self._chosen or _unwrapped(getattr(model, "optimizer", None))

    def _report(self, logs: dict[str, Any] | None) -> None:
        optimizer = self._optimizer()
        record = record_of(optimizer)
        reading = record.read()
        counts = reading.counts
        updates, clipped, skipped = (
            now - then for now, then in zip(counts, self._at_epoch_start, strict=True)
        )
        if logs is not None:
            numbers = {
                "grad_norm": reading.norm_sum / max(updates, 1),
                "max_grad_norm": reading.peak_norm,
                "clip_level": reading.level,
                "clip_rate": clipped / max(updates, 1),
                "skipped_steps": skipped,
            }
            logs.update({self._prefix + name: x for name, x in numbers.items()})

        if reading.peak_norm > (self.spike.norm if self.spike else 0):
            step, position = record.read_peak()
            variable = internals.model_variables(optimizer)[position]
            self.spike = Spike(reading.peak_norm, step, internals.path(variable))
        if counts.updates > self._at_last_batch.updates:
            was_clipped = counts.clipped_steps > self._at_last_batch.clipped_steps
            self._trace.append(
                plots.NormSample(
                    reading.batches - 1, reading.grad_norm, reading.level, was_clipped
                )
            )
        self._at_last_batch = counts
        if skipped:
            self._warn_of_skips(record.read_longest_skip_run())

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


def _unwrapped(optimizer: Any) -> GuardedOptimizer:
    ours = find_guarded(optimizer)
    if ours is None:
        name = type(getattr(optimizer, "inner_optimizer", optimizer)).__name__
        raise ValueError(
            "ClipMonitor needs an optimizer from keras_clipada: compile the model with "
            "one, such as `Clipped(your_optimizer)`, or pass one as `optimizer`. "
            f"Received: {name}"
        )
    return ours


def _level_label(record: Record) -> str:
    level, mode = record.setting.level, record.setting.mode
    if mode == "global":
        return "clip level"
    is_given = isinstance(level, float | MovingLevel)
    return f"clip level of each {mode}" if is_given else "clip levels, combined"
