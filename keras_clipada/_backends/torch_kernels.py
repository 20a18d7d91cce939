"""In-place PyTorch kernels. `tests/test_contract.py` holds them to the paper's rule.

On a CPU, large tensors are cut into pieces that fit the cache. A chain of operations
on a piece then costs one pass over memory, and temporaries stay small.
"""

import threading
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keras_clipada._backends.fused import FusedUpdate

_CPU_PIECE = 2**18
# PyTorch's Adam kernel makes no temporaries, so larger pieces fit.
_CPU_ADAM_PIECE = 2**20
# On an accelerator, a batch only bounds the memory of temporaries.
_ACCELERATOR_BATCH = 2**25


class _Piece(NamedTuple):
    x: Any
    g: Any
    m: Any
    s: Any
    factor: Any
    rate: Any
    decayed: Any
    multiplier: Any


def sum_of_squares(x: Tensor) -> Tensor:
    flat = x.reshape(-1)
    if flat.numel() <= _CPU_PIECE or not flat.is_cpu:
        return torch.dot(flat, flat)
    # A dot product adds in sequence: over 23M entries it can be 0.6% off.
    return torch.stack([torch.dot(p, p) for p in flat.split(_CPU_PIECE)]).sum()


def column_squares(x: Tensor) -> Tensor:
    table = x.reshape(-1, x.shape[-1])
    if table.numel() <= _CPU_PIECE or not table.is_cpu:
        return table.square().sum(0)
    first, *rest = table.split(max(_CPU_PIECE // table.shape[1], 1))
    sums = first.square()
    for piece in rest:
        sums[: len(piece)].addcmul_(piece, piece)
    return sums.sum(0)


def run(update: FusedUpdate) -> bool:
    """Apply `update`, or change nothing and return False if it is an unusual one."""
    count, clip = len(update.variables), update.clip
    divides_by_zero = update.epsilon == 0 and any(
        s is not None for s in update.accumulators
    )
    if divides_by_zero or any(unit != 1 for unit in _numbers(clip.unit)):
        return False
    wholes = [
        _Piece(x.value, g.contiguous(), _value(m), _value(s), *scalars)
        for x, g, m, s, *scalars in zip(
            update.variables,
            clip.gradients,
            update.momentums,
            update.accumulators,
            clip.factor
            if isinstance(clip.factor, list)
            else _numbers(clip.factor, count),
            _numbers(update.rate, count),
            update.decayed,
            update.multipliers,
            strict=True,
        )
        if g is not None
    ]
    if not all(
        p.x.dtype == p.g.dtype and p.x.shape == p.g.shape and p.x.is_contiguous()
        for p in wholes
    ):
        return False

    shrinkage, weight, floor = map(
        float, (update.shrinkage, update.weight, update.floor)
    )
    bound = None if clip.bound is None else float(clip.bound)
    if wholes[0].m is None and wholes[0].s is None and bound is None:
        for p in wholes:
            if p.decayed:
                p.x.mul_(1 - p.multiplier * shrinkage)
            if isinstance(p.factor, Tensor):
                p.x.addcmul_(p.g, p.factor, value=-p.multiplier * p.rate)
            else:
                p.x.add_(p.g, alpha=-p.multiplier * p.rate * p.factor)
        return True
    piece = _CPU_ADAM_PIECE if update.is_adam else _CPU_PIECE
    limit = piece if wholes[0].x.is_cpu else _ACCELERATOR_BATCH
    # A kernel takes one rate, so a batch has one multiplier.
    wholes.sort(key=lambda p: p.multiplier)
    for multiplier, alike in groupby(wholes, lambda p: p.multiplier):
        for batch in _batches(alike, limit):
            if decayed := [p.x for p in batch if p.decayed]:
                torch._foreach_mul_(decayed, 1 - multiplier * shrinkage)
            _update_batch(update, batch, weight, floor, bound)
    return True


def _numbers(x: Tensor | None, count: int = -1) -> list[float]:
    """Return a vector's entries, or a scalar `count` times. None stands for 1."""
    return [1.0] * count if x is None else x.reshape(-1).expand(count).tolist()


def _value(variable: Any) -> Tensor | None:
    return None if variable is None else variable.value


def _batches(wholes: Iterable[_Piece], limit: int) -> Iterator[list[_Piece]]:
    """Cut large tensors and group small ones."""
    batch, size = [], 0
    for whole in wholes:
        for piece in _cut(whole, limit):
            batch.append(piece)
            size += piece.x.numel()
            if size >= limit:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _cut(whole: _Piece, limit: int) -> list[_Piece]:
    if whole.x.numel() <= limit:
        return [whole]
    # Factors along the last axis need whole rows.
    width = whole.factor.numel() if isinstance(whole.factor, Tensor) else 1
    shape, rows = (-1, width) if width > 1 else (-1,), max(limit // width, 1)
    count = -(-whole.x.numel() // (rows * width))
    parts = [
        [None] * count if t is None else t.view(shape).split(rows) for t in whole[:4]
    ]
    return [_Piece._make(tensors + whole[4:]) for tensors in zip(*parts, strict=True)]


def _update_batch(
    update: FusedUpdate,
    batch: list[_Piece],
    weight: float,
    floor: float,
    bound: float | None,
) -> None:
    x, g, m, s, factors, *_ = (list(field) for field in zip(*batch, strict=True))
    rates = [p.multiplier * p.rate for p in batch]
    c = _scaled(g, factors)
    if bound is not None:
        c = torch._foreach_clamp_max(c, bound)
        torch._foreach_clamp_min_(c, -bound)

    if update.is_adam:
        # `rate` has the bias correction in it; a late step number turns PyTorch's off.
        late = [torch.full((), 1e30, dtype=torch.float32, device=x[0].device)] * len(x)
        torch._fused_adam_(
            *(x, c, m, s, [], late),
            lr=rates[0],
            beta1=update.beta_1,
            beta2=1 - update.forget,
            weight_decay=0.0,
            eps=update.epsilon,
            amsgrad=False,
            maximize=False,
        )
        return

    if m[0] is None:
        m = list(c)
    else:
        torch._foreach_lerp_(m, c, 1 - update.beta_1)
    if s[0] is None:
        for weights, direction, rate in zip(x, m, rates, strict=True):
            weights.add_(direction, alpha=-rate)
        return
    if update.delayed:
        b = torch._foreach_add(s, floor)
    if update.forget:
        torch._foreach_add_(s, s, alpha=-update.forget)
    torch._foreach_addcmul_(s, c, c, weight)
    if not update.delayed:
        b = torch._foreach_add(s, floor)
    torch._foreach_sqrt_(b)
    torch._foreach_add_(b, update.epsilon)
    torch._foreach_addcdiv_(x, m, b, -rates[0])


def _scaled(gradients: list[Tensor], factors: list[Any]) -> list[Tensor]:
    """Return the products. The caller's gradients are never written to."""
    is_one = [not isinstance(f, Tensor) and f == 1 for f in factors]
    if all(is_one):
        return gradients
    if not gradients[0].is_cpu:
        return list(torch._foreach_mul(gradients, factors))
    free, products = _scratch(gradients[0].dtype, threading.get_ident()), []
    for g, f, stays in zip(gradients, factors, is_one, strict=True):
        if stays:
            products.append(g)
        elif g.numel() > len(free):
            products.append(g * f)
        else:
            products.append(torch.mul(g, f, out=free[: g.numel()].view_as(g)))
            free = free[g.numel() :]
    return products


@lru_cache(maxsize=4)
def _scratch(dtype: torch.dtype, thread: int) -> Tensor:
    """Return room for a batch. Used again and again, it stays in the cache."""
    return torch.empty(2 * _CPU_ADAM_PIECE, dtype=dtype, device="cpu")
