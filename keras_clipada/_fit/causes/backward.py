"""Finds the first place in the backward pass at which a gradient is not finite.

The pass is compiled as the step is, since XLA gives NaN where TensorFlow alone may not.
"""

from functools import partial
from typing import Any

import keras
import numpy as np

from keras_clipada._backends import models, ops, rows
from keras_clipada._fit.causes import cause
from keras_clipada._fit.causes.calls import Call, following
from keras_clipada._fit.causes.cause import Cause
from keras_clipada._fit.screening import batches
from keras_clipada._fit.screening.cleaning import Weighing
from keras_clipada._keras import internals, model_calls, model_internals
from keras_clipada._types import Tensor

_SUSPECTS = (
    "A square root, a norm, a deviation and a power below 1 have no slope at 0: add a "
    "small number, such as 1e-12, under the root. `where` also passes on the NaN "
    "gradient of the branch that it does not take."
)
_HIDDEN_TARGETS = (
    "Its targets have NaN. `where` keeps that out of the value, but not out of the "
    "gradient. Replace the NaN before any arithmetic, or use a plain loss with "
    "`ClipRows`."
)
_FOCAL = "With `gamma` below 1, it has no slope at a sure prediction. Use 1 or more."
_GROWTH = "The gradient overflows there. Scale the inputs and the targets."


class BackwardSearch:
    """Takes the gradient of one batch, whose loss is finite, as the step would."""

    def __init__(self, model: keras.Model, weighing: Weighing, training: bool) -> None:
        self._model, self._weighing, self._training = model, weighing, training
        # In the order of the backward pass: a subject and a remedy, and rows' flags.
        self._places: list[tuple[str, str]] = []
        self._flags: list[Tensor] = []

    def first_cause(self, batch: Any, count: int) -> Cause | None:
        y = keras.utils.unpack_x_y_sample_weight(batch)[1]
        self._has_nan_target = cause.as_array(batches.has_nan(y, count)).any()
        search = models.compiled(self._model, self._search, as_in_step=True)
        of_places, of_variables = search(batch)
        for (subject, remedy), flags in zip(self._places, of_places, strict=True):
            if (is_bad := cause.as_array(flags) > 0).any():
                where = cause.in_rows(cause.by_row(is_bad, count))
                return _described(subject, where, remedy)
        # The variables of the last layers come first in the backward pass.
        positions = np.flatnonzero(cause.as_array(of_variables))
        return self._in_variable(positions[-1]) if len(positions) else None

    def _search(self, batch: Any) -> tuple[list[Tensor], Tensor]:
        model, layers = self._model, model_internals.layers(self._model)
        self._places, self._flags, self._trace = [], [], rows.trace()
        with (
            model_calls.keeping_numbers(layers),
            rows.without_side_effects(layers),
            following(model, self._call),
            model_calls.losses_through(model, self._loss),
        ):
            values = [v.value for v in model.trainable_weights]
            gradients = models.gradients(partial(self._total_loss, batch), values)
        return self._flags, ops.stack([ops.any(~ops.isfinite(g)) for g in gradients])

    def _total_loss(self, batch: Any, values: list[Any]) -> Tensor:
        model, training = self._model, self._training
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        with model_calls.ScratchScope(model) as scope:
            for update in zip(model.trainable_weights, values, strict=True):
                scope.add_update(update)
            p = model_internals.predict(model, x, training)
            with rows.lenient():
                loss = model_internals.total_loss(model, x, y, p, weights, training)
        # So small a gradient cannot overflow float16, and still becomes NaN at a fault.
        return loss / 2**10 if model_internals.computes_in_float16(model) else loss

    def _call(self, call: Call) -> Any:
        own = cause.title(call.operation)
        remedy = _GROWTH if model_internals.is_safe(call.operation) else _SUSPECTS
        args, kwargs = self._hooked(own, remedy, (call.args, call.kwargs))
        result = call.run(*args, **kwargs)

        if getattr(call.operation, "activity_regularizer", None):
            user = f"the activity regularizer of {own}"
        elif call.caller is None or model_internals.is_graph(call.caller):
            user = f"the code that uses the output of {own}"
        else:
            user = cause.title(call.caller)
        return self._hooked(user, _SUSPECTS, result)

    def _loss(self, loss: Any, y: Any, predictions: Any, weights: Any) -> Tensor:
        remedy = _HIDDEN_TARGETS if self._has_nan_target else _SUSPECTS
        remedy = _FOCAL if getattr(loss, "gamma", 1) < 1 else remedy
        subject = cause.loss_title(self._model, loss)
        hooked = self._hooked(subject, remedy, predictions)
        return self._weighing.loss(loss, y, hooked, weights)

    def _hooked(self, subject: str, remedy: str, nest: Any) -> Any:
        """Hook a new tensor, whose gradient is only that of its one use."""

        def renewed(x: Any) -> Any:
            is_float = batches.numbers([x], "float")
            return batches.mapped(lambda x: x * 1, x) if is_float else x

        def look(gradient: Tensor) -> Tensor:
            if rows.trace() == self._trace:
                self._places.append((subject, remedy))
                self._flags.append(batches.any_in_row(~ops.isfinite(gradient)))
            return gradient

        return batches.with_gradient_hook(look, batches.map_leaves(renewed, nest))

    def _in_variable(self, position: int) -> Cause:
        variable = self._model.trainable_weights[position]
        where = f"for {internals.path(variable)!r}"
        owner = next(
            layer
            for layer in model_internals.layers(self._model)
            if any(v is variable for v in model_internals.own_weights(layer))
        )
        subject, is_safe = cause.title(owner), model_internals.is_safe(owner)
        if not variable.regularizer:
            return _described(subject, where, _GROWTH if is_safe else _SUSPECTS)
        subject = f"a regularizer of {subject}" if is_safe else subject
        return _described(subject, where, _SUSPECTS)


def _described(subject: str, where: str, remedy: str) -> Cause:
    news = f"In the backward pass, {subject} gives a gradient that is not finite"
    return Cause(f"the gradient of {subject}", f"{news}, {where}. {remedy}")
