"""Choosing on JAX: a branch on a CPU or TPU, and a selection of values on a GPU.

A GPU runs a branch by copying its condition to the host, and waiting. A CPU updates in
place in a branch, and selecting there makes it copy, which triples an Adam step's time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from keras_clipada._types import Tensor


def compute_if(condition: Tensor, compute: Callable[[], Any], otherwise: Any) -> Any:
    # Outside `jit`, `lax.cond` would compile both branches anew on every step.
    if not isinstance(condition, jax.core.Tracer):
        return compute() if condition else otherwise
    return choose(condition, jax.jit(compute), otherwise)


def choose(condition: Tensor, compute: Callable[[], Any], otherwise: Any) -> Any:
    """Do as `compute_if`, for a traced condition and a `compute` under `jit`."""
    select = partial(_select, condition, compute, otherwise)
    branch = partial(jax.lax.cond, condition, compute, lambda: otherwise)
    return jax.lax.platform_dependent(cuda=select, rocm=select, default=branch)


def _select(condition: Tensor, compute: Callable[[], Any], otherwise: Any) -> Any:
    return jax.tree.map(partial(jax.lax.select, condition), compute(), otherwise)
