"""A fixed sample of a gradient's entries: a cheap view of its direction."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

from keras_clipada._backends import lists, ops
from keras_clipada._clipping.norms import Norms
from keras_clipada._types import ClipMode, Tensor

SIZE = 22


class Sample:
    """Up to `size` entries for each norm that `mode` takes, the same at every step."""

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], mode: ClipMode, size: int = SIZE
    ) -> None:
        sizes = [math.prod(shape) for shape in shapes]
        self._is_global, self._size = mode == "global", size
        counts = _share(sizes) if self._is_global else [min(n, size) for n in sizes]
        self._shapes, self.counts = shapes, tuple(counts)
        self._positions = list(map(_spread, sizes, counts))

    def entries(self, values: Sequence[Tensor | None], dtype: str) -> Tensor:
        """Return the sampled entries, filled up with zeros: a row for each norm."""
        each = zip(values, self._shapes, self._positions, strict=True)
        wanted = [(x, shape, at) for x, shape, at in each if x is not None and at]
        picked = ops.concatenate([ops.cast([0.0], dtype), *lists.pick(wanted, dtype)])
        are_present = tuple(x is not None for x in values)
        layout = _layout(self.counts, are_present, self._is_global, self._size)
        rows = () if self._is_global else (len(values),)
        entries = ops.pick(picked, tuple(picked.shape), layout)
        return ops.reshape(entries, (*rows, self._size))

    def direction(self, gradients: Sequence[Tensor | None], norms: Norms) -> Tensor:
        """Return the sampled entries of g / |g|."""
        entries, scaled = self.entries(gradients, norms.dtype), norms.scaled[..., None]
        return ops.where(scaled > 0, entries * norms.scale[..., None] / scaled, 0.0)


@lru_cache(maxsize=16)
def _layout(
    counts: tuple[int, ...], are_present: tuple[bool, ...], is_global: bool, size: int
) -> tuple[int, ...]:
    """Number the picked entries from 1, with 0 in the places that have none."""
    numbers, layout = itertools.count(1), list[int]()
    for count, is_present in zip(counts, are_present, strict=True):
        layout += [next(numbers) if is_present else 0 for _ in range(count)]
        layout += [] if is_global else [0] * (size - count)
    return (*layout, *[0] * (size - len(layout)))


def _share(sizes: list[int]) -> list[int]:
    """Share `SIZE` entries evenly among variables from all over the model."""
    chosen = sorted({i * len(sizes) // SIZE for i in range(SIZE) if sizes})
    counts, left = [0] * len(sizes), SIZE
    for served, index in enumerate(sorted(chosen, key=sizes.__getitem__)):
        counts[index] = min(sizes[index], left // (len(chosen) - served))
        left -= counts[index]
    return counts


def _spread(size: int, count: int) -> tuple[int, ...]:
    # Equal gaps could put all the entries of a matrix in one column.
    return tuple(i * size // count + i * 7919 % (size // count) for i in range(count))
