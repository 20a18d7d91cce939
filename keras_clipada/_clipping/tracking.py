"""The arithmetic of the levels that follow the gradient norm.

Each function returns the level for this norm, and the state after it. A norm is a
scalar, or a vector with one entry a variable.
"""

import math
from collections.abc import Sequence

from keras_clipada._backends import ops
from keras_clipada._clipping import sample
from keras_clipada._types import Shape, Tensor

QUANTILE_STATE: tuple[Shape, ...] = ((), ())
AUTO_STATE: tuple[Shape, ...] = (*QUANTILE_STATE, (), (), (), (sample.SIZE,))

# The level starts from the smallest of this many norms, so no single spike sets it.
_FIRST_NORMS = 3
_SLOWEST_PACE = 0.05

# The constants of "auto" were chosen with `benchmarks/levels.py`.
_MEMORY = 300
_THRESHOLD = 3.0
# One cut counts for at most this many levels, and is no evidence by itself.
_LARGEST_CUT = 2.0
_PRIOR_CUTS = 2.0
_RISE, _FALL, _HIGHEST = 0.004, -0.001, math.log(32)


def quantile(
    state: Sequence[Tensor], norm: Tensor, share: float, factor: float
) -> tuple[Tensor, list[Tensor]]:
    """Follow the rule in the docstring of `QuantileClipLevel(share, factor)`."""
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


def auto(
    state: Sequence[Tensor], norm: Tensor, direction: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Follow the median norm, and raise it for as long as clipping is biased.

    What clipping cuts from symmetric noise cancels over time, so a low level is free.
    What it cuts from skewed noise adds up, and shifts the answer. So this keeps a
    decaying sum of the cut-off parts, at a sample of entries, and compares its square
    with the sum of their squares, which is what chance alone would give. `direction`
    is that sample of g / |g|.
    """
    count, estimate, boost, mass, chance, drift = state
    median, tracked = quantile([count, estimate], norm, 0.5, 1.0)
    level = median * ops.exp(boost)

    excess = ops.clip(norm / level - 1, 0.0, _LARGEST_CUT)
    cut = ops.where(count < _FIRST_NORMS, 0.0, excess)
    share = ops.row_totals(direction * direction)
    keep = 1 - 1 / _MEMORY
    new_drift = keep * drift + cut[..., None] * direction
    new_chance = keep**2 * chance + cut * cut * share
    new_mass = mass + (share - mass) / ops.minimum(count + 1, _MEMORY)
    bar = _THRESHOLD * (new_chance + _PRIOR_CUTS * new_mass)
    is_biased = ops.row_totals(new_drift * new_drift) > bar
    moved = ops.where(is_biased, boost + _RISE, boost + _FALL)

    is_seen = norm > 0
    return level, [
        *tracked,
        ops.where(is_seen, ops.clip(moved, 0.0, _HIGHEST), boost),
        ops.where(is_seen, new_mass, mass),
        ops.where(is_seen, new_chance, chance),
        ops.where(is_seen[..., None], new_drift, drift),
    ]
