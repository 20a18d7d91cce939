"""The private parts of Keras' models, layers and metrics, under names of ours."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import keras
from keras.src.trainers.data_adapters import data_adapter_utils

from keras_clipada._keras import internals


def layers(model: keras.Model) -> list[keras.Layer]:
    """Return the model and every layer in it, however deep."""
    return model._flatten_layers()


def parts(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=False, recursive=False)


def is_from_keras(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("keras.")


def is_keras_own(layer: keras.Layer) -> bool:
    return type(layer).__module__.startswith("keras.src.layers")


def is_stock(layer: keras.Layer) -> bool:
    """Say whether a layer is one of Keras', with no code of the user's inside."""
    return all(
        is_keras_own(part) and not isinstance(part, keras.layers.Lambda)
        for part in layers(layer)
    )


def computes_in_float16(model: keras.Model) -> bool:
    return any(layer.compute_dtype == "float16" for layer in layers(model))


def is_graph(layer: keras.Operation) -> bool:
    """Say whether a layer is a model that only joins its operations."""
    own_call = getattr(type(layer).call, "__module__", "")
    return isinstance(layer, keras.Model) and own_call.startswith("keras.src.models")


def nodes(layer: keras.Layer) -> list[Any]:
    """Return the calls in a model that only joins operations, from last to first."""
    graph = getattr(layer, "_functional", layer) if is_graph(layer) else None
    by_depth = getattr(graph, "_nodes_by_depth", {})
    return [node for depth in sorted(by_depth) for node in by_depth[depth]]


def operations(layer: keras.Operation) -> list[keras.Operation]:
    """Return a layer's parts, and for a functional model its other operations too."""
    if not isinstance(layer, keras.Layer):
        return []
    nested = parts(layer)
    graph = layer.operations if isinstance(layer, keras.Function) else []
    return nested + [each for each in graph if not isinstance(each, keras.Layer)]


def is_safe(operation: keras.Operation) -> bool:
    """Say whether this is made only of Keras' layers, whose gradients are finite."""
    if not isinstance(operation, keras.Layer) or isinstance(
        operation, keras.layers.Lambda
    ):
        return False
    activation = getattr(operation, "activation", None)
    return (
        (is_keras_own(operation) or is_graph(operation))
        and (
            activation is None
            or str(getattr(activation, "__module__", "")).startswith(
                "keras.src.activations"
            )
        )
        and operation.activity_regularizer is None
        and all(map(is_safe, operations(operation)))
    )


def takes_training(layer: keras.Layer) -> bool:
    return layer._call_has_training_arg


def has_own_trainable_weights(layer: keras.Layer) -> bool:
    return layer.trainable and any(v.trainable for v in layer._trainable_variables)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Return the weights of this one layer, without those of its parts."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def layer_state(layer: keras.Layer) -> list[keras.Variable]:
    """Return the weights that this one layer may update by itself."""
    found = list(layer._non_trainable_variables)
    # Keras leaves these out of the layer's variables.
    if isinstance(layer, keras.layers.RNN) and layer.states:
        found += keras.tree.flatten(list(layer.states))
    return found


def has_own_step(model: keras.Model, phase: str) -> bool:
    own, keras_own = (getattr(x, f"{phase}_step") for x in (model, keras.Model))
    return getattr(own, "__func__", None) is not keras_own


def batches_in(model: keras.Model, item: Any) -> list[Any]:
    """Split an item of JAX's iterator. From Keras 3.16, it holds a whole execution."""
    unstacked = getattr(data_adapter_utils, "PartialBatchList", None)
    if unstacked is None or model.steps_per_execution == 1:
        return [item]
    if isinstance(item, unstacked):
        return item
    return [
        keras.tree.map_structure(lambda x, i=i: x if x is None else x[i], item)
        for i in range(len(keras.tree.flatten(item)[0]))
    ]


def metric_results(model: keras.Model) -> dict[str, Any]:
    """Return `get_metrics_result()`, without older Keras' wait for the device."""
    method = model.get_metrics_result
    if getattr(method, "__func__", None) is not keras.Model.get_metrics_result:
        return method()
    results: dict[str, Any] = {}
    for metric in model.metrics:
        result = metric.result()
        results |= result if isinstance(result, dict) else {metric.name: result}
    return results


def optimizers(model: keras.Model) -> list[internals.Optimizer]:
    """Return the optimizers that a train step can use, and those inside them.

    A step of the user's, such as a GAN's, can use any that the model or a part holds.
    """
    if has_own_step(model, "train"):
        return internals.with_nested(*layers(model))
    return internals.with_nested(getattr(model, "optimizer", None))


def creating_for(model: keras.Model) -> AbstractContextManager[Any]:
    """Return a scope in which new variables are placed as the model's are."""
    strategy = getattr(model, "_distribute_strategy", None)
    return strategy.scope() if strategy else nullcontext()


def build_optimizer(model: keras.Model) -> None:
    """Build the model's optimizer as the first step of `fit` would, if needed."""
    if model.optimizer.built or not model.trainable_variables:
        return
    with creating_for(model):
        model.optimizer.build(model.trainable_variables)
    # On JAX, Keras 3.10 lists the optimizer's variables as soon as `fit` begins.
    if hasattr(model, "_optimizer_variable_shardings"):
        model._record_training_state_sharding_spec()


def build_for(model: keras.Model, batch: Any) -> None:
    """Create the variables that the first train step would."""
    model._symbolic_build(data_batch=batch)


def predict(model: keras.Model, x: Any, training: bool = False) -> Any:
    return model(x, training=training) if takes_training(model) else model(x)


def has_own_loss(model: keras.Model) -> bool:
    return type(model).compute_loss is not keras.Model.compute_loss


def loss(model: keras.Model, x: Any, y: Any, predictions: Any, weights: Any) -> Any:
    """Return the model's own `compute_loss`, or else the losses from `compile`."""
    if has_own_loss(model):
        return model._compute_loss(x, y, predictions, weights, training=False)
    if y is None or model._compile_loss is None:
        return None
    return model._compile_loss(y, predictions, weights)


def total_loss(model: keras.Model, *arguments: Any) -> Any:
    """Call `compute_loss(x, y, predictions, weights, training)`, as a step does."""
    return model._compute_loss(*arguments)


def compiled_losses(model: keras.Model) -> list[keras.losses.Loss]:
    entries = getattr(model._compile_loss, "_flat_losses", None) or []
    return list({id(entry.loss): entry.loss for entry in entries}.values())


def loss_name(model: keras.Model, loss: keras.losses.Loss) -> tuple[str, str | None]:
    """Return a loss's name, and that of its output if the model has several losses."""
    entries = model._compile_loss._flat_losses
    outputs = [entry.name for entry in entries if entry.loss is loss]
    is_clear = len(entries) > 1 and len(outputs) == 1
    return loss.name, outputs[0] if is_clear else None


def loss_options(loss: keras.losses.Loss) -> dict[str, Any]:
    """Return the arguments that one of Keras' losses gives to its function."""
    return loss._fn_kwargs


def has_call(model: keras.Model) -> bool:
    return type(model).call is not keras.Model.call


def loss_trackers(model: keras.Model) -> list[keras.metrics.Mean]:
    return [model._loss_tracker, *getattr(model._compile_loss, "metrics", [])]


def compiled_metrics(model: keras.Model) -> list[keras.metrics.Metric]:
    """Return a list of the one object that holds the metrics from `compile`, or []."""
    return list(filter(None, [model._compile_metrics]))


def metric_function(metric: keras.metrics.Metric) -> Callable[[Any, Any], Any] | None:
    """Return the function of targets and predictions whose mean the metric is."""
    if type(metric).update_state is not keras.metrics.MeanMetricWrapper.update_state:
        return None
    return partial(metric._fn, **metric._fn_kwargs)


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
