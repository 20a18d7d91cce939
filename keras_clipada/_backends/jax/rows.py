"""The rows of a batch on JAX."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import JAXSparse
from jax.extend import core

from keras_clipada._backends.jax import gradient_hook
from keras_clipada._backends.protocols.rows import Count
from keras_clipada._types import Tensor

count: Any = len
beside = jnp.column_stack
eagerly = jax.ensure_compile_time_eval
hooks_prevent_compiling = False
ignores_bad_labels = True
lenient = without_side_effects = nullcontext
order = jnp.argsort
running_sum = jnp.cumsum
with_gradient_hook = gradient_hook.attach


def dense(x: Any) -> Any:
    if isinstance(x, JAXSparse):
        return x.todense()
    return jnp.asarray(x) if isinstance(x, np.ndarray) else x


def is_tensor(x: Any) -> bool:
    return isinstance(x, jax.Array)


def positions(count: Count) -> Tensor:
    return jnp.arange(count, dtype="int32")


def fitted(x: Any, count: Count, otherwise: int = 0) -> Tensor:
    return x if len(x) == count else jnp.full((count, *x.shape[1:]), otherwise, x.dtype)


def with_row(table: Tensor, value: float) -> Tensor:
    return jnp.pad(table, [(0, 1), (0, 0)], constant_values=value)


def take(x: Tensor, positions: Tensor) -> Tensor:
    return jnp.take(x, positions, axis=0, mode="clip")


def largest(x: Any, count: Count) -> Tensor:
    return jax.lax.top_k(x.T, count)[0].T


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    return jnp.mean(x, tuple(axes))


def mean_square(x: Any, axes: Sequence[int]) -> Tensor:
    return mean(jnp.square(x.astype("float32")), axes)


def sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return jnp.sum(x, tuple(axes))


def max(x: Tensor, axes: Sequence[int]) -> Tensor:
    return jnp.max(x, tuple(axes), initial=-jnp.inf)


def mapped(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x)


def trace() -> object:
    # JAX has moved it since 0.5.
    name = "get_opaque_trace_state"
    return getattr(core if hasattr(core, name) else jax.core, name)(None)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function
