"""Ways to see and to change what a model's parts do, for the length of a block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope

from keras_clipada._keras import model_internals

mask_of = get_keras_mask


def masked(x: Any, mask: Any) -> Any:
    if mask is not None:
        set_keras_mask(x, mask)
    return x


class ScratchScope(keras.StatelessScope):
    """Variables keep the values that they have outside, and writes are forgotten."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(collect_losses=True)
        if model_internals.has_own_loss(model):
            # Keras gives a regularizer None for a variable that the scope lacks.
            self.state_mapping = {id(v): v.value for v in model.trainable_weights}
        if outer := get_stateless_scope():
            self.state_mapping |= outer.state_mapping


class _Hook:
    """TensorFlow's replicas are threads that take turns, each with its own handler."""

    def __init__(self, method: Callable[..., Any], was_own: bool) -> None:
        self.method, self.was_own = method, was_own
        self.handlers: dict[int, Callable[..., Any]] = {}

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if handler := self.handlers.get(threading.get_ident()):
            return handler(self.method, *args, **kwargs)
        return self.method(*args, **kwargs)


_hooks: dict[tuple[int, str], _Hook] = {}


@contextmanager
def intercepted(
    owner: Any,
    name: str,
    handler: Callable[..., Any],
    decorate: Callable[[Any], Any] = lambda function: function,
) -> Iterator[None]:
    """Have one object's method call `handler`, with the method as a first argument."""
    key, thread = (id(owner), name), threading.get_ident()
    if key not in _hooks:
        _hooks[key] = _Hook(getattr(owner, name), name in vars(owner))
        vars(owner)[name] = decorate(_hooks[key].call)
    hook = _hooks[key]
    hook.handlers[thread] = handler
    try:
        yield
    finally:
        del hook.handlers[thread]
        if not hook.handlers:
            del _hooks[key], vars(owner)[name]
            if hook.was_own:
                vars(owner)[name] = hook.method


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object another attribute or method, for all threads."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


@contextmanager
def losses_through(model: keras.Model, spy: Callable[..., Any]) -> Iterator[None]:
    """Have each compiled loss call `spy`, with the loss as a first argument."""
    entries = getattr(model._compile_loss, "_flat_losses", None) or []
    originals = list(entries)
    entries[:] = [entry._replace(loss=partial(spy, entry.loss)) for entry in originals]
    try:
        yield
    finally:
        entries[:] = originals


def build_by_calling(model: keras.Model, batch: Any) -> None:
    """Build what TensorFlow's first step would, apart from the optimizer."""
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    compiled = filter(None, [model._compile_loss, model._compile_metrics])
    if all(part.built for part in [*model_internals.layers(model), *compiled]):
        return
    with keras.StatelessScope():
        predictions = model_internals.predict(model, x)
    with ScratchScope(model):
        model_internals.loss(model, x, y, predictions, weights)
        if model._compile_metrics and y is not None:
            model.compute_metrics(x, y, predictions, weights)
