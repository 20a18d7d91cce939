"""The arithmetic of `QuantileClipLevel`.

A norm is a scalar, or a vector with one entry a variable.
"""

from collections.abc import Sequence

from keras_clipada._backends import ops
from keras_clipada._types import Shape, Tensor

SHAPES: tuple[Shape, ...] = ((), ())

# The level starts from the smallest of this many norms, so no single spike sets it.
_FIRST_NORMS = 3
_SLOWEST_PACE = 0.05


def follow(
    state: Sequence[Tensor], norm: Tensor, share: float, factor: float
) -> tuple[Tensor, list[Tensor]]:
    """Return the level of `QuantileClipLevel(share, factor)`, and its next state."""
    count, estimate = state
    t = count + 1
    is_starting = t <= _FIRST_NORMS
    smallest = ops.where(count == 0, norm, ops.minimum(estimate, norm))
    level = factor * ops.where(is_starting, smallest, estimate)
    level = ops.where(t < _FIRST_NORMS, 0.0, level)

    pace = ops.maximum(1 / ops.sqrt(t), _SLOWEST_PACE)
    move = ops.where(norm <= estimate, pace * (share - 1), pace * share)
    tracked = ops.where(is_starting, smallest, estimate * ops.exp(move))
    is_seen = norm > 0
    return level, [
        ops.where(is_seen, t, count),
        ops.where(is_seen, tracked, estimate),
    ]
