"""PyTorch: plain `if` for skipping, and in-place kernels for speed."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import keras
import numpy as np
import torch
from keras.src.backend.common.stateless_scope import in_stateless_scope

from keras_clipada._backends import torch_kernels
from keras_clipada._backends.fused import FusedUpdate
from keras_clipada._backends.protocol import Action, Function, Runner
from keras_clipada._types import JitCompile, Operand, Shape, Tensor, Variable

argmax = torch.argmax
building = nullcontext
clip = torch.clamp
column_squares = torch_kernels.column_squares
exp = torch.exp
expm1 = torch.expm1
isfinite = torch.isfinite
largest = torch.max
maximum = torch.clamp_min
minimum = torch.clamp_max
reshape = torch.reshape
some = torch.any
split = torch.split
sqrt = torch.sqrt
stack = torch.stack
sum_of_squares = torch_kernels.sum_of_squares
total = torch.sum
where = torch.where


def cast(x: Any, dtype: str) -> Tensor:
    if isinstance(x, torch.Tensor):
        return x.to(getattr(torch, dtype))
    return keras.ops.convert_to_tensor(np.array(x, dtype), dtype)


def needs_multiplying(factors: torch.Tensor) -> bool:
    return bool((factors != 1).any())


def may_hold(condition: torch.Tensor) -> bool:
    return not condition.is_cpu or bool(condition)


def unstacker(x: torch.Tensor) -> Callable[[], list[Tensor]]:
    return lambda: list(x.unbind())


def concatenate(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1)


def row_ranges(x: torch.Tensor) -> tuple[Tensor, Tensor]:
    return torch.aminmax(x, dim=-1)


def row_totals(x: torch.Tensor) -> Tensor:
    return x.sum(-1)


def pick(gradient: torch.Tensor, shape: Shape, at: tuple[int, ...]) -> Tensor:
    return gradient.take(_positions(at, gradient.device))


@lru_cache(maxsize=1024)
def _positions(at: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(at, device=device)


def cond(
    condition: Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    return then() if condition else otherwise()


def split_rows(gradient: Tensor) -> tuple[Tensor, None]:
    return gradient, None


def with_values(gradient: Tensor, values: Tensor) -> Tensor:
    return values


def read(variable: Variable, rows: Tensor | None = None) -> Tensor:
    return variable.value


def snapshot(variable: Variable) -> Tensor:
    return variable.value.detach().clone()


def fetcher(
    pack: Callable[..., torch.Tensor], *groups: Sequence[Variable]
) -> Callable[[], np.ndarray]:
    return lambda: pack(*([v.value for v in vs] for vs in groups)).numpy(force=True)


def assign(variable: Variable, value: Operand) -> None:
    if in_stateless_scope():
        variable.assign(value)
    else:
        variable.value.detach().copy_(value)


def add(variable: Variable, change: Operand, rows: Tensor | None = None) -> None:
    if in_stateless_scope():
        variable.assign(variable.value + change)
    else:
        variable.value.detach().add_(change)


def once_written(variable: Variable, value: Tensor, rows: Tensor | None) -> Tensor:
    return value


def as_gradient(x: Any) -> Tensor:
    if not isinstance(x, torch.Tensor):
        # Unless it is given the type, Keras 3.16 rounds float64 to float32.
        x = keras.ops.convert_to_tensor(x, getattr(x, "dtype", None))
    x = x.to_dense() if x.is_sparse else x
    return x if x.dtype == torch.float64 else x.float()


def unshare(variables: Sequence[Variable]) -> None:
    """Do nothing: an assignment copies."""


def fused_kernel(update: FusedUpdate) -> bool:
    return not in_stateless_scope() and torch_kernels.run(update)


def entry_point(apply: Function) -> Function:
    # The step branches on values, so `torch.compile` would only cut it into pieces.
    return torch.compiler.disable(torch.no_grad()(apply))


def make_runner(
    optimizer: keras.optimizers.Optimizer, jit_compile: JitCompile
) -> Runner:
    return _Runner()


class _Runner(Runner):
    def when(self, condition: Tensor, action: Action) -> None:
        if condition:
            action()
