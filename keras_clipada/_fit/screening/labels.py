"""Finds labels that no prediction can fit. Backends raise, or hide those."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from keras_clipada._backends import ops, rows
from keras_clipada._fit.screening import batches
from keras_clipada._keras import internals, model_calls, model_internals, patching
from keras_clipada._types import Tensor

# Such a label gets the first as its loss. Unlike NaN, a mask or a weight of 0 removes
# it. After any other weights and means, it is still below the second.
_MARK, STILL_MARKED = -1e30, -1e15
# The labels with which sequences and images are usually padded.
_PADDING = (-1, -100, 255)


def is_sparse(loss: keras.losses.Loss) -> bool:
    return getattr(loss, "fn", None) is keras.losses.sparse_categorical_crossentropy


def is_ctc(loss: keras.losses.Loss) -> bool:
    return getattr(loss, "fn", None) is keras.losses.ctc


def frames_needed(y: Tensor) -> Tensor:
    """Count each CTC label's symbols, and the blanks that must part equal ones."""
    repeats = (y[:, 1:] == y[:, :-1]) & (y[:, 1:] != 0)
    symbols, blanks = (rows.sum(ops.cast(x, "int32"), [1]) for x in (y != 0, repeats))
    return symbols + blanks


def infinite_if_too_long(call: Callable[[Any, Any], Any], y: Any, logits: Any) -> Any:
    """Return the true CTC loss. For a label that cannot fit, Keras' is only large."""
    losses = call(y, logits)
    return ops.where(frames_needed(y) > keras.ops.shape(logits)[1], math.inf, losses)


def marked(
    loss: keras.losses.Loss,
    call: Callable[[Any, Any], Any],
    y: Any,
    predictions: Any,
    allows_padding: bool = False,
) -> Any:
    """Return a sparse cross-entropy's values, with a mark for each impossible label.

    If it `allows_padding`, a label that may pad a sequence or an image gets no mark.
    """
    options = model_internals.loss_options(loss)
    classes = keras.ops.shape(predictions)[options.get("axis", -1)]
    is_class = (y >= 0) & (y < ops.cast(classes, internals.dtype_of(y)))
    if (ignored := options.get("ignore_class")) is not None:
        is_class = is_class | (y == ignored)
    losses = call(ops.where(is_class, y, 0.0), predictions)
    is_allowed = is_class
    if allows_padding and any(size != 1 for size in losses.shape[1:]):
        is_allowed = is_class | _may_be_padding(y)
    is_allowed = keras.ops.reshape(is_allowed, keras.ops.shape(losses))
    values = ops.where(is_allowed, ops.cast(losses, "float32"), _MARK)
    return model_calls.masked(values, model_calls.mask_of(losses))


def marking(loss: keras.losses.Loss, *arguments: Any) -> Any:
    """Call a loss, such that its value shows each impossible label."""
    if is_sparse(loss):
        loss = patching.copy_with(loss, call=partial(marked, loss, loss.call))
    elif is_ctc(loss):
        loss = patching.copy_with(loss, call=partial(infinite_if_too_long, loss.call))
    return loss(*arguments)


def _may_be_padding(y: Tensor) -> Tensor:
    return ops.isfinite(y) if rows.ignores_bad_labels else batches.is_among(y, _PADDING)
