"""A fused update as lists that have an entry for each variable, and their batches.

On an accelerator, a step takes as long as Python needs to go through the variables. So
each list is handled whole, and the batches are worked out once.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple, Self

from torch import Tensor

from keras_clipada._backends.protocols.fused import FusedUpdate
from keras_clipada._backends.torch import host
from keras_clipada._backends.torch.pieces import any_sharded, batches
from keras_clipada._keras.internals import held_values


class Kind(NamedTuple):
    """What a batch must share: a rate, a type, and the sizes of any factors."""

    multiplier: float
    half: str
    matrix: tuple[int, ...]


class Columns(NamedTuple):
    """The tensors and numbers of an update, as lists with an entry for each variable.

    A half-precision variable is in `half`, with its float32 copy in `x`.
    """

    x: list[Any]
    g: list[Any]
    m: list[Any]
    s: list[Any]
    half: list[Any]
    factor: list[Any]
    rate: list[float]
    decayed: list[bool]
    multiplier: list[float]

    @classmethod
    def of(cls, update: FusedUpdate) -> Self:
        """Return the entries of the variables that have a gradient."""
        count, scaling = len(update.variables), update.scaling
        factors: Any = [1.0] * count if scaling.factor is None else scaling.factor
        if isinstance(factors, Tensor):
            factors = host.per_variable(factors, count)
        gradients: list[Any] = scaling.gradients
        rate = host.number(update.rate)
        pairs = list(
            zip(held_values(update.variables), held_values(update.masters), strict=True)
        )
        every = cls(
            [x if master is None else master for x, master in pairs],
            [None if g is None else g.contiguous() for g in gradients],
            held_values(update.momentums),
            held_values(update.accumulators),
            [None if master is None else x for x, master in pairs],
            factors,
            [rate * each for each in host.per_variable(update.step_factor, count)],
            list(update.decayed),
            list(update.multipliers),
        )
        present = [i for i, g in enumerate(every.g) if g is not None]
        return every if len(present) == count else every._take(present)

    def are_usual(self) -> bool:
        """Say whether all weights are dense, unsharded and like their gradients."""
        weights = [*self.x, *(x for x in self.half if x is not None)]
        return (
            not any_sharded(weights)
            and all(map(Tensor.is_contiguous, weights))
            and [x.shape for x in self.x] == [g.shape for g in self.g]
            and [x.dtype for x in self.x] == [g.dtype for g in self.g]
        )

    def in_batches(self, limit: int) -> Iterator[tuple[Kind, Self]]:
        """Yield batches of up to `limit` entries. Factored variables stay whole."""
        sizes = tuple(map(Tensor.numel, self.x))
        cut = self
        if max(sizes) > limit:
            cut = self._cut(limit)
            sizes = tuple(map(Tensor.numel, cut.x))
        kinds = zip(
            cut.multiplier,
            ["" if x is None else str(x.dtype) for x in cut.half],
            [tuple(map(Tensor.numel, s)) if type(s) is tuple else () for s in cut.s],
            strict=True,
        )
        for kind, indices in _batched(tuple(kinds), sizes, limit):
            yield kind, cut._take(indices)

    def _take(self, indices: Sequence[int]) -> Self:
        columns: list[Any] = [[column[i] for i in indices] for column in self]
        return type(self)(*columns)

    def _cut(self, limit: int) -> Self:
        rows = zip(*self, strict=True)
        pieces = (piece for row in rows for piece in _pieces(row, limit))
        return type(self)(*map(list, zip(*pieces, strict=True)))


_TENSORS = Columns._fields.index("factor")


def _pieces(row: tuple[Any, ...], limit: int) -> list[tuple[Any, ...]]:
    x, _, _, s, _, factor, *_ = row
    if x.numel() <= limit or isinstance(s, tuple):
        return [row]
    # Factors along the last axis need whole rows.
    width = factor.numel() if isinstance(factor, Tensor) else 1
    shape, height = (-1, width) if width > 1 else (-1,), max(limit // width, 1)
    count = -(-x.numel() // (height * width))
    parts = [
        [None] * count if t is None else t.view(shape).split(height)
        for t in row[:_TENSORS]
    ]
    return [tensors + row[_TENSORS:] for tensors in zip(*parts, strict=True)]


@lru_cache(maxsize=16)
def _batched(
    kinds: tuple[Any, ...], sizes: tuple[int, ...], limit: int
) -> list[tuple[Kind, list[int]]]:
    order = sorted(range(len(kinds)), key=kinds.__getitem__)
    return [
        (Kind(*kind), batch)
        for kind, alike in groupby(order, kinds.__getitem__)
        for batch in batches(alike, limit, sizes.__getitem__)
    ]
