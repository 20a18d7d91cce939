"""Class labels that no output stands for. One backend raises, another ignores them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_clipada._keras import model_internals, spying

# The loss of such a label. A NaN would outlast a mask or a weight of 0, and this does
# not. It is still far below any real loss after other weights and means.
_MARK, _STILL_MARKED = -1e30, -1e15


@contextmanager
def marking_bad_labels(model: keras.Model) -> Iterator[None]:
    """Have each sparse cross-entropy give a mark in place of such a label's loss."""
    with ExitStack() as stack:
        for loss in _sparse_losses(model):
            call = partial(_marked, loss.call, model_internals.loss_options(loss))
            stack.enter_context(spying.replaced(loss, "call", call))
        yield


def has_mark(model: keras.Model, losses: np.ndarray) -> np.ndarray:
    return (losses < _STILL_MARKED) & bool(_sparse_losses(model))


def _sparse_losses(model: keras.Model) -> list[keras.losses.Loss]:
    sparse = keras.losses.sparse_categorical_crossentropy
    losses = model_internals.compiled_losses(model)
    return [loss for loss in losses if getattr(loss, "fn", None) is sparse]


def _marked(
    call: Callable[[Any, Any], Any], options: dict[str, Any], y: Any, predictions: Any
) -> Any:
    classes = keras.ops.shape(predictions)[options.get("axis", -1)]
    is_class = (y >= 0) & (y < keras.ops.cast(classes, y.dtype))
    if (ignored := options.get("ignore_class")) is not None:
        is_class = is_class | (y == ignored)
    losses = call(keras.ops.where(is_class, y, 0), predictions)
    is_class = keras.ops.reshape(is_class, keras.ops.shape(losses))
    marked = keras.ops.where(is_class, losses, _MARK)
    return spying.masked(marked, spying.mask_of(losses))
