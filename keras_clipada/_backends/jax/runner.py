"""A step on JAX, where a branch returns the values that it would have assigned."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import keras

from keras_clipada._backends.jax import branches
from keras_clipada._backends.jax.ops import is_concrete
from keras_clipada._backends.protocols.runner import Action, Runner
from keras_clipada._types import Condition, Tensor, Variable


class JaxRunner(Runner):
    def when(self, condition: Condition, *actions: Action) -> None:
        if isinstance(condition, bool) or is_concrete(condition):
            for action in actions if condition else ():
                action()
            return
        # The time to compile one branch grows with the square of its variables.
        for action in actions:
            written: list[keras.Variable] = []
            after = jax.jit(partial(_values_after, action, written, condition))
            jax.eval_shape(after)
            values = branches.choose(condition, after, [v.value for v in written])
            for variable, value in zip(written, values, strict=True):
                variable.assign(value)

    def unshare(self, variables: Sequence[Variable]) -> None:
        # A second `fit` would donate the buffer of a weight and its average twice.
        for variable in variables:
            variable.assign(jax.numpy.copy(variable.value))


def _values_after(
    action: Action, written: list[keras.Variable], condition: Any
) -> list[Tensor]:
    """Return what `action` would assign, and put those variables in `written`."""
    with _Writes() as scope:
        action()
        written[:] = scope.written.values()
        values = [v.value for v in written]
    if jax.__version_info__ < (0, 6):
        # There, `shard_map` refuses a branch that returns a constant.
        return [jax.lax.select(condition, x, x) for x in values]
    return values


class _Writes(keras.StatelessScope):
    """Collects assignments. Other variables read as they do outside."""

    def __init__(self) -> None:
        super().__init__()
        self.written: dict[int, keras.Variable] = {}

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        super().add_update(update)
        self.written[id(update[0])] = update[0]

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        if id(variable) in self.written or self.original_scope is None:
            return super().get_current_value(variable)
        return self.original_scope.get_current_value(variable)
