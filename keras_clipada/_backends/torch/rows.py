"""The rows of a batch on PyTorch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
import torch

from keras_clipada._backends.protocols.rows import Count
from keras_clipada._backends.torch.pieces import gathered
from keras_clipada._keras import patching
from keras_clipada._types import Tensor

count: Any = len
ignores_bad_labels = False
is_tensor = torch.is_tensor
trace = torch._C._functorch.maybe_current_level
uncompiled = torch.compiler.disable


class _Lenient(torch.overrides.TorchFunctionMode):
    """Makes binary cross-entropy give NaN, and no error, outside [0, 1]."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if function is not torch.nn.functional.binary_cross_entropy:
            return function(*args, **options)
        p, y, *others = args
        is_valid = (p >= 0) & (p <= 1) & (y >= 0) & (y <= 1)
        losses = function(
            p.where(is_valid, 0), y.where(is_valid, 0), *others, **options
        )
        return losses.where(is_valid if losses.ndim else is_valid.all(), math.nan)


lenient = _Lenient


@contextmanager
def without_side_effects(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Keep PyTorch's random numbers, and the statistics of its own modules."""
    device = _device()
    on_device = {"devices": [device], "device_type": device.type}
    with ExitStack() as stack:
        options = {"devices": []} if device.type == "cpu" else on_device
        stack.enter_context(torch.random.fork_rng(**options))
        for layer in layers:
            # The wrapper trains its module, unless `training=False` reaches it.
            if isinstance(layer, keras.layers.TorchModuleWrapper):
                stack.enter_context(patching.intercepted(layer, "train", _stay_in_eval))
        yield


def _stay_in_eval(train: Callable[[bool], Any], mode: bool = True) -> Any:
    return train(False)


def _device() -> torch.device:
    return keras.ops.empty(()).device


def dense(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        x = torch.as_tensor(x)
    if not torch.is_tensor(x):
        return x
    if x.dtype == torch.float64 and _device().type == "mps":
        x = x.float()  # Apple's GPUs have no float64. The layers would cast it too.
    return keras.ops.convert_to_tensor(x.to_dense(), x.dtype)


def positions(count: Count) -> Tensor:
    return keras.ops.arange(count, dtype="int32")


def fitted(x: torch.Tensor, count: Count, otherwise: int = 0) -> Tensor:
    x = gathered(x)
    return x if len(x) == count else x.new_full([count, *x.shape[1:]], otherwise)


def beside(vectors: list[Tensor]) -> Tensor:
    return torch.column_stack(list(map(gathered, vectors)))


def with_row(table: torch.Tensor, value: float) -> Tensor:
    return torch.nn.functional.pad(table, (0, 0, 0, 1), value=value)


def take(x: torch.Tensor, positions: Tensor) -> Tensor:
    return x.index_select(0, positions)


def order(x: torch.Tensor) -> Tensor:
    return x.argsort(stable=True).int()


def running_sum(x: torch.Tensor) -> Tensor:
    return x.cumsum(0, dtype=x.dtype)


def largest(x: torch.Tensor, count: Count) -> Tensor:
    return x.topk(count, dim=0).values


def mean(x: torch.Tensor, axes: Sequence[int]) -> Tensor:
    return x.mean(tuple(axes)) if axes else x


def mean_square(x: torch.Tensor, axes: Sequence[int]) -> Tensor:
    x = x.float()
    # A norm makes no array of squares, but is slow unless it takes the last axis.
    if x.ndim - 1 not in axes:
        return mean(x * x, axes)
    entries = math.prod(x.shape[axis] for axis in axes)
    return torch.linalg.vector_norm(x, dim=tuple(axes)) ** 2 / entries


def sum(x: torch.Tensor, axes: Sequence[int]) -> Tensor:
    return x.sum(tuple(axes), dtype=x.dtype) if axes else x


def max(x: torch.Tensor, axes: Sequence[int]) -> Tensor:
    return x.amax(tuple(axes)) if axes else x
