"""The axes along which the kernels of Keras' layers keep their neurons or filters."""

import gc
from collections.abc import Sequence

import keras

from keras_clipada._keras import model_internals
from keras_clipada._types import Variable

_LAYERS = keras.layers
_TRANSPOSED = (
    _LAYERS.Conv1DTranspose,
    _LAYERS.Conv2DTranspose,
    _LAYERS.Conv3DTranspose,
)
_DEPTHWISE = (_LAYERS.DepthwiseConv1D, _LAYERS.DepthwiseConv2D)
_SEPARABLE = (_LAYERS.SeparableConv1D, _LAYERS.SeparableConv2D)
_UNUSUAL = (*_TRANSPOSED, *_DEPTHWISE, *_SEPARABLE, _LAYERS.EinsumDense)


def output_axes(
    variables: Sequence[Variable], model: keras.Model | None
) -> list[Sequence[int]]:
    """Return those of each variable, counted from the end. Most have only the last.

    A variable does not know its layer, and in a loop of the user's there is no `model`
    to ask. So this also looks among all live objects, which takes a moment.
    """
    objects = gc.get_objects() + (model_internals.layers(model) if model else [])
    layers = [each for each in objects if issubclass(type(each), _UNUSUAL)]
    known = {
        id(variable): _axes(layer)
        for layer in layers
        for variable in vars(layer).get("_trainable_variables", ())
        if variable.name in ("kernel", "depthwise_kernel")
    }
    return [known.get(id(variable), [-1]) for variable in variables]


def _axes(layer: keras.Layer) -> Sequence[int]:
    if isinstance(layer, _LAYERS.EinsumDense):
        kernel, output = layer.equation.partition(",")[2].split("->")
        return [i - len(kernel) for i, letter in enumerate(kernel) if letter in output]
    return [-2] if isinstance(layer, _TRANSPOSED) else [-2, -1]
