"""Follows the calls of a model's layers and operations, as they nest."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import keras

from keras_clipada._keras import model_calls, model_internals, patching


class Call(NamedTuple):
    """One call of an `operation` by its `caller`. `run` is the method that it takes."""

    operation: keras.Operation
    caller: keras.Operation | None
    run: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def inputs(self) -> list[Any]:
        """The arguments, but for masks, which can hold infinities that are sound."""
        named = [x for name, x in self.kwargs.items() if "mask" not in name]
        return keras.tree.flatten([self.args, named])


@contextmanager
def following(model: keras.Model, handler: Callable[[Call], Any]) -> Iterator[None]:
    """Have `handler` make each call. One of Keras' own layers counts as one call."""
    callers: list[keras.Operation | None] = [None]

    def follow(
        operation: keras.Operation, run: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        callers.append(operation)
        try:
            return handler(Call(operation, callers[-2], run, args, kwargs))
        finally:
            callers.pop()

    layers = model_internals.layers(model)
    with ExitStack() as hooks:
        for operation in _operations(model).values():
            hooks.enter_context(
                model_calls.calls_of(operation, partial(follow, operation))
            )
        hooks.enter_context(model_calls.without_remat(layers))
        for layer in layers:
            # It would wait for processes that have nothing to run again.
            if getattr(layer, "synchronized", False):
                hooks.enter_context(patching.replaced(layer, synchronized=False))
        yield


def _operations(operation: keras.Operation) -> dict[int, keras.Operation]:
    found = {id(operation): operation}
    if isinstance(operation, keras.Layer) and not model_internals.is_stock(operation):
        for part in model_internals.operations(operation):
            found |= _operations(part)
    return found
