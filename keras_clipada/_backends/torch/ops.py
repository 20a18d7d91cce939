"""Tensors and variables on PyTorch."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import keras
import numpy as np
import torch

from keras_clipada._backends.protocols.ops import Function
from keras_clipada._backends.torch import host, kernels, pieces
from keras_clipada._backends.torch.pieces import gathered
from keras_clipada._keras.global_state import in_stateless_scope
from keras_clipada._types import Operand, Shape, Tensor, Variable

argmax = torch.argmax
building = nullcontext
clip = torch.clamp
concatenate = partial(torch.cat, dim=-1)
column_squares = pieces.column_squares
copy = torch.clone
exp = torch.exp
expm1 = torch.expm1
fused_kernel = kernels.run
isfinite = torch.isfinite
max = torch.max
log = torch.log
maximum = torch.clamp_min
minimum = torch.clamp_max
reshape = torch.reshape
row_sums = partial(torch.sum, dim=-1)
split = torch.split
sqrt = torch.sqrt
stack = torch.stack
sum_of_squares = pieces.sum_of_squares
sum = torch.sum
where = torch.where


def cast(x: Any, dtype: str) -> Tensor:
    if isinstance(x, torch.Tensor):
        return x.to(getattr(torch, dtype))
    # A copy from the host waits for all the work that the device has queued.
    numbers, blank = np.array(x, dtype), keras.ops.empty((), dtype)
    if not numbers.shape:
        return blank.fill_(numbers.item())
    return _constant(tuple(numbers.tolist()), dtype, blank.device)


@lru_cache(maxsize=1024)
def _constant(numbers: tuple[float, ...], dtype: str, device: torch.device) -> Tensor:
    return torch.tensor(numbers, dtype=getattr(torch, dtype), device=device)


def peek(condition: torch.Tensor | bool) -> bool | None:
    if isinstance(condition, bool):
        return condition
    if (numbers := host.known(condition)) is not None:
        return bool(numbers[0])
    return bool(condition) if condition.is_cpu else None


def any(x: torch.Tensor) -> Tensor:
    return gathered(x.any())


def is_concrete(x: Tensor) -> bool:
    return True


def indexer(x: torch.Tensor) -> Callable[[int], Tensor]:
    return x.__getitem__


def margin_squares(x: torch.Tensor, scale: Any, axes: int) -> tuple[Tensor, Tensor]:
    squares = torch.square(x if scale is None else x * scale)
    of_rows = squares.sum(tuple(range(-axes, 0)), keepdim=True)
    return of_rows, squares.sum(tuple(range(x.ndim - axes)))


def row_ranges(x: torch.Tensor) -> tuple[Tensor, Tensor]:
    return torch.aminmax(x, dim=-1)


def pick(gradient: torch.Tensor, shape: Shape, at: tuple[int, ...]) -> Tensor:
    whole = gathered(gradient)
    places = _constant(at, "int64", whole.device)
    # Apple's MPS has no kernel for `take`, which saves a CPU one call a variable.
    return (
        whole.take(places) if whole.is_cpu else whole.flatten().index_select(0, places)
    )


def compute_if(condition: Any, compute: Callable[[], Any], otherwise: Any) -> Any:
    if condition.is_cpu:
        return compute() if condition else otherwise
    return keras.tree.map_structure(
        partial(torch.where, condition), compute(), otherwise
    )


def split_rows(gradient: Tensor) -> tuple[Tensor, None]:
    return gradient, None


def with_values(gradient: Tensor, values: Tensor) -> Tensor:
    return values


def read(variable: Variable, rows: Tensor | None = None) -> Tensor:
    return variable.value


def read_copy(variable: Variable) -> Tensor:
    return variable.value.detach().clone()


def fetch(x: torch.Tensor) -> np.ndarray:
    return x.numpy(force=True)


def assign(variable: Variable, value: Operand) -> None:
    if in_stateless_scope():
        variable.assign(value)
    elif isinstance(value, torch.Tensor):
        variable.value.detach().copy_(value)
    else:
        variable.value.detach().fill_(value)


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


def entry_point(apply: Function) -> Function:
    # The step branches on values, so `torch.compile` would only cut it into pieces.
    return torch.compiler.disable(torch.no_grad()(apply))
