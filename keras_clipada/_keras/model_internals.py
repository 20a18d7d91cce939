"""The private parts of Keras' models, layers and metrics, under names of ours."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras

from keras_clipada._keras import internals


def layers(model: keras.Model) -> list[keras.Layer]:
    """Return the model and every layer in it, however deep."""
    return model._flatten_layers()


def layer_state(layer: keras.Layer) -> list[keras.Variable]:
    """Return the weights that this one layer may update by itself."""
    found = list(layer._non_trainable_variables)
    # Keras leaves these out of the layer's variables.
    if isinstance(layer, keras.layers.RNN) and layer.states:
        found += keras.tree.flatten(list(layer.states))
    return found


def has_own_train_step(model: keras.Model) -> bool:
    return getattr(model.train_step, "__func__", None) is not keras.Model.train_step


def optimizers(model: keras.Model) -> list[internals.Optimizer]:
    """Return the optimizers that a train step can use, and those inside them.

    A step of the user's, such as a GAN's, can use any that the model or a part holds.
    """
    if has_own_train_step(model):
        return internals.with_nested(*layers(model))
    return internals.with_nested(model.optimizer)


def creating_for(model: keras.Model) -> AbstractContextManager[Any]:
    """Return a scope in which new variables are placed as the model's are."""
    strategy = getattr(model, "_distribute_strategy", None)
    return strategy.scope() if strategy else nullcontext()


def build_for(model: keras.Model, batch: Any) -> None:
    """Create the variables that the first train step would."""
    model._symbolic_build(data_batch=batch)


def build_in_step(model: keras.Model, batch: Any, trains: bool) -> None:
    """The same for TensorFlow, by a real call, so that it serves any model."""
    x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
    parts = [model, model._compile_loss, model._compile_metrics]
    if not all(part.built for part in filter(None, parts)):
        with keras.StatelessScope():
            predictions = predict(model, x)
            for part in filter(None, parts[1:]):
                if y is not None and not part.built:
                    part.build(y, predictions)
    if trains and not has_own_train_step(model) and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)


def predict(model: keras.Model, x: Any) -> Any:
    """Call the model in inference mode."""
    return model(x, training=False) if model._call_has_training_arg else model(x)


def written(model: keras.Model, trains: bool) -> list[keras.Variable]:
    """Return, once each, the variables that a train step or a test step can write."""
    found = [v for layer in layers(model) for v in layer_state(layer)]
    found += model.non_trainable_variables + model.metrics_variables
    if trains:
        found += model.trainable_variables
        found += [v for optimizer in optimizers(model) for v in optimizer.variables]
    return list({id(v): v for v in found}.values())


def with_more_metrics(
    model: keras.Model, variables: list[keras.Variable]
) -> dict[str, Callable[[], Any]]:
    """Return the attributes of a JAX model whose state ends with `variables`."""

    def shardings() -> Any:
        *others, metrics = model._get_state_sharding_spec()
        return *others, [*metrics, *(v.value.sharding for v in variables)]

    return {"_get_state_sharding_spec": shardings}


def mark_higher_as_better(metric: keras.metrics.Metric) -> None:
    """Tell `EarlyStopping(mode="auto")` and its like which way is better."""
    metric._direction = "up"
