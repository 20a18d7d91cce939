"""The update with a factored S on PyTorch, for variables of one shape at a time.

They are stacked, so an accelerator launches no more kernels for many than for one. A
large variable is cut by its rows, so that no temporary is as large as it is.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keras_clipada._backends.protocols.fused import FusedUpdate
from keras_clipada._backends.torch import host


def step(
    update: FusedUpdate,
    x: list[Tensor],
    clipped: Callable[[slice], list[Tensor]],
    m: list[Any],
    s: list[tuple[Tensor, Tensor]],
    rate: float,
    limit: int,
) -> None:
    """Update in pieces of `limit` entries. `clipped` gives rows of the gradients."""
    rows, columns = (
        [factor.view(-1) for factor in each] for each in zip(*s, strict=True)
    )
    height, width = len(rows[0]), len(columns[0])
    size = max(limit // width, 1)
    cuts = [slice(start, start + size) for start in range(0, height, size)]
    weight, floor, epsilon = map(
        host.number, (update.weight, update.floor, update.epsilon)
    )
    bound = host.number(update.step_bound)

    def cut_from(tensors: list[Tensor], cut: slice) -> list[Tensor]:
        return [t.view(height, width)[cut] for t in tensors]

    def margins(c: Tensor) -> tuple[Tensor, Tensor]:
        squares = c * c
        return squares.sum(2), squares.sum(1)

    def store(sums: list[tuple[Tensor, Tensor]]) -> None:
        of_rows, of_columns = zip(*sums, strict=True)
        if update.forget:
            torch._foreach_add_(rows + columns, rows + columns, alpha=-update.forget)
        torch._foreach_add_(rows, torch.cat(of_rows, 1).unbind(), alpha=weight / width)
        totals = torch.stack(of_columns).sum(0).unbind()
        torch._foreach_add_(columns, totals, alpha=weight / height)

    if not update.delayed:
        store([margins(_stacked(clipped(cut))) for cut in cuts])
    limits = torch.finfo(x[0].dtype)
    r, k = (_stacked(each).clamp_max(limits.max / 2) for each in (rows, columns))
    k /= (k / width).sum(1, keepdim=True).clamp_min_(limits.tiny)
    r, k, sums = r[:, :, None], k[:, None, :], []
    for cut in cuts:
        c = _stacked(clipped(cut))
        if update.delayed:
            sums.append(margins(c))
        b = (r[:, cut] * k).add_(floor).sqrt_().add_(epsilon)
        if m[0] is not None:
            c = _stacked(cut_from(m, cut)).lerp(c, 1 - update.beta_1)
            c.clamp_(b * -bound, b * bound)
            torch._foreach_copy_(cut_from(m, cut), c.unbind())
        ratio = torch.div(c, b, out=b) if floor or epsilon else (c / b).where(b > 0, 0)
        steps = ratio.clamp_(-bound, bound).unbind()
        torch._foreach_add_(cut_from(x, cut), steps, alpha=-rate)
    if update.delayed:
        store(sums)


def _stacked(tensors: list[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)
