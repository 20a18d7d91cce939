"""Gives one object other attributes or methods, for the length of a block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes on `owner`, for all threads. Keras' trackers do not see them."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            del own[name]
        own.update(before)


class _Hook(ExitStack):
    """One method's handlers, by thread: each replica of TensorFlow is a thread."""

    def __init__(self, method: Callable[..., Any]) -> None:
        super().__init__()
        self.method = method
        self.handlers: dict[int, Callable[..., Any]] = {}

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self.handlers.get(threading.get_ident(), self.method)(*args, **kwargs)


_hooks: dict[tuple[int, str], _Hook] = {}
# Models in several threads can share a layer.
_hooks_lock = threading.Lock()


@contextmanager
def intercepted(
    owner: Any, name: str, handler: Callable[..., Any], decorate: Any = None
) -> Iterator[None]:
    """Send this thread's calls of a method to `handler(method, *arguments)`.

    Inside another such block, `method` goes through the handler of that one.
    """
    key, thread = (id(owner), name), threading.get_ident()
    with _hooks_lock:
        if (hook := _hooks.get(key)) is None:
            hook = _hooks[key] = _Hook(getattr(owner, name))
            call = decorate(hook.call) if decorate else hook.call
            hook.enter_context(replaced(owner, **{name: call}))
        outer = hook.handlers.get(thread)
        hook.handlers[thread] = partial(handler, outer or hook.method)
    try:
        yield
    finally:
        with _hooks_lock:
            del hook.handlers[thread]
            if outer:
                hook.handlers[thread] = outer
            if not hook.handlers:
                _hooks.pop(key).close()


def copy_with(original: Any, **attributes: Any) -> Any:
    """Return a shallow copy with other attributes, for a loss that models may share."""
    # `copy.copy` would save the loss and load it again.
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **attributes)
    return copy
