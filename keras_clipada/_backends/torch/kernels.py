"""The update in place on PyTorch. The contract's tests hold it to the rule."""

from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from keras_clipada._backends.protocols.fused import FusedUpdate
from keras_clipada._backends.torch import factored, host
from keras_clipada._backends.torch.columns import Columns
from keras_clipada._backends.torch.pieces import (
    ACCELERATOR_BATCH,
    CPU_PIECE,
    clamped,
    is_one,
    multiplied,
    scratch,
)
from keras_clipada._keras.global_state import in_stateless_scope

# For PyTorch's Adam kernel, which makes no temporaries, and for factors, whose many
# operations on a smaller piece would cost more in Python than the cache saves.
_CPU_LARGE_PIECE = 2**20


def run(update: FusedUpdate) -> bool:
    """Apply `update`, or return False if the kernels cannot take its tensors."""
    if in_stateless_scope():
        return False
    every = Columns.of(update)
    if not every.are_usual():
        return False

    has_slots = every.m[0] is not None or every.s[0] is not None
    is_plain = not has_slots and update.scaling.bound is None
    has_halves = any(x is not None for x in every.half)
    if not every.x[0].is_cpu or (is_plain and not has_halves):
        limit = ACCELERATOR_BATCH
    elif update.is_adam or update.step_bound is not None:
        limit = _CPU_LARGE_PIECE
    else:
        limit = CPU_PIECE
    shrinkage = host.number(update.shrinkage)
    for (multiplier, half, matrix), columns in every.in_batches(limit):
        if half:
            _refresh(columns.x, columns.half)
        if decayed := list(compress(columns.x, columns.decayed)):
            torch._foreach_mul_(decayed, 1 - multiplier * shrinkage)
        rates = [multiplier * rate for rate in columns.rate]
        if is_plain:
            _descend(columns.x, columns.g, columns.factor, rates)
        elif matrix:
            x, _, m, s, *_ = columns
            factor, rest = _common_factor(update, columns.factor)
            gradients = partial(_clipped_rows, update, columns.g, rest, matrix[0])
            factored.step(update, x, gradients, factor, m, s, rates[0], limit)
        else:
            _update_slots(update, columns, rates)
        if half:
            torch._foreach_copy_(columns.half, columns.x)
    return True


def _refresh(masters: list[Tensor], halves: list[Tensor]) -> None:
    """Copy into `masters` the entries of `halves` that other code has changed."""
    kept, now = _flatten_dense_tensors(masters), _flatten_dense_tensors(halves)
    current = torch.where(kept.to(now.dtype) == now, kept, now)
    torch._foreach_copy_(masters, _unflatten_dense_tensors(current, masters))


def _descend(
    x: list[Tensor], directions: list[Tensor], factors: list[Any], rates: list[float]
) -> None:
    """x -= rate * factor * direction."""
    if isinstance(factors[0], Tensor):
        torch._foreach_addcmul_(x, directions, factors, [-rate for rate in rates])
        return
    alphas = [-rate * factor for rate, factor in zip(rates, factors, strict=True)]
    if len(set(alphas)) == 1:
        torch._foreach_add_(x, directions, alpha=alphas[0])
    elif x[0].is_cpu:
        for weights, direction, alpha in zip(x, directions, alphas, strict=True):
            weights.add_(direction, alpha=alpha)
    else:
        torch._foreach_add_(x, torch._foreach_mul(directions, alphas))


def _update_slots(update: FusedUpdate, columns: Columns, rates: list[float]) -> None:
    x, g, m, s, *_ = columns
    c = _clipped(update, g, columns.factor)
    epsilon = host.number(update.epsilon)
    if update.is_adam and epsilon:
        _adam(update, x, c, m, s, rates[0], epsilon)
        return

    if has_momentum := m[0] is not None:
        torch._foreach_lerp_(m, c, 1 - update.beta_1)
    else:
        m = list(c)
    if s[0] is None:
        _descend(x, m, [1.0] * len(x), rates)
        return
    weight, floor = map(host.number, (update.weight, update.floor))
    if update.delayed:
        b = torch._foreach_add(s, floor)
    if update.forget:
        torch._foreach_add_(s, s, alpha=-update.forget)
    torch._foreach_addcmul_(s, c, c, weight)
    if not update.delayed:
        b = torch._foreach_add(s, floor)
    torch._foreach_sqrt_(b)
    if epsilon:
        torch._foreach_add_(b, epsilon)
    if update.step_bound is not None:
        bound = host.number(update.step_bound)
        cut = torch._foreach_clamp_max(m, torch._foreach_mul(b, bound))
        torch._foreach_clamp_min_(cut, torch._foreach_mul(b, -bound))
        if has_momentum:
            torch._foreach_copy_(m, cut)
        m = cut
    if not (epsilon or floor):
        # Where b is 0, so is the step. No other root is as small as `tiny`.
        m = torch._foreach_mul(m, torch._foreach_sign(b))
        torch._foreach_clamp_min_(b, torch.finfo(x[0].dtype).tiny)
    torch._foreach_addcdiv_(x, m, b, -rates[0])


def _adam(
    update: FusedUpdate, x: Any, c: Any, m: Any, s: Any, rate: float, epsilon: float
) -> None:
    # `rate` has the bias correction in it; a late step number turns PyTorch's off.
    late = [torch.full((), 1e30, dtype=torch.float32, device=x[0].device)] * len(x)
    torch._fused_adam_(
        *(x, c, m, s, [], late),
        lr=rate,
        beta1=update.beta_1,
        beta2=1 - update.forget,
        weight_decay=0.0,
        eps=epsilon,
        amsgrad=False,
        maximize=False,
    )


def _clipped(update: FusedUpdate, g: list[Tensor], factors: list[Any]) -> list[Tensor]:
    c, bound = _scaled(g, factors), update.scaling.bound
    return c if bound is None else clamped(c, host.number(bound))


def _common_factor(update: FusedUpdate, factors: list[Any]) -> tuple[float, list[Any]]:
    """Split off any one factor that clips all gradients. It then costs no pass."""
    are_numbers = not any(isinstance(factor, Tensor) for factor in factors)
    if are_numbers and len(set(factors)) == 1 and update.scaling.bound is None:
        return factors[0], [1.0] * len(factors)
    return 1.0, factors


def _clipped_rows(
    update: FusedUpdate, g: list[Tensor], factors: list[Any], height: int, cut: slice
) -> list[Tensor]:
    # Factors by unit run along the last axis, which a row can hold several times.
    rows = [each.view(height, -1, each.shape[-1])[cut] for each in g]
    return [c.flatten(1) for c in _clipped(update, rows, factors)]


def _scaled(gradients: list[Tensor], factors: list[Any]) -> list[Tensor]:
    """Return the products. The caller's gradients are never written to."""
    if all(map(is_one, factors)):
        return gradients
    if not gradients[0].is_cpu:
        return multiplied(gradients, factors)
    free, products = scratch("clipped", gradients[0].dtype, _CPU_LARGE_PIECE), []
    for g, f in zip(gradients, factors, strict=True):
        if is_one(f):
            products.append(g)
        elif g.numel() > len(free):
            products.append(g * f)
        else:
            products.append(torch.mul(g, f, out=free[: g.numel()].view_as(g)))
            free = free[g.numel() :]
    return products
