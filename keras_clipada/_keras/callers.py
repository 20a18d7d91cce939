"""Keras' objects that call an optimizer without telling it who they are."""

import inspect
from collections.abc import Iterator
from types import FrameType

import keras

_SAVING = ("get_compile_config", "compile_from_config")


def wrapper_being_made() -> keras.optimizers.LossScaleOptimizer | None:
    """Return the `LossScaleOptimizer` whose constructor led to this call, if any.

    That constructor clears its inner optimizer's `loss_scale_factor`.
    """
    code = keras.optimizers.LossScaleOptimizer.__init__.__code__
    return next((f.f_locals["self"] for f in _frames() if f.f_code is code), None)


def weights_in_transit() -> list[keras.Variable]:
    """Return the weights of the model whose saving or loading led to this call, if any.

    Only a place among these names a variable for sure. Paths can repeat and change on
    loading, and a place among the trainable variables moves when a layer is frozen.
    """
    owners = (f.f_locals.get("self") for f in _frames() if f.f_code.co_name in _SAVING)
    return next((x.weights for x in owners if isinstance(x, keras.Model)), [])


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
