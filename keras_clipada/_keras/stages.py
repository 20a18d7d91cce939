"""Replaces stages of another Keras optimizer's `apply`, for the length of one call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from keras_clipada._keras.internals import Optimizer
from keras_clipada._types import Variable


def averaging_with(
    optimizer: Optimizer, advance: Callable[[], None]
) -> AbstractContextManager[None]:
    """Have `advance` move the weights' averages."""
    return _replacing(
        optimizer, _update_model_variables_moving_average=lambda _: advance()
    )


def moving_through(
    optimizer: Optimizer, run: Callable[[Variable, Callable[[], None]], None]
) -> AbstractContextManager[None]:
    """Hand `run` each variable with an action that decays or updates it."""

    # Under a TensorFlow strategy the class changes later: see `one_device.py`.
    def decay_each(variables: Sequence[Variable]) -> None:
        decay = type(optimizer)._apply_weight_decay
        for variable in variables:
            run(variable, partial(decay, optimizer, [variable]))

    def update_one(gradient: Any, variable: Variable, learning_rate: Any) -> None:
        update = type(optimizer).update_step
        run(variable, partial(update, optimizer, gradient, variable, learning_rate))

    return _replacing(optimizer, _apply_weight_decay=decay_each, update_step=update_one)


@contextmanager
def _replacing(optimizer: Optimizer, **methods: Any) -> Iterator[None]:
    attributes = vars(optimizer)
    own = {name: attributes[name] for name in methods if name in attributes}
    attributes.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del attributes[name]
        attributes.update(own)
