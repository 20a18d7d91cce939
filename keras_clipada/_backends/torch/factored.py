"""The update with a factored S on PyTorch, for variables of one shape at a time.

They are stacked, so an accelerator launches no more kernels for many than for one. A
large variable is cut by its rows, so that no temporary is as large as it is.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keras_clipada._backends.protocols.fused import FusedUpdate
from keras_clipada._backends.torch import host
from keras_clipada._backends.torch.pieces import scratch

# A CPU sums the columns of this many bands of rows apart.
_BANDS = 16


def step(
    update: FusedUpdate,
    x: list[Tensor],
    gradients: Callable[[slice], list[Tensor]],
    factor: float,
    m: list[Any],
    s: list[tuple[Tensor, Tensor]],
    rate: float,
    limit: int,
) -> None:
    """Update in pieces of `limit` entries.

    `gradients` gives rows, which are clipped once they are multiplied by `factor`.
    """
    rows, columns = (
        [factor.view(-1) for factor in each] for each in zip(*s, strict=True)
    )
    height, width = len(rows[0]), len(columns[0])
    most = max(limit // width, 1)
    size = most - most % _BANDS or most
    cuts = [slice(start, start + size) for start in range(0, height, size)]
    weight, bound = map(host.number, (update.weight, update.step_bound))

    def cut_from(tensors: list[Tensor], cut: slice) -> list[Tensor]:
        return [t.view(height, width)[cut] for t in tensors]

    def room_like(g: Tensor) -> Tensor | None:
        """Return room for the squares or the divisors, which are not needed at once."""
        if not g.is_cpu or g.numel() > limit:
            return None
        return scratch("factored", g.dtype, limit)[: g.numel()].view_as(g)

    def margins(g: Tensor) -> tuple[Tensor, Tensor]:
        squares = torch.mul(g, g, out=room_like(g))
        return squares.sum(2), _column_sums(squares)

    def store(sums: list[tuple[Tensor, Tensor]]) -> None:
        of_rows, of_columns = zip(*sums, strict=True)
        if update.forget:
            torch._foreach_add_(rows + columns, rows + columns, alpha=-update.forget)
        for slots, totals, count in (
            (rows, torch.cat(of_rows, 1), width),
            (columns, torch.stack(of_columns).sum(0), height),
        ):
            # The square of the factor may not fit the type.
            totals.mul_(factor).mul_(factor)
            torch._foreach_add_(slots, totals.unbind(), alpha=weight / count)

    if not update.delayed:
        store([margins(_stacked(gradients(cut))) for cut in cuts])
    divisors, sums = _Divisors(update, rows, columns), []
    for cut in cuts:
        g = _stacked(gradients(cut))
        if update.delayed:
            sums.append(margins(g))
        if m[0] is None:
            ratio = divisors.divide_rows(g, factor, cut, room_like(g))
        else:
            b = divisors.of_rows(cut, room_like(g))
            c = _stacked(cut_from(m, cut)).lerp(g * factor, 1 - update.beta_1)
            c.clamp_(b * -bound, b * bound)
            torch._foreach_copy_(cut_from(m, cut), c.unbind())
            ratio = divisors.divide(c, 1.0, b)
        steps = ratio.clamp_(-bound, bound).unbind()
        torch._foreach_add_(cut_from(x, cut), steps, alpha=-rate)
    if update.delayed:
        store(sums)


class _Divisors:
    """sqrt(floor + S) + epsilon for stacked variables, in few passes."""

    def __init__(
        self, update: FusedUpdate, rows: list[Tensor], columns: list[Tensor]
    ) -> None:
        self._floor, self._epsilon = map(host.number, (update.floor, update.epsilon))
        limits = torch.finfo(rows[0].dtype)
        if self._epsilon <= limits.eps * math.sqrt(self._floor):
            # It is below the rounding of any divisor, as with AdaGrad's defaults.
            self._epsilon = 0.0
        r, k = (_stacked(each).clamp_max(limits.max / 2) for each in (rows, columns))
        k /= (k / k.shape[1]).sum(1, keepdim=True).clamp_min_(limits.tiny)
        if not self._floor:
            # The root of S is then the product of its factors' roots.
            r, k = r.sqrt_(), k.sqrt_()
        self._r, self._k = r[:, :, None], k[:, None, :]
        # A CPU's vector code takes only one operand that is constant along a row.
        self._offset = torch.full_like(self._k, self._floor or self._epsilon)
        self._zero = k.new_zeros(())

    def of_rows(self, cut: slice, out: Tensor | None) -> Tensor:
        b = self._products(cut, out)
        if self._floor:
            b.sqrt_()
        return b.add_(self._epsilon) if self._floor and self._epsilon else b

    def divide_rows(
        self, x: Tensor, factor: float, cut: slice, out: Tensor | None
    ) -> Tensor:
        """Do `of_rows` and `divide`, in less time if there is no epsilon to add."""
        if self._epsilon or not self._floor:
            return self.divide(x, factor, self.of_rows(cut, out))
        inverse = self._products(cut, out).rsqrt_()
        return torch.addcmul(self._zero, x, inverse, value=factor, out=inverse)

    def divide(self, x: Tensor, factor: float, b: Tensor) -> Tensor:
        """Return factor * x / b, or 0 where b is 0. This may overwrite `b`."""
        if self._floor or self._epsilon:
            return torch.addcdiv(self._zero, x, b, value=factor, out=b)
        return (x * factor / b).where(b > 0, 0)

    def _products(self, cut: slice, out: Tensor | None) -> Tensor:
        return torch.addcmul(self._offset, self._r[:, cut], self._k, out=out)


def _column_sums(x: Tensor) -> Tensor:
    if x.is_cpu and len(x) == 1:
        # Each thread then keeps to the rows in its own cache. To share out the columns
        # instead can take five times as long.
        x = x.unflatten(1, (math.gcd(x.shape[1], _BANDS), -1)).sum(2)
    return x.sum(1)


def _stacked(tensors: list[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)
