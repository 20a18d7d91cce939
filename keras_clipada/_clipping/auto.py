"""The rule behind `clip_level="auto"`, which `docs/levels.md` explains.

A norm is a scalar, or a vector with one entry a variable. The constants were chosen
with `benchmarks/networks.py` and `benchmarks/levels.py`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from keras_clipada._backends import ops
from keras_clipada._clipping import auto_state
from keras_clipada._clipping.auto_state import AutoState
from keras_clipada._clipping.norms import Measured
from keras_clipada._clipping.receiver import Receiver, Stride
from keras_clipada._types import ClipMode, Tensor

# The level starts from the median of this many norms, so no single one sets it.
_FIRST_NORMS = 3
_SLOWEST_PACE = 0.05

# A steady fall beyond a factor of about 2 lowers the level by this power of the rest.
_FALL_MEMORY, _FREE_FALL, _FALL_POWER = 300, 0.7, 6.0

# The test for bias looks back over about half the run, and this many steps at most.
_LONGEST_MEMORY = 2000
_THRESHOLD = 1.5
# One cut counts for at most this many levels, and is no evidence by itself.
_LARGEST_CUT = 2.0
_PRIOR_CUTS = 2.0
_RISE, _SINK, _HIGHEST = 0.004, -0.001, math.log(32)

# A step of SGD may always be this long, or this share of the weights' norm.
_SAFE_STEP, _SAFE_SHARE = 0.5, 0.1


class Followed(NamedTuple):
    """What "auto" makes of one norm.

    Attributes:
        usual: The level before it is lowered for the receiver's sake, so it tells what
            a spike is.
        gain: Any factor for all gradients.
        after_spike: Gives the state to store if the update is skipped as a spike.
    """

    level: Tensor
    usual: Tensor
    gain: Tensor | None
    after: list[Tensor]
    after_spike: Callable[[], list[Tensor]]


def follow(
    stored: Sequence[Tensor],
    norm: Tensor,
    direction: Tensor,
    receiver: Receiver,
    dtype: str,
) -> Followed:
    """Take one norm into account. `direction` is a sample of the entries of g / |g|."""
    state = auto_state.unpack(stored)
    # This leaves room for the boost, and keeps 1 / norm a normal number.
    norm = ops.minimum(norm, float(np.finfo(dtype).max) / 1024)
    typical, after = _track(state, norm)
    raised = ops.exp(state.boost)
    usual = typical * raised

    gain = None
    if receiver.ceiling is not None:
        if receiver.is_trained is not None:
            inherits = receiver.is_trained() & (after.seen == _FIRST_NORMS)
            after = after._replace(ceiling=ops.where(inherits, typical, after.ceiling))
        ceiling = ops.maximum(ops.largest(after.ceiling), receiver.ceiling)
        typical, gain = _fit_under(ceiling, typical, state.fall)

    def packed(new: AutoState) -> list[Tensor]:
        is_seen = norm > 0
        *scalars, vector = auto_state.pack(new)
        pairs = zip(scalars, stored, strict=False)
        return [
            *(ops.where(is_seen, now, before) for now, before in pairs),
            ops.where(is_seen[..., None], vector, stored[-1]),
        ]

    tested = _test_for_bias(after, norm / usual - 1, direction)
    # As evidence of bias, skipped spikes would raise the level until they got in.
    return Followed(
        typical * raised, usual, gain, packed(tested), lambda: packed(after)
    )


def shorten(level: Tensor, stride: Stride, mode: ClipMode, dtype: str) -> Tensor:
    """Lower a level, but not below 1, so that one step cannot wreck the weights.

    Without this, a long step raises the norm, which raises the level and the next step.
    """
    rate = ops.cast(stride.rate(), dtype)

    def bounded() -> Tensor:
        weights = Measured(stride.weights(), dtype).norms(mode).value
        longest = ops.maximum(_SAFE_SHARE * weights, _SAFE_STEP)
        return ops.minimum(level, ops.maximum(longest / rate, 1.0))

    # The weights' norm costs a pass, which most steps do not need.
    may_bind = (level > 1) & (rate * level > _SAFE_STEP)
    return ops.cond(ops.some(may_bind), bounded, lambda: level)


def _track(state: AutoState, norm: Tensor) -> tuple[Tensor, AutoState]:
    """Return the typical norm for this step, and the state with this norm in it.

    A running median moves slowly, whatever the size of a norm. It jumps only when all
    the recent norms lie on one side of it, and then to the nearest of them.
    """
    t = state.seen + 1
    recent = ops.concatenate([norm[..., None], state.recent])
    has_begun = t > _FIRST_NORMS
    # At the third norm, this is the median of three.
    first = _within(norm, state.recent[..., : _FIRST_NORMS - 1])
    first = ops.where(t < _FIRST_NORMS, 0.0, first)
    typical = ops.where(has_begun, _within(state.typical, recent), first)

    pace = ops.maximum(1 / ops.sqrt(t), _SLOWEST_PACE) / 2
    move = ops.where(has_begun, ops.where(norm > typical, pace, -pace), 0.0)
    return typical, state._replace(
        seen=t,
        typical=typical * ops.exp(move),
        recent=recent[..., :-1],
        fall=state.fall * (1 - 1 / _FALL_MEMORY) - move,
    )


def _fit_under(ceiling: Tensor, typical: Tensor, fall: Tensor) -> tuple[Tensor, Tensor]:
    """Return the norm to clip at, and the factor that brings it down to `ceiling`.

    Adam and AdaGrad remember the size of gradients for thousands of steps. If they were
    given a phase of huge ones, they would stand still after it. They leave such a phase
    fastest on gradients of one size, so a large norm that keeps falling is cut deeper.
    """
    lowered = typical * ops.exp(-_FALL_POWER * ops.maximum(fall - _FREE_FALL, 0.0))
    base = ops.maximum(lowered, ops.minimum(typical, ceiling))
    return base, ceiling / ops.maximum(ops.largest(base), ceiling)


def _within(x: Tensor, norms: Tensor) -> Tensor:
    low, high = ops.row_ranges(norms)
    return ops.minimum(ops.maximum(x, low), high)


def _test_for_bias(state: AutoState, excess: Tensor, direction: Tensor) -> AutoState:
    """Raise the boost while clipping is biased, and let it sink while it is not.

    What clipping cuts from symmetric noise cancels over time, so a low level is free.
    What it cuts from skewed noise adds up, and shifts the answer. So the square of the
    sum of the cut-off parts is compared with the sum of their squares. The memory grows
    with the run: it forgets the first descent, in which all gradients point one way,
    and later finds a bias that is too faint for a short memory.
    """
    t = state.seen
    cut = ops.where(t > _FIRST_NORMS, ops.clip(excess, 0.0, _LARGEST_CUT), 0.0)
    share = ops.row_totals(direction * direction)
    keep = 1 - ops.maximum(2 / (t + 2), 1 / _LONGEST_MEMORY)
    drift = keep[..., None] * state.drift + cut[..., None] * direction
    chance = keep * keep * state.chance + cut * cut * share
    mass = state.mass + (share - state.mass) / ops.minimum(t, _LONGEST_MEMORY)
    bar = _THRESHOLD * (chance + _PRIOR_CUTS * mass)
    is_biased = ops.row_totals(drift * drift) > bar
    boost = ops.where(is_biased, state.boost + _RISE, state.boost + _SINK)
    boost = ops.clip(boost, 0.0, _HIGHEST)
    return state._replace(boost=boost, drift=drift, chance=chance, mass=mass)
