"""Undoes the build of an optimizer that has not trained, which Keras cannot do."""

import keras
import numpy as np

from keras_clipada._keras import internals


class Unbuilt:
    """What an optimizer, and all those inside it, held before a build and a load."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._members = list(map(_Member, internals.with_nested(optimizer)))
        self._variables = list(optimizer.variables)
        self._before = self._loaded = self._values()

    def mark_loaded(self) -> None:
        """Note what the build and the load have changed. Later changes are kept."""
        self._loaded = self._values()
        for member in self._members:
            member.mark_built()

    def restore(self) -> None:
        for member in self._members:
            member.restore()
        values = self._before, self._loaded, self._values()
        for variable, before, loaded, now in zip(self._variables, *values, strict=True):
            if np.array_equal(now, loaded, equal_nan=True):
                variable.assign(before)

    def _values(self) -> list[np.ndarray]:
        return [np.array(variable.numpy()) for variable in self._variables]


class _Member:
    """The attributes of one optimizer. A build sets some, and adds items to others."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._optimizer = optimizer
        self._attributes = dict(vars(optimizer))
        self._sizes = [
            (value, len(value))
            for value in self._attributes.values()
            if isinstance(value, list | dict) and value is not optimizer._variables
        ]
        self._variables = list(optimizer._variables)
        self._changed: list[str] = []
        self._added: list[keras.Variable] = []

    def mark_built(self) -> None:
        now, known = vars(self._optimizer), set(map(id, self._variables))
        self._changed = [
            name
            for name, value in now.items()
            if name not in self._attributes or value is not self._attributes[name]
        ]
        self._added = [v for v in self._optimizer._variables if id(v) not in known]

    def restore(self) -> None:
        for variable in self._added:
            internals.untrack(self._optimizer, variable)
        now = vars(self._optimizer)
        for name in self._changed:
            if name in self._attributes:
                now[name] = self._attributes[name]
            else:
                del now[name]
        for container, size in self._sizes:
            keys = container if isinstance(container, dict) else range(len(container))
            for key in reversed(list(keys)[size:]):
                del container[key]
            internals.accept_removals(container)
