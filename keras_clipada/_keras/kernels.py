"""The axes along which the kernels of Keras' layers keep their neurons or filters."""

import re
from collections.abc import Iterable, Sequence

import keras

from keras_clipada._keras import internals, model_internals
from keras_clipada._types import Variable

_LAYERS = keras.layers
_TRANSPOSED = (
    _LAYERS.Conv1DTranspose,
    _LAYERS.Conv2DTranspose,
    _LAYERS.Conv3DTranspose,
)
_DEPTHWISE = (_LAYERS.DepthwiseConv1D, _LAYERS.DepthwiseConv2D)
_SEPARABLE = (_LAYERS.SeparableConv1D, _LAYERS.SeparableConv2D)
_KERNELS = ("kernel", "depthwise_kernel")


def output_axes(
    variables: Sequence[Variable], models: Iterable[keras.Model]
) -> list[Sequence[int]]:
    """Return those of each variable, counted from the end. Most have only the last."""
    layers = {
        id(variable): layer
        for model in models
        for layer in model_internals.layers(model)
        for variable in layer._trainable_variables
    }
    return [_axes(variable, layers.get(id(variable))) for variable in variables]


def _axes(variable: Variable, layer: keras.Layer | None) -> Sequence[int]:
    if variable.name not in _KERNELS:
        return [-1]
    if layer is None:
        _check_needs_no_layer(variable)
    if isinstance(layer, _LAYERS.EinsumDense):
        kernel, output = layer.equation.partition(",")[2].split("->")
        return [i - len(kernel) for i, letter in enumerate(kernel) if letter in output]
    if isinstance(layer, _TRANSPOSED):
        return [-2]
    return [-2, -1] if isinstance(layer, _DEPTHWISE + _SEPARABLE) else [-1]


def _check_needs_no_layer(kernel: Variable) -> None:
    """Pass a dense kernel, and that of a plain convolution with Keras' own name."""
    path = internals.path(kernel)
    is_dense = len(kernel.shape) < 3 and not re.search(r"einsum_dense\w*/kernel$", path)
    if not (is_dense or re.search(r"(^|/)conv\dd(_\d+)?/kernel$", path)):
        raise ValueError(
            '`clip_mode="unit"` needs the model, to tell which axes of a kernel hold '
            "its filters or neurons. Call `model.compile(optimizer)` before your loop, "
            "for each model that it trains. "
            f"Received: {path!r} of shape {tuple(kernel.shape)}, in no compiled model"
        )
