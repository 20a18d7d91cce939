"""Around a train step on JAX, which takes the model's state and returns the next."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_clipada._backends.protocols.fit import StateCopies, Watcher
from keras_clipada._keras import model_internals, model_link
from keras_clipada._types import Tensor, Variable


class _Copies(StateCopies):
    """Under `jit`, XLA removes the work on a variable that stays as it is."""

    def take(self, variables: Sequence[Variable]) -> list[Tensor]:
        return [v.value for v in variables]

    def is_written(self, variable: Variable, copy: Tensor) -> bool:
        return variable.value is not copy


state_copies = _Copies


class _Holding(keras.StatelessScope):
    """Gives variables their values in a state. A user's step may add more to that."""

    def __init__(self, groups: Sequence[Sequence[Variable]], state: Any) -> None:
        super().__init__()
        self._parts = list(zip(groups, state, strict=True))
        for variables, values in self._parts:
            for pair in zip(variables, values, strict=False):
                self.add_update(pair)

    def state(self) -> tuple[list[Tensor], ...]:
        return tuple(
            [*map(self.get_current_value, variables[: len(x)]), *x[len(variables) :]]
            for variables, x in self._parts
        )


def watched(model: keras.Model, watcher: Watcher) -> model_link.TrainFunction:
    """The watcher's own variables travel at the end of the metrics' variables."""
    train_step, own = model.train_step, watcher.own_variables()

    def step(joined: Any, data: Any) -> Any:
        groups = (
            model.trainable_variables,
            model.non_trainable_variables,
            model.optimizer.variables if model.optimizer else [],
            model.metrics_variables,
            own,
        )
        with _Holding(groups, _split(joined, len(own))) as scope:
            before = watcher.before()
            watcher.prepare()
        *state, values = scope.state()
        logs, state = train_step(tuple(state), data)
        with _Holding(groups, (*state, values)) as scope:
            verdict = watcher.votes(before)
            watcher.restore(before, verdict)
            return watcher.logs(logs, before, verdict), _join(*scope.state())

    attributes = model_internals.with_more_metrics(model, own)
    function = model_link.train_function_for(model, step, **attributes)

    def with_own(state: Any, batches: Any) -> Any:
        logs, joined = function(_join(*state, [v.value for v in own]), batches)
        *state, values = _split(joined, len(own))
        for variable, value in zip(own, values, strict=True):
            variable.assign(value)
        return logs, tuple(state)

    return with_own if own else function


def _join(*parts: Any) -> Any:
    *others, metrics, own = parts
    return *others, [*metrics, *own]


def _split(joined: Any, count: int) -> Any:
    *others, last = joined
    return *others, last[: len(last) - count], last[len(last) - count :]
