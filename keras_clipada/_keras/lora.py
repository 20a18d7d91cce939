"""Keeps LoRA's adapters able to learn after loading.

Keras saves a kernel with its adapters A and B merged in, and loads both as 0. The
gradient of each is then 0 for good. Drawing A anew changes no output, since B is 0.
"""

from functools import partial
from typing import Any

import keras

from keras_clipada._keras import model_internals

_WEIGHTS = ("kernel", "embeddings")


def has_adapters(model: keras.Model) -> bool:
    return bool(_adapted_layers(model))


def keep_learning(model: keras.Model) -> None:
    """Draw A anew for each all-zero adapter, now and after any later load."""
    # The seeds are fixed, so that all workers draw the same numbers.
    for seed, layer in enumerate(_adapted_layers(model)):
        _redraw(layer, seed)
        # Keras may load a layer after the optimizer, and calls nothing at the end.
        vars(layer)["load_own_variables"] = partial(_load, layer, seed)


def _adapted_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in model_internals.layers(model) if _adapters(layer)]


def _adapters(layer: keras.Layer) -> list[keras.Variable]:
    names = [f"lora_{weight}_{factor}" for weight in _WEIGHTS for factor in "ab"]
    found = [vars(layer).get(name) for name in names]
    return [each for each in found if isinstance(each, keras.Variable)]


def _load(layer: keras.Layer, seed: int, store: Any) -> None:
    type(layer).load_own_variables(layer, store)
    _redraw(layer, seed)


def _redraw(layer: keras.Layer, seed: int) -> None:
    a, *_ = adapters = _adapters(layer)
    if not any(keras.ops.any(adapter.value != 0) for adapter in adapters):
        a.assign(keras.initializers.HeUniform(seed)(a.shape, a.dtype))
