"""Tensors and variables on JAX."""

import builtins
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from keras_clipada._backends.jax import branches
from keras_clipada._backends.protocols.ops import Function
from keras_clipada._types import Condition, Operand, Shape, Tensor, Variable

argmax = jnp.argmax
building = nullcontext
clip = jnp.clip
concatenate = partial(jnp.concatenate, axis=-1)
compute_if = branches.compute_if
exp = jnp.exp
expm1 = jnp.expm1
fused_kernel = None
isfinite = jnp.isfinite
max = jnp.max
log = jnp.log
maximum = jnp.maximum
minimum = jnp.minimum
reshape = jnp.reshape
row_sums = partial(jnp.sum, axis=-1)
any = jnp.any
sqrt = jnp.sqrt
stack = jnp.stack
sum = jnp.sum
where = jnp.where


def cast(x: Any, dtype: str) -> Tensor:
    return jnp.asarray(x, dtype)


def peek(condition: Condition) -> bool | None:
    return condition if isinstance(condition, bool) else None


def is_concrete(x: Tensor) -> bool:
    return not isinstance(x, jax.core.Tracer)


def indexer(x: Any) -> Callable[[int], Tensor]:
    if is_concrete(x):
        return x.__getitem__
    # XLA cannot see positions that enter a branch from outside. Variables of one shape
    # then share a kernel, which more than halves the time to compile Adam.
    numbers = list(np.arange(len(x), dtype="uint32"))
    # JAX 0.5's `shard_map` fails at a barrier of constants only.
    _, positions = jax.lax.optimization_barrier((x > 0, numbers))
    return lambda index: jax.lax.dynamic_index_in_dim(x, positions[index], 0, False)


def sum_of_squares(x: Tensor) -> Tensor:
    return jnp.sum(x * x)


def column_squares(x: Tensor, axes: int) -> Tensor:
    return _whole(jnp.sum(x * x, axis=range(len(x.shape) - axes)))


def margin_squares(x: Tensor, scale: Tensor | None, axes: int) -> tuple[Tensor, Tensor]:
    def squares(x: Tensor, scale: Tensor | None) -> Tensor:
        return jnp.square(x if scale is None else x * scale)

    # A CPU would write to memory any product that two results share. `x` has barriers
    # of its own, so that a GPU can take the sums with a scale and without in one pass.
    opaque = jax.lax.optimization_barrier
    x = opaque(x)
    of_rows = jnp.sum(squares(x, scale), axis=range(-axes, 0), keepdims=True)
    x, scale = opaque(x), None if scale is None else opaque(scale)
    of_columns = jnp.sum(squares(x, scale), axis=range(len(x.shape) - axes))
    return _whole(of_rows), _whole(of_columns)


def _whole(x: Any) -> Tensor:
    return _gathered(x, np.arange(len(x))) if _is_sharded_by_type(x) else x


def split(x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return jnp.split(x, np.cumsum(sizes[:-1], dtype=int))


def row_ranges(x: Tensor) -> tuple[Tensor, Tensor]:
    return jnp.min(x, axis=-1), jnp.max(x, axis=-1)


def pick(gradient: Tensor, shape: Shape, at: tuple[int, ...]) -> Tensor:
    # Flattening a sharded array would gather all of it on each device.
    if not shape:
        return gradient[None]
    index = np.unravel_index(at, shape)
    return (
        _gathered(gradient, index) if _is_sharded_by_type(gradient) else gradient[index]
    )


def _is_sharded_by_type(x: Any) -> bool:
    """Say whether JAX's explicit sharding has split `x`. JAX 0.5 has none."""
    return hasattr(x.aval, "sharding") and builtins.any(x.aval.sharding.spec)


def _gathered(x: Any, index: Any) -> Tensor:
    """Return `x[index]` on every device."""
    mesh, whole = x.aval.sharding.mesh, jax.sharding.PartitionSpec()
    return x.at[index].get(out_sharding=jax.sharding.NamedSharding(mesh, whole))


def split_rows(gradient: Tensor) -> tuple[Tensor, None]:
    return gradient, None


def with_values(gradient: Tensor, values: Tensor) -> Tensor:
    return values


def read(variable: Variable, rows: Tensor | None = None) -> Tensor:
    return variable.value


read_copy = read


def copy(x: Any) -> Any:
    # Starting a copy on the device takes several times as long.
    return np.array(x) if x.is_ready() else _copy(x)


_copy = jax.jit(jnp.copy)


def fetch(x: Tensor) -> np.ndarray:
    return np.asarray(x)


def assign(variable: Variable, value: Operand) -> None:
    variable.assign(cast(value, variable.dtype))


def add(variable: Variable, change: Operand, rows: Tensor | None = None) -> None:
    variable.assign(jnp.asarray(variable.value + change, variable.dtype))


def once_written(variable: Variable, value: Tensor, rows: Tensor | None) -> Tensor:
    # The result depends on `variable`: it is NaN where that is.
    return jnp.where(jnp.isnan(variable.value), jnp.nan, value)


def as_gradient(value: Any) -> Tensor:
    x = keras.ops.convert_to_tensor(value, sparse=False)
    return x.astype(jnp.promote_types(x.dtype, "float32"))


def entry_point(apply: Function) -> Function:
    return apply
