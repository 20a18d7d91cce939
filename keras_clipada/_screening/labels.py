"""Class labels that no output stands for. One backend raises, another ignores them."""

from collections.abc import Callable
from typing import Any

import keras

from keras_clipada._backends import ops, rows
from keras_clipada._keras import internals, model_internals, spying
from keras_clipada._screening import batches
from keras_clipada._types import Tensor

# The loss of such a label. A NaN would outlast a mask or a weight of 0, and this does
# not. It is still far below any real loss after other weights and means.
_MARK, STILL_MARKED = -1e30, -1e15
# The labels with which sequences and images are usually padded.
_PADDING = (-1, -100, 255)


def is_sparse(loss: keras.losses.Loss) -> bool:
    return getattr(loss, "fn", None) is keras.losses.sparse_categorical_crossentropy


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
    return spying.masked(values, spying.mask_of(losses))


def _may_be_padding(y: Tensor) -> Tensor:
    return ops.isfinite(y) if rows.ignores_bad_labels else batches.is_among(y, _PADDING)
