"""Causes that lie in a batch itself."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_clipada._fit.causes import cause
from keras_clipada._fit.causes.cause import Cause
from keras_clipada._fit.screening import batches
from keras_clipada._keras import model_internals

_NOUNS = ("input", "target", "sample weight")
_AUTOMATIC_NAMES = ("input_layer", "keras_tensor")


def rows_with_nonfinite(batch: Any) -> np.ndarray:
    """Flag the rows that are not finite, in a table with a line for each array."""
    arrays = [~np.isfinite(cause.as_array(x)) for x in batches.numbers(batch, "float")]
    return np.array([x.reshape(len(x), -1).any(axis=1) for x in arrays])


def in_columns(
    model: keras.Model, batch: Any, failing: np.ndarray, failing_in_model: np.ndarray
) -> Iterator[Cause]:
    """Name the columns that are not finite, unless they are so in a sound row too.

    An input gets no blame for a row that fails only in the loss.
    """
    for noun, subject, x in _parts(model, batch):
        is_sound = ~(failing_in_model if noun == "input" else failing)
        is_bad = ~(abs(x) < cause.HUGE)
        width = x.shape[-1] if x.ndim > 1 else 1
        table = is_bad.reshape(len(x), -1, width).max(axis=1)
        table &= ~table[is_sound].any(axis=0)
        if table.any():
            flags = table.any(axis=1)
            what = cause.what_is_in(x[flags][is_bad[flags]])
            columns = cause.in_columns(table) * (table.shape[1] > 1)
            is_throughout = len(x) > 1 and bool(is_bad.all(axis=0).any())
            remedy = _remedy(model, noun, what, is_throughout)
            news = f"has {what}{columns}, {cause.in_rows(flags)}"
            yield cause.told(subject, news, remedy, flags)


def _parts(model: keras.Model, batch: Any) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield each array of floats, with what it is and what the user calls it."""
    for noun, nest in zip(
        _NOUNS, keras.utils.unpack_x_y_sample_weight(batch), strict=True
    ):
        leaves = keras.tree.flatten_with_path(nest)
        inputs = getattr(model, "inputs", None) if noun == "input" else None
        for position, (path, x) in enumerate(leaves):
            name = f" {position}" * (len(leaves) > 1)
            if path and isinstance(path[-1], str):
                name = f" {path[-1]!r}"
            elif inputs and len(inputs) == len(leaves):
                given = inputs[position].name
                name = name if given.startswith(_AUTOMATIC_NAMES) else f" {given!r}"
            if batches.numbers([x], "float"):
                yield noun, f"the {noun}{name}", cause.as_array(x)


def _remedy(model: keras.Model, noun: str, what: str, is_throughout: bool) -> str:
    masks_nan = any(
        isinstance(layer, keras.layers.Masking) and math.isnan(layer.mask_value)
        for layer in model_internals.layers(model)
    )
    if what == "an infinity":
        return (
            "Look for a logarithm of 0 or a division by 0 where the data is prepared."
        )
    if what != "NaN":
        return "Their squares overflow. Scale them, or remove those rows."
    if masks_nan and noun == "input":
        return (
            "`Masking` cannot match NaN, which is not equal to itself. Pad with a "
            "number, such as 0, and give that as `mask_value`."
        )
    if noun == "target":
        return (
            "`ClipRows` takes it for missing. If it is not, check how it is prepared."
        )
    if is_throughout:
        return (
            "A constant column becomes NaN when it is divided by its deviation of 0. "
            "Drop such a column, or leave it unscaled."
        )
    return "Fill in those values, or start the model with `RobustNormalization`."
