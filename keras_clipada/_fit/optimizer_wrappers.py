"""The work that our optimizers put around Keras' step, with no callback."""

from functools import partial
from typing import Any

import keras

from keras_clipada._backends import fit, ops
from keras_clipada._backends.protocols.fit import ModelStep, StepWrapper
from keras_clipada._fit.layer_state import LayerState, are_finite
from keras_clipada._fit.logs import bring_back_nonfinite, clear_nonfinite, repaired_logs
from keras_clipada._keras import model_internals, model_link
from keras_clipada._step.dropped_batches import Before, LossScale
from keras_clipada._types import Tensor, Variable


def wrapped_function(model: keras.Model) -> model_link.StepFunction:
    """Return the model's `train_function`, with the wrappers that it needs."""
    if wrappers := optimizer_wrappers(model, is_guarded=False):
        return fit.model_step(model, "train", wrappers).function()
    return model.train_function


def optimizer_wrappers(model: keras.Model, is_guarded: bool) -> list[StepWrapper]:
    """Return the wrappers, but for those whose work the guard's `Undo` does too."""
    wrappers: list[StepWrapper] = []
    if not is_guarded:
        if scale := model_link.loss_scale(model):
            wrappers.append(BadLoss(model, scale))
        state = LayerState(model)
        state.find()
        if state.groups or not state.is_complete:
            wrappers.append(state)
    return [*wrappers, *fit.nan_wrappers]


class BadLoss(StepWrapper):
    """Counts a batch that the loss scale drops, if its loss is not finite.

    No lower scale would mend such a batch, so the scale stays.
    """

    def __init__(self, model: keras.Model, scale: LossScale) -> None:
        self._model, self._scale = model, scale

    def around(self, step: ModelStep, batch: Any) -> Any:
        totals = [model_internals.loss_trackers(self._model)[0].total]
        old, before = list(map(ops.read_copy, totals)), self._scale.before()
        step.write(partial(clear_nonfinite, totals))

        logs = step.run(batch)

        is_bad = step.on_any_replica(~are_finite(list(map(ops.read, totals))))[0]
        step.write(partial(self._settle, totals), old, before, is_bad)
        return repaired_logs(self._model, logs, are_finite(old)[0])

    def _settle(
        self, totals: list[Variable], old: list[Tensor], before: Before, is_bad: Tensor
    ) -> None:
        bring_back_nonfinite(totals, old)
        if self._scale.wrapper.built and ops.peek(is_bad) is not False:
            self._scale.hold_for_bad_batch(before, is_bad)
