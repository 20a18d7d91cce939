"""A callback that keeps a non-finite batch from leaving a trace in the model."""

import math
import warnings
from typing import Any

import keras

from keras_clipada import _checks
from keras_clipada._backends import models
from keras_clipada._keras import internals
from keras_clipada._step.dropped_batches import LossScale
from keras_clipada._step.packed_counters import SkipRun
from keras_clipada.diagnostics._undo import Undo
from keras_clipada.optimizers.base import (
    ClipadaOptimizer,
    inner_name,
    mark_guarded,
    statistics_of,
)


class NonFiniteGuard(keras.callbacks.Callback):
    """Undoes what a non-finite batch did outside the optimizer.

    The optimizer skips such a batch, which protects the trainable weights. With this
    callback, a batch that makes the loss or a layer's state non-finite also leaves
    these as they were:

    - the layers' state, such as the moving statistics of `BatchNormalization`;
    - the loss and the metrics, which are then those of the other batches;
    - under `mixed_float16`, the loss scale. The batch counts in `skipped_steps`, and
      nothing takes the scale below 1.

    It works inside the compiled train step, so with `steps_per_execution` only the bad
    batch is undone. The model's optimizer must come from keras_clipada. List it
    before callbacks that watch the training loss: it reports an epoch with no good
    batch as NaN.

    Args:
        patience: After this many skipped updates in a row, training stops with a
            warning.

    Examples:
        >>> import keras, numpy as np, warnings
        >>> from keras_clipada import ClipAdam, NonFiniteGuard
        >>> layers = [keras.Input((1,)), keras.layers.BatchNormalization()]
        >>> model = keras.Sequential(layers)
        >>> model.compile(ClipAdam(), "mse")
        >>> x = np.array([[1.0], [2.0], [np.nan], [4.0]])
        >>> with warnings.catch_warnings(action="ignore"):
        ...     _ = model.fit(x, np.ones(4), 2, callbacks=[NonFiniteGuard()], verbose=0)
        >>> all(np.isfinite(weight).all() for weight in model.get_weights())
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
        for optimizer in _optimizers(model):
            mark_guarded(optimizer)
        for scale in _scales(model):
            scale.restart_if_spent()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        model = self._guarded
        plain = model.train_function
        # Kept with Keras' function, it is compiled once, and `compile` discards both.
        if not hasattr(plain, "guarded"):
            plain.guarded = models.watched(model, Undo(model, _scales(model)))

        def once(*arguments: Any) -> Any:
            # So the model is as it was, however `fit` ends.
            model.train_function = plain
            return plain.guarded(*arguments)

        model.train_function = once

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
        if skipped >= self._patience:
            model.stop_training = True
            for scale in _scales(model):
                scale.restart_if_spent()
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


def _skip_runs(model: keras.Model) -> list[SkipRun]:
    return [statistics_of(o).skips.fetch_run() for o in _optimizers(model)]


def _optimizers(model: keras.Model) -> list[ClipadaOptimizer]:
    """Return those of ours that the model holds: a GAN has two."""
    held = internals.with_nested(model)
    ours = [o for o in held if isinstance(o, ClipadaOptimizer) and o.skip_nonfinite]
    if not ours:
        raise ValueError(
            "NonFiniteGuard needs an optimizer from keras_clipada that has "
            "`skip_nonfinite=True`, such as `Clipped(your_optimizer)`, or the weights "
            f"themselves would become NaN. Received: {inner_name(model.optimizer)}"
        )
    return ours


def _scales(model: keras.Model) -> list[LossScale]:
    ours = _optimizers(model)
    return [
        LossScale(wrapper, statistics_of(wrapper.inner_optimizer))
        for wrapper in internals.with_nested(model)
        if isinstance(wrapper, keras.optimizers.LossScaleOptimizer)
        and wrapper.inner_optimizer in ours
    ]
