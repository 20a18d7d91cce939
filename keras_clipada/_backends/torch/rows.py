"""The rows of a batch on PyTorch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
import torch

from keras_clipada._backends.protocols.rows import Count
from keras_clipada._backends.torch import cross_entropy
from keras_clipada._backends.torch.pieces import gathered
from keras_clipada._keras import patching
from keras_clipada._types import Tensor

count: Any = len
eagerly = torch.no_grad
hooks_prevent_compiling = True
ignores_bad_labels = False
is_tensor = torch.is_tensor
lenient = cross_entropy.Lenient
trace = torch._C._functorch.maybe_current_level
uncompiled = torch.compiler.disable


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


def mapped(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x)


def with_gradient_hook(hook: Callable[[Tensor], Tensor], x: Any) -> Tensor:
    # A hook on a variable would outlive the step.
    if x.grad_fn is not None:
        x.register_hook(
            lambda gradient: gradient if gradient is None else hook(gradient)
        )
    return x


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
