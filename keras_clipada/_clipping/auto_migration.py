"""Converts an older state of `"auto"`, so that the next step is much as it would be.

This runs inside the step, the only place that every way to load a state leads to. A new
state is all zeros, and is converted as format 1. A branch around this would take longer
to compile, and save next to no time. `auto_state.py` has the layouts.
"""

from collections.abc import Sequence

from keras_clipada._backends import ops
from keras_clipada._clipping import auto, auto_state
from keras_clipada._clipping.auto_state import (
    APART,
    FIRST_NORMS,
    MERGED,
    SCALED_TOGETHER,
    AutoState,
)
from keras_clipada._clipping.bias import Evidence
from keras_clipada._types import Tensor

_SECOND = -2.0
# Format 2 lowered a level by this power of its norm's recent fall, beyond the first.
_FALL_POWER, _FREE_FALL = 6.0, 0.7
_TINY = 1e-30


def is_old(stored: Sequence[Tensor], merges: bool) -> Tensor:
    """Say which rows `upgrade` would change."""
    return stored[3] > (MERGED if merges else APART)


def upgrade(
    stored: Sequence[Tensor], ceiling: float | None, merges: bool
) -> Sequence[Tensor]:
    """Return the state in format 3.

    `ceiling` is the rule's. `merges` says that all rows follow the global norm.
    """
    old, fall = _read(stored)
    level, gain, size = _last_clipping(old, fall, ceiling)
    zero, seen = 0 * old.seen, ops.max(old.seen)
    typical = ops.minimum(level, old.median)
    if merges:
        # One factor now serves all, so the variable that was cut most sets it.
        cut = ops.max(old.median / ops.maximum(typical, _TINY))
        level, median = map(_root_sum_of_squares, (level, old.median))
        typical = median / ops.maximum(cut, 1.0)
        recent = 0 * old.recent + median
        old = old._replace(seen=zero + seen, median=zero + median, recent=recent)
        mark = zero + MERGED
    else:
        mark = ops.where(seen < FIRST_NORMS, zero + APART, SCALED_TOGETHER)
    base = auto.base_level(old.median)
    new = old._replace(
        # These two keep the level and the factor. The rule then moves them slowly.
        boost=ops.log(ops.where(level > 0, level, base) / base),
        ceiling=zero + ops.maximum(gain * ops.max(typical), size),
        # The test for bias starts again, since it samples other entries.
        evidence=Evidence(0 * old.evidence.drift, zero, zero, zero, zero, zero),
        mark=mark,
    )
    return auto_state.choose(is_old(stored, merges), auto_state.pack(new), stored)


def _read(stored: Sequence[Tensor]) -> tuple[AutoState, Tensor]:
    """Unpack a state of any format. Also return format 2's fall, or else 0."""
    state = auto_state.unpack(stored)
    is_first = state.mark >= 0
    median = ops.where(state.seen < FIRST_NORMS, 0.0, state.median)
    old = state._replace(
        median=median,
        recent=ops.where(is_first[..., None], state.median[..., None], state.recent),
        # Format 1 handed on gradients in their own units.
        ceiling=ops.where(is_first, median, state.ceiling),
    )
    return old, ops.where(state.mark == _SECOND, state.evidence.far, 0.0)


def _last_clipping(
    old: AutoState, fall: Tensor, ceiling: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return an old format's last levels, its gain and its ceiling."""
    base, size = old.median, ops.maximum(ops.max(old.ceiling), ceiling or 1.0)
    if ceiling is not None:
        lowered = base * ops.exp(-_FALL_POWER * ops.maximum(fall - _FREE_FALL, 0.0))
        base = ops.maximum(lowered, ops.minimum(base, size))
    gain = size / ops.maximum(ops.max(base), size)
    return base * ops.exp(old.boost), gain, size


def _root_sum_of_squares(norms: Tensor) -> Tensor:
    top = ops.maximum(ops.max(norms), _TINY)
    return top * ops.sqrt(ops.sum((norms / top) ** 2))
