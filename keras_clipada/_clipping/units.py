"""Units, whose norms `clip_mode="unit"` clips.

A unit is a neuron's weights, or a filter. The units of all variables are handled as one
vector, in build order.
"""

import math
from collections.abc import Sequence

from keras_clipada._backends import ops, rows
from keras_clipada._types import Gradients, Shape, Tensor


class Units:
    """The units of some variables: each index of `axes`, which count from the end.

    A vector or a scalar is one unit.
    """

    def __init__(self, shapes: Sequence[Shape], axes: Sequence[Sequence[int]]) -> None:
        # Each has an entry for each unit, and broadcasts against its variable.
        self._shapes = list(map(_shape_of_units, shapes, axes))

    def sizes(self, values: Gradients) -> list[int]:
        """Return the number of units of each variable that has a value."""
        pairs = zip(values, self._shapes, strict=True)
        return [math.prod(shape) for x, shape in pairs if x is not None]

    def squares(self, values: Gradients) -> Gradients:
        """Return for each variable the squared norms of its units, as a vector."""
        pairs = zip(values, self._shapes, strict=True)
        return [None if x is None else _unit_squares(x, shape) for x, shape in pairs]

    def split(self, joined: Tensor, values: Gradients) -> Gradients:
        """Undo `join`, in shapes that broadcast against `values`."""
        parts = iter(ops.split(joined, self.sizes(values)))
        pairs = zip(values, self._shapes, strict=True)
        return [None if x is None else _shaped(next(parts), s) for x, s in pairs]


def _shape_of_units(shape: Shape, axes: Sequence[int]) -> Shape:
    if len(shape) < 2:
        return (1,) * len(shape)
    last_axes = range(min(axes, default=-1), 0)
    return tuple(shape[axis] if axis in axes else 1 for axis in last_axes)


def _unit_squares(x: Tensor, shape: Shape) -> Tensor:
    if math.prod(shape) == 1:
        return ops.reshape(ops.sum_of_squares(x), (1,))
    within = [axis for axis, size in enumerate(shape) if size == 1]
    squares = rows.sum(ops.column_squares(x, len(shape)), within)
    return _shaped(squares, (math.prod(shape),))


def _shaped(x: Tensor, shape: Shape) -> Tensor:
    return x if tuple(x.shape) == shape else ops.reshape(x, shape)


def join(parts: Gradients) -> Tensor:
    return ops.concatenate([part for part in parts if part is not None])


def sums(parts: Gradients, dtype: str) -> Tensor:
    """Return a vector of each variable's sum over its units."""
    zero = ops.cast(0.0, dtype)
    # Without `abs`, XLA turns this sum of sums into a second pass over the gradient.
    return ops.stack([zero if p is None else ops.sum(abs(p)) for p in parts])
