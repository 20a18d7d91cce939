"""Choosing on JAX: a branch on a CPU or TPU, and a selection of values on a GPU.

A GPU runs a branch by copying its condition to the host, and waiting. A CPU updates in
place in a branch, and selecting there makes it copy, which triples an Adam step's time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import keras

from keras_clipada._backends.protocols.runner import Action
from keras_clipada._types import Tensor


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


def cond(
    condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    # Outside `jit`, `lax.cond` would compile both branches anew on every step.
    if not isinstance(condition, jax.core.Tracer):
        return then() if condition else otherwise()
    return _choose(condition, jax.jit(then), otherwise)


def when(condition: Tensor, action: Action) -> None:
    if not isinstance(condition, jax.core.Tracer):
        return action() if condition else None
    variables: list[keras.Variable] = []

    @jax.jit
    def after() -> list[Tensor]:
        with _Writes() as scope:
            action()
            variables[:] = scope.written.values()
            values = [v.value for v in variables]
        if jax.__version_info__ < (0, 6):
            # There, `shard_map` refuses a branch that returns a constant.
            return [jax.lax.select(condition, x, x) for x in values]
        return values

    jax.eval_shape(after)
    before = [v.value for v in variables]
    values = _choose(condition, after, lambda: before)
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _choose(
    condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    """`then` is under `jit`, so that one trace of it serves both forms."""

    def select() -> Any:
        return jax.tree.map(partial(jax.lax.select, condition), then(), otherwise())

    return jax.lax.platform_dependent(
        cuda=select,
        rocm=select,
        default=lambda: jax.lax.cond(condition, then, otherwise),
    )
