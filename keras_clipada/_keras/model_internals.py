"""The private parts of Keras' models, layers and metrics, under names of ours."""

from collections.abc import Callable
from typing import Any

import keras


def layers(model: keras.Model) -> list[keras.Layer]:
    """Return the model and every layer in it, however deep."""
    return model._flatten_layers()


def layer_state(model: keras.Model) -> list[keras.Variable]:
    """Return the weights that layers update by themselves, but no frozen ones."""
    found = []
    for layer in layers(model):
        found += layer._non_trainable_variables
        # Keras leaves these out of the layer's variables.
        if isinstance(layer, keras.layers.RNN) and layer.states:
            found += keras.tree.flatten(list(layer.states))
    return list({id(v): v for v in found}.values())


def build_for(model: keras.Model, batch: Any) -> None:
    """Create the variables that the first train step would."""
    model._symbolic_build(data_batch=batch)


def mark_higher_as_better(metric: keras.metrics.Metric) -> None:
    """Tell `EarlyStopping(mode="auto")` and its like which way is better."""
    metric._direction = "up"


def train_function_for(
    model: keras.Model, step: Callable[..., Any]
) -> Callable[..., Any]:
    """Return what Keras makes of `step`, and leave the model as it is."""
    attributes = vars(model)
    own = {
        k: attributes[k] for k in ("train_step", "train_function") if k in attributes
    }
    attributes["train_step"] = step
    try:
        model.make_train_function(force=True)
        return model.train_function
    finally:
        del attributes["train_step"]
        attributes.update(own)
