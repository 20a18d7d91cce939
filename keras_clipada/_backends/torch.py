"""PyTorch: Python reads one vector a step, and then runs in-place kernels or skips."""

from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import keras
import numpy as np
import torch
from keras.src.backend.common.stateless_scope import in_stateless_scope

from keras_clipada._backends import internals, torch_host, torch_kernels, torch_pieces
from keras_clipada._backends.fused import FusedUpdate
from keras_clipada._backends.protocol import Action, Decision, Function, Runner
from keras_clipada._backends.torch_pieces import gathered, is_sharded
from keras_clipada._types import Gradients, JitCompile, Operand, Shape, Tensor, Variable

argmax = torch.argmax
building = nullcontext
clip = torch.clamp
column_squares = torch_pieces.column_squares
exp = torch.exp
expm1 = torch.expm1
isfinite = torch.isfinite
largest = torch.max
log = torch.log
maximum = torch.clamp_min
minimum = torch.clamp_max
reshape = torch.reshape
split = torch.split
sqrt = torch.sqrt
stack = torch.stack
sum_of_squares = torch_pieces.sum_of_squares
total = torch.sum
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


def needs_multiplying(factors: torch.Tensor) -> bool:
    if (numbers := torch_host.known(factors)) is not None:
        return set(numbers) != {1}
    return may_hold((factors != 1).any())


def may_hold(condition: torch.Tensor) -> bool:
    is_free = condition.is_cpu or torch_host.known(condition)
    return not is_free or bool(torch_host.number(condition))


def some(x: torch.Tensor) -> Tensor:
    return gathered(x.any())


def is_concrete(x: Tensor) -> bool:
    return True


def indexer(x: torch.Tensor) -> Callable[[int], Tensor]:
    return x.__getitem__


def concatenate(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1)


def row_ranges(x: torch.Tensor) -> tuple[Tensor, Tensor]:
    return torch.aminmax(x, dim=-1)


def row_totals(x: torch.Tensor) -> Tensor:
    return x.sum(-1)


def pick(gradient: torch.Tensor, shape: Shape, at: tuple[int, ...]) -> Tensor:
    whole = gathered(gradient)
    places = _constant(at, "int64", whole.device)
    # Apple's MPS has no kernel for `take`, which saves a CPU one call a variable.
    return (
        whole.take(places) if whole.is_cpu else whole.flatten().index_select(0, places)
    )


def cond(
    condition: torch.Tensor, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    if condition.is_cpu:
        return then() if condition else otherwise()
    return torch.where(condition, then(), otherwise())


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
    return _Runner(optimizer)


class _Runner(Runner):
    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._optimizer = optimizer

    def reduce(self, gradients: Gradients, keeps_rows: Container[int]) -> Gradients:
        pairs = zip(gradients, internals.model_variables(self._optimizer), strict=True)
        return [_placed_like(v.value, g) if is_sharded(g) else g for g, v in pairs]

    def settle(self, decide: Callable[[bool], Decision]) -> None:
        # Asking first whether the norms overflowed would be a second wait, every step.
        for is_hopeful in (True, False):
            decision = decide(is_hopeful)
            with torch_host.read_ahead([decision.holds, *decision.for_host]):
                if not is_hopeful or torch_host.number(decision.holds):
                    decision.carry_out()
                    return

    def when(self, condition: Tensor, *actions: Action) -> None:
        if torch_host.number(condition):
            for action in actions:
                action()


def _placed_like(weights: Any, gradient: Any) -> Tensor:
    """Finish the sum over processes, and keep the shard that this one updates."""
    if is_sharded(weights):
        return gradient.redistribute(placements=weights.placements)
    return gradient.full_tensor()
