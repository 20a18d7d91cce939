"""The private state of any Keras optimizer, under names of ours."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeAlias

import keras

from keras_clipada._keras.patching import replaced
from keras_clipada._types import Gradients, Tensor, Variable

Optimizer: TypeAlias = keras.optimizers.Optimizer


def index(optimizer: Optimizer, variable: Variable) -> int:
    """Return a variable's place in build order, or raise a `KeyError`."""
    return optimizer._get_variable_index(variable)


def model_variables(optimizer: Optimizer) -> list[Variable]:
    return list(optimizer._trainable_variables)


def in_build_order(
    optimizer: Optimizer,
    gradients: Iterable[Tensor | None],
    variables: Iterable[Variable],
) -> Gradients:
    """Return one entry for each of the optimizer's variables."""
    ordered: Gradients = [None] * len(optimizer._trainable_variables)
    for gradient, variable in zip(gradients, variables, strict=True):
        if gradient is None:
            continue
        position = index(optimizer, variable)
        if ordered[position] is not None:
            raise ValueError(
                "Each variable takes one gradient a step: add them up first. "
                f"Received: two gradients for {variable.name!r}"
            )
        ordered[position] = gradient
    return ordered


def path(variable: Variable) -> str:
    """Return a Keras variable's path, or the name of one of TensorFlow's own."""
    return getattr(variable, "path", variable.name)


def unnumbered(path: str) -> str:
    """Drop the numbers that change when a model is made twice, as in `dense_3/bias`."""
    return re.sub(r"_\d+(?=/|$)", "", path)


def dtype_of(x: Any) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def wide_dtype(values: Iterable[Any]) -> str:
    """Return float64 if any of these variables or tensors is that, or else float32."""
    return "float64" if "float64" in map(dtype_of, values) else "float32"


def check_real(variables: Iterable[Variable]) -> None:
    for variable in variables:
        if dtype_of(variable).startswith("complex"):
            raise ValueError(
                "keras-clipada works on real variables only: keep the real and the "
                "imaginary part in a variable each. "
                f"Received: {path(variable)!r} of type {dtype_of(variable)}"
            )


def is_overwritten(variable: Variable) -> bool:
    """Say whether its "gradient" is its next value, as for a float8 layer's scale."""
    return getattr(variable, "overwrite_with_gradient", False)


def is_detached(variable: keras.Variable) -> bool:
    """Say whether `fit` on JAX has taken the value out, and not put it back."""
    return variable._value is None


def held_values(variables: Iterable[Any]) -> list[Any]:
    """Return each variable's own tensor, faster than `value`, and ignoring scopes.

    A tuple of variables gives a tuple, and None stays.
    """
    return [
        None
        if v is None
        else tuple(held_values(v))
        if isinstance(v, tuple)
        else v._value
        for v in variables
    ]


def batch_count(optimizer: Optimizer) -> Variable:
    """Return the count of batches. Under accumulation, `iterations` counts windows."""
    return optimizer._iterations


def given_rate(optimizer: Optimizer) -> Any:
    """Return the rate's variable, schedule or function, and not its value."""
    return optimizer._learning_rate


def rate_after(optimizer: Optimizer, batches: int) -> Any:
    """Return the rate that will be in force after `batches` more batches."""
    rate = optimizer._learning_rate
    if batches and isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return rate(optimizer._iterations + batches)
    return optimizer.learning_rate


def gradient_sums(optimizer: Optimizer) -> list[Variable]:
    return list(optimizer._accumulated_gradients)


class OptionalState(NamedTuple):
    """Whether an optimizer has variables for each of Keras' options."""

    rate: bool
    decay: bool
    averages: bool
    sums: bool


def optional_state(optimizer: Optimizer) -> OptionalState:
    return OptionalState(
        isinstance(optimizer._learning_rate, keras.Variable),
        isinstance(optimizer.weight_decay, keras.Variable),
        hasattr(optimizer, "_model_variables_moving_average"),
        hasattr(optimizer, "_accumulated_gradients"),
    )


def averages(optimizer: Optimizer) -> list[Variable | None]:
    """Return each variable's moving average, or nothing without EMA."""
    return list(getattr(optimizer, "_model_variables_moving_average", ()))


def update_averages(optimizer: Optimizer) -> None:
    """Move the weights' averages on by one batch."""
    optimizer._update_model_variables_moving_average(optimizer._trainable_variables)


def add_wide(optimizer: Optimizer, like: keras.Variable) -> keras.Variable:
    """Add a float32 variable that is sharded as this one is."""
    layout, name = getattr(like, "_layout", None), f"{like.name}_master"
    return optimizer.add_variable(like.shape, dtype="float32", layout=layout, name=name)


def is_decayed(optimizer: Optimizer, variable: Variable) -> bool:
    return optimizer._use_weight_decay(variable)


def untrack(optimizer: Optimizer, variable: Any) -> None:
    """Take a variable out of the optimizer's own state."""
    optimizer._tracker.untrack(variable)
    accept_removals(optimizer._variables)


def accept_removals(container: Any) -> None:
    """Have TensorFlow number the items of a list anew, after some were removed.

    Otherwise `tf.train.Checkpoint` would refuse the list.
    """
    if getattr(container, "_non_append_mutation", False):
        container._self_unconditional_checkpoint_dependencies.clear()
        container._self_unconditional_dependency_names.clear()
        type(container).__init__(container, container._storage)


def forget_variable(optimizer: Optimizer, variable: Any) -> None:
    """Take a variable out of the state of an optimizer, and of any that it holds."""
    for member in with_nested(optimizer):
        untrack(member, variable)


def keep_decay_last(optimizer: Optimizer) -> None:
    """Put a `weight_decay` variable last in the state, whenever it was assigned."""
    for member in with_nested(optimizer):
        if isinstance(decay := vars(member).get("weight_decay"), keras.Variable):
            move_last(member, [decay])


def move_last(optimizer: Optimizer, variables: Iterable[Variable]) -> None:
    for variable in variables:
        untrack(optimizer, variable)
        optimizer._tracker.track(variable)


@contextmanager
def without(optimizer: Optimizer, variables: Sequence[Variable]) -> Iterator[None]:
    """Take the last of the optimizer's own variables out of its state for a while."""
    for variable in variables:
        untrack(optimizer, variable)
    try:
        yield
    finally:
        move_last(optimizer, variables)


def plain_decay(optimizer: Optimizer) -> AbstractContextManager[None]:
    """Show a `weight_decay` variable as its value, since Keras cannot save one."""
    if isinstance(decay := optimizer.weight_decay, keras.Variable):
        decay = float(decay.numpy())
    return replaced(optimizer, weight_decay=decay)


def exclusions(
    optimizer: Optimizer, candidates: Sequence[Variable]
) -> tuple[list[str], dict[int, Variable]]:
    """Return what `exclude_from_weight_decay` was given: patterns, and variables.

    Keras keeps only keys for the variables, so they are looked for in `candidates`, and
    come with their places there.
    """
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    listed = {i: v for i, v in enumerate(candidates) if optimizer._var_key(v) in keys}
    return [] if pattern is None else [pattern.pattern], listed


def groups(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizers inside a `MultiOptimizer`, or else the one given."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


def rate_holders(ours: Optimizer) -> list[Optimizer]:
    """Return the `groups` inside `Clipped`, or else our optimizer itself."""
    return groups(getattr(ours, "inner_optimizer", ours))


def membership(group: Optimizer, whole: Optimizer) -> list[float]:
    """Return 1 for each variable of `whole` that `group` updates, or else 0."""
    own = set(map(id, model_variables(group)))
    return [float(id(variable) in own) for variable in model_variables(whole)]


def with_nested(*holders: Any) -> list[Optimizer]:
    """Return the optimizers among these, and all that they hold, however deep.

    An optimizer can be an attribute, or an item of a list, tuple or dict that is one.
    """
    found = [holder for holder in holders if holder is not None]
    for parent in found:
        for value in vars(parent).values():
            items = list(value.values()) if isinstance(value, dict) else value
            for item in items if isinstance(items, list | tuple) else [value]:
                if isinstance(item, keras.optimizers.Optimizer) and item not in found:
                    found.append(item)
    return [each for each in found if isinstance(each, keras.optimizers.Optimizer)]


def compile_key(optimizer: Optimizer) -> Hashable:
    """Return the Python values that a trace of the optimizer's `apply` has in it."""
    plain = [
        (name, value)
        for name, value in vars(optimizer).items()
        if isinstance(value, int | float | str)
    ]
    rate = optimizer._learning_rate
    schedule = keras.optimizers.schedules.LearningRateSchedule
    now = rate() if callable(rate) and not isinstance(rate, schedule) else None
    is_variable = isinstance(optimizer.weight_decay, keras.Variable)
    patterns, listed = exclusions(optimizer, model_variables(optimizer))
    return (
        *plain,
        now if isinstance(now, float) else rate if callable(rate) else None,
        id(optimizer.weight_decay) if is_variable else None,
        *patterns,
        *listed,
    )


def serialize(optimizer: Optimizer) -> dict[str, Any]:
    """Serialize an optimizer so that every backend can load it.

    On PyTorch, Keras swaps its optimizers for classes that need PyTorch, and would
    save their names.
    """

    def public(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if str(node.get("module")).startswith("keras.src.backend.torch.optimizers."):
            node = node | {"module": "keras.optimizers", "registered_name": None}
        return {key: public(value) for key, value in node.items()}

    with plain_decay(optimizer):
        return public(keras.saving.serialize_keras_object(optimizer))
