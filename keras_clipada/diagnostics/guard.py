"""A callback that keeps a non-finite batch out of the logs, and stops a lost run."""

import math
import warnings
from typing import Any

import keras

from keras_clipada import _checks
from keras_clipada._fit.dispatcher import StepDispatcher
from keras_clipada._fit.undo import Undo
from keras_clipada._keras import model_internals, model_link, tasks
from keras_clipada._step.packed_counters import SkipRun
from keras_clipada.optimizers.base import ClipadaOptimizer, loss_scale_of, statistics_of


class NonFiniteGuard(model_link.LinkedCallback):
    """Undoes all that a non-finite batch did, and stops a run that has only those.

    The optimizer skips such a batch, and keeps NaN out of the layers' state. With this
    callback, a skipped batch whose loss is not finite also leaves these as they were:

    - the loss and the metrics, which are then those of the other batches;
    - the state of every layer;
    - under `mixed_float16`, the loss scale. The batch counts in `skipped_steps`.

    A batch whose gradient is finite is kept as it would be without the callback, even
    if its loss is not. A warning at the end counts those.

    It works inside the compiled train step, so with `steps_per_execution` only the bad
    batch is undone. The model's optimizer must come from keras_clipada.

    Args:
        patience: After this many skipped updates in a row, training stops with a
            warning. A backup of `BackupAndRestore` is then kept.

    Examples:
        >>> import keras, numpy as np, warnings
        >>> from keras_clipada import ClipAdam, NonFiniteGuard
        >>> layers = [keras.Input((1,)), keras.layers.BatchNormalization()]
        >>> model = keras.Sequential(layers)
        >>> model.compile(ClipAdam(), "mse")
        >>> x = np.array([[1.0], [2.0], [np.nan], [4.0]])
        >>> with warnings.catch_warnings(action="ignore"):
        ...     run = model.fit(x, np.ones(4), 2, verbose=0, callbacks=NonFiniteGuard())
        >>> bool(np.isfinite(run.history["loss"][0]))
        True
    """

    def __init__(self, patience: int = 100) -> None:
        super().__init__()
        self._patience = _checks.integer("patience", patience, 1)
        self._batches_to_check = 0

    def on_train_begin(self, logs: Any = None) -> None:
        # On JAX, each reading of `self.model` would copy the state into its variables.
        self._guarded = model = self.model
        self._batches_to_check = self._patience
        _optimizers(model)
        _undo(model).kept.assign(0)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        model = self._guarded
        StepDispatcher.of(model, "train").wrap_next_call(undo=_undo(model))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches_to_check -= self._guarded.steps_per_execution
        if self._batches_to_check > 0:
            return
        model = self.model
        runs = _skip_runs(model)
        skipped = max(run.skipped for run in runs)
        # No run can reach the limit sooner, so until then there is nothing to fetch.
        self._batches_to_check = self._patience - max(
            r.skipped + r.uncounted for r in runs
        )
        if skipped >= self._patience and not model.stop_training:
            model.stop_training = True
            for callback in self._others:
                if isinstance(callback, keras.callbacks.BackupAndRestore):
                    _keep_backup(callback)
            warnings.warn(
                f"NonFiniteGuard stopped the training: {skipped} updates in a row "
                "were skipped. The weights are those from before. Look for the cause "
                "with `gradient_outliers`.",
                RuntimeWarning,
                stacklevel=2,
            )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # A mean over no batches reads 0, which would pass for the best loss so far.
        model, logs = self.model, logs or {}
        names = [name for name in model.get_metrics_result() if name in logs]
        losses = [logs[name] for name in names if "loss" in name]
        if losses and not any(losses) and any(r.skipped for r in _skip_runs(model)):
            logs.update(dict.fromkeys(names, math.nan))

    def on_train_end(self, logs: Any = None) -> None:
        if kept := int(_undo(self.model).kept.numpy()):
            warnings.warn(
                f"NonFiniteGuard kept {kept} batch(es) whose loss was NaN or infinite, "
                "because their gradients were finite. They have trained the model, and "
                "are in the logged loss. Look for NaN targets under a loss such as "
                "'mae', or for a term such as y * log(y) at y = 0.",
                RuntimeWarning,
                stacklevel=2,
            )


def _undo(model: keras.Model) -> Undo:
    def make() -> Undo:
        ours = _optimizers(model)
        runs = [statistics_of(each).counters.skip_run for each in ours]
        return Undo(model, ours, runs, list(filter(None, map(loss_scale_of, ours))))

    return StepDispatcher.of(model, "train").cached(Undo, make)


def _keep_backup(callback: keras.callbacks.BackupAndRestore) -> None:
    """Skip the callback's next `on_train_end`, which would delete the backup."""
    callback.on_train_end = lambda logs=None: delattr(callback, "on_train_end")


def _skip_runs(model: keras.Model) -> list[SkipRun]:
    return [statistics_of(o).skips.fetch_run() for o in _optimizers(model)]


def _optimizers(model: keras.Model) -> list[ClipadaOptimizer]:
    """Return the model's optimizers from this package. A GAN has two."""
    held = model_internals.optimizers(model)
    ours = [o for o in held if isinstance(o, ClipadaOptimizer) and o.skip_nonfinite]
    if ours:
        return ours
    names = [type(each).__name__ for each in held]
    # `compile` adds these two by itself.
    chosen = [name for name in names if name not in ("RMSprop", "LossScaleOptimizer")]
    raise ValueError(
        "NonFiniteGuard needs an optimizer from keras_clipada that has "
        "`skip_nonfinite=True`, such as `Clipped(your_optimizer)`, or the weights "
        f"themselves would become NaN. Received: {', '.join(chosen or names) or None}"
        + tasks.advice_for(model)
    )
