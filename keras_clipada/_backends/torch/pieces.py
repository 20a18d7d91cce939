"""How PyTorch's tensors are cut up, grouped and shared among devices, and their sums.

On a CPU, large tensors are cut into pieces that fit the cache. A chain of operations
on a piece then costs one pass over memory, and temporaries stay small.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

CPU_PIECE = 2**18
# On an accelerator, a batch only bounds the memory of temporaries.
ACCELERATOR_BATCH = 2**25
# The norms of rows of this length are the fastest way to that of a large tensor.
_ROW = 2**10

_Item = TypeVar("_Item")


def is_sharded(x: Any) -> bool:
    """Say whether `x` is a `DTensor`. Importing that class would take a second."""
    return hasattr(x, "full_tensor")


def any_sharded(values: Iterable[Any]) -> bool:
    return any(map(is_sharded, set(map(type, values))))


def gathered(x: Any) -> Tensor:
    """Return a plain tensor, which is the same in every process."""
    return x.full_tensor() if is_sharded(x) else x


def batches(
    items: Iterable[_Item], limit: int, size: Callable[[_Item], int] = Tensor.numel
) -> Iterator[list[_Item]]:
    """Group neighbours, up to `limit` entries. A larger item is a batch by itself."""
    batch, total = list[_Item](), 0
    for item in items:
        if batch and total + size(item) > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch


def replaced(
    values: Sequence[Any], indices: list[int], kernel: Callable[[list[Any]], Any]
) -> list[Any]:
    """Return `values`, with those at `indices` put through a kernel for lists."""
    results = kernel([values[i] for i in indices]) if indices else ()
    new = dict(zip(indices, results, strict=True))
    return [new.get(i, x) for i, x in enumerate(values)]


def is_one(factor: float | Tensor) -> bool:
    return type(factor) is float and factor == 1


def multiplied(values: Sequence[Any], factors: Sequence[Any]) -> list[Any]:
    """Return the products, from one kernel. A factor of 1 makes no copy."""
    cut = [i for i, x in enumerate(values) if x is not None and not is_one(factors[i])]
    return replaced(
        values, cut, lambda x: torch._foreach_mul(x, [factors[i] for i in cut])
    )


def clamped(tensors: list[Tensor], bound: float) -> list[Tensor]:
    """Return copies in which no entry's size is above `bound`."""
    copies = torch._foreach_clamp_max(tensors, bound)
    torch._foreach_clamp_min_(copies, -bound)
    return list(copies)


def scratch(use: str, dtype: torch.dtype, size: int) -> Tensor:
    """Return this thread's buffer on the CPU for a temporary.

    It stays in the cache, where a new tensor may need fresh pages from the system.
    """
    return _buffer(use, dtype, size, threading.get_ident())


@lru_cache(maxsize=8)
def _buffer(use: str, dtype: torch.dtype, size: int, thread: int) -> Tensor:
    return torch.empty(size, dtype=dtype, device="cpu")


def sum_of_squares(x: Tensor) -> Tensor:
    if not x.is_cpu or is_sharded(x):
        # CUDA's dot product refuses more than 2^31 entries.
        return gathered(torch.linalg.vector_norm(x)).square()
    flat = x.reshape(-1)
    if flat.numel() <= CPU_PIECE:
        return torch.dot(flat, flat)
    # A dot product adds in sequence: over 23M entries it can be 0.6% off.
    rows = flat.unfold(0, _ROW, _ROW)
    total = sum_of_squares(torch.linalg.vector_norm(rows, dim=1))
    rest = flat[rows.numel() :]
    return total + torch.dot(rest, rest) if len(rest) else total


def column_squares(x: Tensor, axes: int) -> Tensor:
    if axes == x.ndim:
        return gathered(x.square())
    if x.numel() <= CPU_PIECE or not x.is_cpu or is_sharded(x):
        return gathered(x.square().sum(tuple(range(x.ndim - axes))))
    table = x.flatten(0, -axes - 1)
    first, *rest = table.split(max(CPU_PIECE // table[0].numel(), 1))
    sums = first.square()
    for piece in rest:
        sums[: len(piece)].addcmul_(piece, piece)
    return sums.sum(0)
