"""Causes that lie in a model's variables."""

from collections.abc import Iterable

import keras
import numpy as np

from keras_clipada._backends import ops
from keras_clipada._fit.causes import cause
from keras_clipada._fit.causes.cause import Cause
from keras_clipada._keras import internals, model_internals

_NORMALIZING = keras.layers.Normalization, keras.layers.BatchNormalization
_ADAPT_AGAIN = (
    "One such cell in the data of `adapt` does that. Fill it in first, or use "
    "`RobustNormalization`."
)
_START_AGAIN = "Check its initializer and any loaded weights, or make the model anew."


def in_weights(layers: Iterable[keras.Layer]) -> Cause | None:
    """Name the first variable of these layers that is not finite, and should be."""
    for layer in layers:
        # A user's layer may keep NaN in its state, to mean "missing".
        is_stock = model_internals.is_keras_own(layer)
        for variable in model_internals.own_weights(layer):
            is_judged = is_stock or variable.trainable
            if is_judged and (found := _in_variable(layer, variable)):
                return found
    return None


def _in_variable(layer: keras.Layer, variable: keras.Variable) -> Cause | None:
    is_float = "float" in internals.dtype_of(variable)
    if not is_float or np.isfinite(cause.as_array(ops.sum(ops.read(variable)))):
        return None
    x = cause.as_array(variable)
    # Elsewhere -inf may stand for "never", as among the transitions of a tagger.
    is_bad = ~np.isfinite(x) & (isinstance(layer, _NORMALIZING) | (x != -np.inf))
    if not is_bad.any():
        return None
    subject = f"the variable {internals.path(variable)!r}"
    columns = cause.in_columns(is_bad) if x.ndim else ""
    news = f"has {cause.what_is_in(x[is_bad])}{columns}"
    if isinstance(layer, keras.layers.Normalization):
        return cause.told(subject, news, _ADAPT_AGAIN)
    return cause.told(subject, news, _START_AGAIN, is_overflow=True)
