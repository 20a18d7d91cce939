"""What one norm covers in each `clip_mode`.

A unit is one index of a variable's last axis: a neuron's weights, or a filter. The
units of all variables are handled as one vector, in build order.
"""

import math

from keras_clipada._backends import ops
from keras_clipada._types import ClipMode, Gradients, Shape, Tensor


def width(shape: Shape) -> int:
    """Return the number of units. A vector or a scalar is one."""
    return shape[-1] if len(shape) > 1 else 1


def norm_count(shapes: list[Shape], mode: ClipMode) -> int:
    """Return how many norms `mode` takes of variables with these shapes."""
    if mode == "coordinate":
        return sum(map(math.prod, shapes))
    if mode == "unit":
        return sum(map(width, shapes))
    return len(shapes) if mode == "variable" else 1


def squares(values: Gradients) -> Gradients:
    """Return for each variable the squared norms of its units."""
    return [None if x is None else _unit_squares(x) for x in values]


def _unit_squares(x: Tensor) -> Tensor:
    if width(x.shape) == 1:
        return ops.reshape(ops.sum_of_squares(x), (1,))
    return ops.column_squares(x)


def join(parts: Gradients) -> Tensor:
    return ops.concatenate([part for part in parts if part is not None])


def split(joined: Tensor, values: Gradients) -> Gradients:
    """Undo `join`, in shapes that broadcast against `values`."""
    parts = iter(ops.split(joined, [width(x.shape) for x in values if x is not None]))
    return [
        None if x is None else next(parts) if len(x.shape) else next(parts)[0]
        for x in values
    ]


def sums(parts: Gradients, dtype: str) -> Tensor:
    """Return a vector of each variable's sum over its units."""
    zero = ops.cast(0.0, dtype)
    # Without `abs`, XLA turns this sum of sums into a second pass over the gradient.
    return ops.stack([zero if p is None else ops.sum(abs(p)) for p in parts])
