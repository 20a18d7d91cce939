"""A learning rate for each layer."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from keras_clipada import _checks
from keras_clipada._types import Variable


def layerwise_decay(
    layers: Iterable[keras.Layer | Sequence[keras.Layer]], decay: float
) -> dict[str, float]:
    """Return `learning_rate_multipliers` that fall from the last layer to the first.

    The last layer gets 1, the one before it `decay`, the one before that `decay**2`,
    and so on. Variables outside these layers keep 1. Call it after you have built the
    model and frozen any layers.

    Args:
        layers: From the input to the output. A list of layers, or a whole model, can
            stand for one. A layer without weights, such as `Dropout`, is passed over.
            A frozen one keeps its place in the count. A variable that two share
            belongs to the first.
        decay: A number in [0, 1]. At 0, only the last layer learns.

    Examples:
        >>> import keras
        >>> from keras_clipada import ClipAdam, layerwise_decay
        >>> first, last = (keras.layers.Dense(2, name=name) for name in "ab")
        >>> x = keras.Input((3,))
        >>> model = keras.Model(x, last(first(x)))
        >>> multipliers = layerwise_decay(model.layers, 0.5)
        >>> multipliers
        {'^a/': 0.5, '^b/': 1.0}
        >>> model.compile(ClipAdam(learning_rate_multipliers=multipliers), "mse")
    """
    decay = _checks.number("decay", decay, "[0, 1]")
    depths = _with_weights(layers)
    variables = [v for group in depths for layer in group for v in layer.weights]
    owners: dict[str, Variable] = {}
    for variable in variables:
        if (
            variable.trainable
            and owners.setdefault(variable.path, variable) is not variable
        ):
            raise ValueError(
                "Rates are matched by `variable.path`, so give each layer a name of "
                f"its own. Received: two variables with the path {variable.path!r}"
            )
    multipliers: dict[str, float] = {}
    for position, group in enumerate(depths):
        for layer in group:
            if _trained_paths(layer):
                factor = decay ** (len(depths) - 1 - position)
                multipliers.setdefault(_pattern(layer, owners), factor)
    return multipliers


def _with_weights(layers: Any) -> list[list[keras.Layer]]:
    expected = "a list of Keras layers, such as `model.layers`"
    if not isinstance(layers, Iterable):
        raise _checks.rejected("layers", expected, layers)
    depths = [list(x) if isinstance(x, list | tuple) else [x] for x in layers]
    for layer in (layer for group in depths for layer in group):
        if not isinstance(layer, keras.Layer):
            raise _checks.rejected("layers", expected, layer)
        if not layer.built and not layer.weights:
            raise ValueError(
                "`layers` must have their weights: build the model first. "
                f"Received: the unbuilt layer {layer.name!r}"
            )
    depths = [group for group in depths if any(layer.weights for layer in group)]
    if not depths:
        raise ValueError("`layers` must have weights. Received: no layer with any")
    return depths


def _trained_paths(layer: keras.Layer) -> list[str]:
    """Return the paths that train, including LoRA's adapters in a frozen layer."""
    return [variable.path for variable in layer.weights if variable.trainable]


def _pattern(layer: keras.Layer, all_paths: Iterable[str]) -> str:
    """Return a pattern for the layer's own folder, or else for each of its paths.

    A model that is used as a layer does not put its name in its variables' paths.
    """
    paths = _trained_paths(layer)
    folder = posixpath.commonpath([posixpath.dirname(path) for path in paths]) + "/"
    inside = {path for path in all_paths if path.startswith(folder)}
    if layer.name in folder.split("/") and inside == set(paths):
        return "^" + re.escape(folder)
    return f"^({'|'.join(map(re.escape, paths))})$"
