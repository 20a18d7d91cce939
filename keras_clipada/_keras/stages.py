"""Replaces stages of another Keras optimizer's `apply`, for the length of one call."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import keras

from keras_clipada._keras.internals import Optimizer, is_decayed
from keras_clipada._keras.patching import replaced
from keras_clipada._types import Operand, Variable

_MOVES = ("_apply_weight_decay", "update_step")


def averaging_with(
    optimizer: Optimizer, advance: Callable[[], None]
) -> AbstractContextManager[None]:
    """Have `advance` move the weights' averages."""
    return replaced(
        optimizer, _update_model_variables_moving_average=lambda _: advance()
    )


def moving_through(
    optimizer: Optimizer, run: Callable[[Variable, Callable[[], None]], None]
) -> AbstractContextManager[None]:
    """Hand `run` each variable with an action that decays or updates it."""
    decay, update = (_method(optimizer, name) for name in _MOVES)

    def decay_each(variables: Sequence[Variable]) -> None:
        for variable in variables:
            run(variable, partial(decay, [variable]))

    def update_one(gradient: Any, variable: Variable, learning_rate: Any) -> None:
        run(variable, partial(update, gradient, variable, learning_rate))

    return replaced(optimizer, _apply_weight_decay=decay_each, update_step=update_one)


def scaling_rates(
    optimizer: Optimizer, factor_of: Callable[[Variable], Operand], dtype: str
) -> AbstractContextManager[None]:
    """Multiply each variable's rate by a factor, in its step and its weight decay.

    Variables whose factors are equal Python numbers stay together in one call.
    """
    decay, update = (_method(optimizer, name) for name in _MOVES)
    update_list = _method(optimizer, "_parallel_update_step")

    def by_rate(
        variables: Sequence[Variable], rate: Any
    ) -> list[tuple[Any, list[int]]]:
        rate, groups = keras.ops.cast(rate, dtype), dict[Any, tuple[Any, list[int]]]()
        for position, factor in enumerate(map(factor_of, variables)):
            key = factor if isinstance(factor, float) else (position,)
            if key not in groups:
                groups[key] = rate * factor, []
            groups[key][1].append(position)
        return list(groups.values())

    def decay_each(variables: Sequence[Variable]) -> None:
        decayed = [v for v in variables if is_decayed(optimizer, v)]
        for rate, positions in by_rate(decayed, optimizer.learning_rate):
            with replaced(optimizer, _get_current_learning_rate=lambda r=rate: r):
                decay([decayed[i] for i in positions])

    def update_one(gradient: Any, variable: Variable, learning_rate: Any) -> None:
        rate = keras.ops.cast(learning_rate, dtype) * factor_of(variable)
        update(gradient, variable, rate)

    def update_lists(grads: Any, variables: Sequence[Variable], rate: Any) -> None:
        # On PyTorch, Nadam advances this product in each call.
        product = getattr(optimizer, "_u_product", None)
        before = None if product is None else product.value.clone()
        for own_rate, positions in by_rate(variables, rate):
            if product is not None:
                product.assign(before)
            chosen = ([each[i] for i in positions] for each in (grads, variables))
            update_list(*chosen, own_rate)

    return replaced(
        optimizer,
        _apply_weight_decay=decay_each,
        update_step=update_one,
        _parallel_update_step=update_lists,
    )


def _method(optimizer: Optimizer, name: str) -> Callable[..., None]:
    """Return a stage as it is now: one that replaces it, or else its class's own."""

    # Under a TensorFlow strategy the class changes later: see `one_device.py`.
    def of_class(*arguments: Any) -> None:
        getattr(type(optimizer), name)(optimizer, *arguments)

    return vars(optimizer).get(name, of_class)
