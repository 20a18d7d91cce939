"""JAX: the caller's `jit` compiles the step and sums the gradients of its shards."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from keras_clipada._backends import internals
from keras_clipada._backends.protocol import Action, Function, Runner
from keras_clipada._types import JitCompile, Operand, Shape, Tensor, Variable

argmax = jnp.argmax
building = nullcontext
clip = jnp.clip
exp = jnp.exp
expm1 = jnp.expm1
fused_kernel = None
isfinite = jnp.isfinite
largest = jnp.max
maximum = jnp.maximum
minimum = jnp.minimum
reshape = jnp.reshape
some = jnp.any
sqrt = jnp.sqrt
stack = jnp.stack
total = jnp.sum
where = jnp.where


def cast(x: Any, dtype: str) -> Tensor:
    return jnp.asarray(x, dtype)


def needs_multiplying(factors: Tensor) -> bool:
    return True


def may_hold(condition: Tensor) -> bool:
    return True


def unstacker(x: Tensor) -> Callable[[], list[Tensor]]:
    if not isinstance(x, jax.core.Tracer):
        return lambda: list(jnp.asarray(x))
    # XLA cannot see positions that enter a branch from outside. Variables of one shape
    # then share a kernel, which more than halves the time to compile Adam.
    positions = jax.lax.optimization_barrier(list(np.arange(len(x), dtype="uint32")))
    return lambda: [jax.lax.dynamic_index_in_dim(x, i, 0, False) for i in positions]


def sum_of_squares(x: Tensor) -> Tensor:
    return jnp.sum(x * x)


def column_squares(x: Tensor) -> Tensor:
    return jnp.sum(x * x, axis=range(len(x.shape) - 1))


def split(x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return jnp.split(x, np.cumsum(sizes[:-1], dtype=int))


def concatenate(parts: list[Tensor]) -> Tensor:
    return jnp.concatenate(parts, -1)


def row_ranges(x: Tensor) -> tuple[Tensor, Tensor]:
    return jnp.min(x, axis=-1), jnp.max(x, axis=-1)


def row_totals(x: Tensor) -> Tensor:
    return jnp.sum(x, axis=-1)


def pick(gradient: Tensor, shape: Shape, at: tuple[int, ...]) -> Tensor:
    # Flattening a sharded array would gather all of it on each device.
    return gradient[np.unravel_index(at, shape)] if shape else gradient[None]


def cond(
    condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    # Outside `jit`, `lax.cond` would compile both branches anew on every step.
    if isinstance(condition, jax.core.Tracer):
        return jax.lax.cond(condition, then, otherwise)
    return then() if condition else otherwise()


def split_rows(gradient: Tensor) -> tuple[Tensor, None]:
    return gradient, None


def with_values(gradient: Tensor, values: Tensor) -> Tensor:
    return values


def read(variable: Variable, rows: Tensor | None = None) -> Tensor:
    return variable.value


snapshot = read


def fetcher(
    pack: Callable[..., Tensor], *groups: Sequence[Variable]
) -> Callable[[], np.ndarray]:
    compiled = jax.jit(pack)
    return lambda: np.asarray(compiled(*([v.value for v in vs] for vs in groups)))


def assign(variable: Variable, value: Operand) -> None:
    variable.assign(cast(value, variable.dtype))


def add(variable: Variable, change: Operand, rows: Tensor | None = None) -> None:
    assign(variable, variable.value + change)


def once_written(variable: Variable, value: Tensor, rows: Tensor | None) -> Tensor:
    # The result depends on `variable`: it is NaN where that is.
    return jnp.where(jnp.isnan(variable.value), jnp.nan, value)


def as_gradient(value: Any) -> Tensor:
    x = keras.ops.convert_to_tensor(value, sparse=False)
    return x.astype(jnp.promote_types(x.dtype, "float32"))


def unshare(variables: Sequence[Variable]) -> None:
    # Keras leaves a weight and its average in one buffer, which a second `fit` would
    # donate twice.
    for variable in variables:
        variable.assign(jnp.copy(variable.value))


def entry_point(apply: Function) -> Function:
    return apply


def make_runner(
    optimizer: keras.optimizers.Optimizer, jit_compile: JitCompile
) -> Runner:
    return _Runner(optimizer)


class _Runner(Runner):
    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._optimizer = optimizer

    def when(self, condition: Tensor, action: Action) -> None:
        # A branch lets XLA update in place. Selecting between old and new values
        # makes it copy them, which triples the time of an Adam step on a CPU.
        optimizer = self._optimizer
        variables = internals.model_variables(optimizer) + optimizer.variables
        before = [v.value for v in variables]

        def after() -> list[Tensor]:
            with keras.StatelessScope(list(zip(variables, before, strict=True))):
                action()
                return [v.value for v in variables]

        values = cond(condition, after, lambda: before)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
