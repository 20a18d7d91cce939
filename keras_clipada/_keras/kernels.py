"""The axes along which the kernels of Keras' layers keep their neurons or filters."""

import math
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
_KERNELS = ("kernel", "depthwise_kernel")
# The names of variables whose entries are looked up or act alone, and are never summed.
_ELEMENTWISE = re.compile(r"embeddings(_a)?$|^(bias|gamma|beta|alpha|scale)$")


def output_axes(
    variables: Sequence[Variable], models: Iterable[keras.Model]
) -> list[Sequence[int]]:
    """Return each variable's output axes, from the end. Most have only the last."""
    layers = _layers_by_variable(models)
    for variable in variables:
        if variable.name in _KERNELS and id(variable) not in layers:
            _check_needs_no_layer(variable)
    return [
        _axes(v, layers.get(id(v))) if v.name in _KERNELS else [-1] for v in variables
    ]


def fans(
    variables: Sequence[Variable], models: Iterable[keras.Model]
) -> list[tuple[int, int]]:
    """Return the number of inputs and of outputs that each variable connects."""
    layers = _layers_by_variable(models)
    return [_fans(variable, layers.get(id(variable))) for variable in variables]


def _layers_by_variable(models: Iterable[keras.Model]) -> dict[int, keras.Layer]:
    return {
        id(variable): layer
        for model in models
        for layer in model_internals.layers(model)
        for variable in layer._trainable_variables
    }


def _fans(variable: Variable, layer: keras.Layer | None) -> tuple[int, int]:
    shape, size = tuple(variable.shape), math.prod(variable.shape)
    if len(shape) < 2 or not size or _ELEMENTWISE.search(variable.name):
        return 1, size
    if "kernel" in variable.name and (layer or _needs_no_layer(variable)):
        outputs = math.prod(shape[axis] for axis in _axes(variable, layer))
        return size // outputs, outputs
    # Of unknown axes, the fewer count as the inputs: that gives the milder cap.
    cuts = (math.prod(shape[:cut]) for cut in range(1, len(shape)))
    inputs = max(min(side, size // side) for side in cuts)
    return inputs, size // inputs


def _axes(kernel: Variable, layer: keras.Layer | None) -> Sequence[int]:
    if isinstance(layer, _LAYERS.EinsumDense) and kernel.name != "lora_kernel_b":
        letters, output = layer.equation.partition(",")[2].split("->")
        return [i - len(letters) for i, each in enumerate(letters) if each in output]
    if isinstance(layer, _TRANSPOSED):
        return [-2]
    is_depthwise = isinstance(layer, _DEPTHWISE) or kernel.name == "depthwise_kernel"
    return [-2, -1] if is_depthwise else [-1]


def _needs_no_layer(kernel: Variable) -> bool:
    """Say whether the kernel's shape and path alone show that its outputs are last."""
    path = internals.path(kernel)
    is_dense = len(kernel.shape) < 3 and not re.search(r"einsum_dense\w*/kernel$", path)
    return is_dense or bool(re.search(r"(^|/)conv\dd(_\d+)?/kernel$", path))


def _check_needs_no_layer(kernel: Variable) -> None:
    if not _needs_no_layer(kernel):
        path = internals.path(kernel)
        raise ValueError(
            '`clip_mode="unit"` needs the model, to tell which axes of a kernel hold '
            "its filters or neurons. Call `model.compile(optimizer)` before your loop, "
            "for each model that it trains. "
            f"Received: {path!r} of shape {tuple(kernel.shape)}, in no compiled model"
        )
