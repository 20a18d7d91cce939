"""Causes that lie in a model's variables."""

from collections.abc import Iterable

import keras
import numpy as np

from keras_clipada._backends import ops
from keras_clipada._fit.causes import cause
from keras_clipada._fit.causes.cause import Cause
from keras_clipada._keras import internals, model_internals

_NORMALIZING = keras.layers.Normalization, keras.layers.BatchNormalization


def in_weights(layers: Iterable[keras.Layer]) -> Cause | None:
    """Name the first variable of these layers that is not finite, and should be."""
    for layer in layers:
        for variable in model_internals.own_weights(layer):
            # A user's layer may keep NaN to mean "missing", and -inf to mean "never".
            is_stock = model_internals.is_keras_own(layer)
            if "float" not in internals.dtype_of(variable) or not (
                is_stock or variable.trainable
            ):
                continue
            if np.isfinite(cause.as_array(ops.sum(ops.read(variable)))):
                continue
            x = cause.as_array(variable)
            is_bad = (
                ~np.isfinite(x)
                if isinstance(layer, _NORMALIZING)
                else np.isnan(x) | (x == np.inf)
            )
            if is_bad.any():
                return _describe(layer, internals.path(variable), x, is_bad)
    return None


def _describe(
    layer: keras.Layer, path: str, x: np.ndarray, is_bad: np.ndarray
) -> Cause:
    subject = f"the variable {path!r}"
    columns = cause.in_columns(is_bad) if x.ndim else ""
    news = cause.sentence(f"{subject} has {cause.what_is_in(x[is_bad])}{columns}")
    if isinstance(layer, keras.layers.Normalization):
        remedy = "One such cell in the data of `adapt` is enough. Fill it in, and adapt again."
        return Cause(subject, f"{news} {remedy}")
    remedy = "Check its initializer and any weights that were loaded, or make the model anew."
    return Cause(subject, f"{news} {remedy}", is_overflow=True)
