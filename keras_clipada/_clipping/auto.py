"""The rule behind `clip_level="auto"`, which `docs/levels.md` explains.

    level = max(1, the running median of the norm / 3) * boost

A level that only followed the median could not tell a rare class from a corrupt batch,
so it never goes below Keras' usual 1. Only evidence of bias raises the boost.

A norm is a scalar, or a vector with one entry a variable.
The constants were chosen with `benchmarks/networks/` and `benchmarks/levels/`.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from keras_clipada._backends import ops
from keras_clipada._clipping import bias
from keras_clipada._clipping.auto_state import FIRST_NORMS, AutoState
from keras_clipada._clipping.norms import GradientNorms
from keras_clipada._clipping.rule_traits import RuleTraits, SgdStep
from keras_clipada._types import ClipMode, Tensor, Variable

_SLOWEST_PACE = 0.025
# Without bias, it is best to clip nearly every gradient, as a level of 1 does.
_SHARE_OF_MEDIAN = 1 / 3
_RISE, _SINK, _HIGHEST = 0.004, -0.001, math.log(128)
# A run that was saved with a lower level has a boost below 1, which rises this fast.
_CATCH_UP = 0.01

# A step of SGD may always be this long, or this share of the weights' norm.
_SAFE_STEP, _SAFE_SHARE = 0.15, 0.02


class Followed(NamedTuple):
    """The result of showing one more norm to "auto".

    Attributes:
        gain: Any factor on the clipped gradient.
        median: The running median for this step, or 0 until there is one.
        after_spike: The state to store if the update is skipped as a spike.
    """

    level: Tensor
    gain: Tensor | None
    median: Tensor
    after: AutoState
    after_spike: AutoState

    def usual(self) -> Tensor:
        """Return the norm that `skip_above` multiplies, or 0 without a median."""
        return ops.where(self.median > 0, ops.maximum(self.level, self.median), 0.0)


def follow(
    state: AutoState, norm: Tensor, direction: Tensor, traits: RuleTraits, dtype: str
) -> Followed:
    """Return this step's level and the next state. `direction` samples g / |g|."""
    # This leaves room for the boost, and keeps 1 / norm a normal number.
    norm = ops.minimum(norm, float(np.finfo(dtype).max) / 1024)
    median, tracked = _track(state, norm)
    if traits.is_trained is not None:
        tracked = _inherit(tracked, traits.is_trained)
    level = base_level(median) * ops.exp(tracked.boost)
    usual = ops.maximum(level, median)

    # Adam and AdaGrad remember the size of gradients for thousands of steps. If they
    # were given a phase of huge ones, they would stand still after it.
    gain = None
    if traits.ceiling is not None:
        ceiling = ops.maximum(tracked.ceiling, traits.ceiling)
        gain = ceiling / ops.maximum(state.divisor(ops.minimum(level, median)), ceiling)

    evidence, is_biased = bias.weigh(
        state.evidence, norm / level, norm / usual, direction, tracked.seen
    )
    boost = _moved(tracked.boost, is_biased)
    return Followed(
        level,
        gain,
        median,
        after=tracked._replace(boost=boost, evidence=evidence),
        # As evidence of bias, skipped spikes would raise the level until they got in.
        after_spike=tracked,
    )


def base_level(median: Tensor) -> Tensor:
    """Return the level before any boost."""
    return ops.maximum(median * _SHARE_OF_MEDIAN, 1.0)


def shorten(level: Tensor, sgd_step: SgdStep, mode: ClipMode, dtype: str) -> Tensor:
    """Lower a level, but not below 1, so that one step cannot wreck the weights.

    Without this, a long step raises the norm, which raises the level and the next step.
    """
    rate = ops.cast(sgd_step.rate, dtype)
    # The weights' norm costs a pass, which most steps do not need.
    may_bind = (level > 1) & (rate * level > _SAFE_STEP)
    bounded = partial(_bounded, level, rate, sgd_step.variables, mode, dtype)
    return ops.compute_if(ops.any(may_bind), bounded, level)


def _bounded(
    level: Tensor,
    rate: Tensor,
    variables: Sequence[Variable],
    mode: ClipMode,
    dtype: str,
) -> Tensor:
    weights = GradientNorms([ops.read(v) for v in variables], dtype).norms(mode).value
    longest = ops.maximum(_SAFE_SHARE * weights, _SAFE_STEP)
    return ops.minimum(level, ops.maximum(longest / rate, 1.0))


def _track(state: AutoState, norm: Tensor) -> tuple[Tensor, AutoState]:
    """Return the median for this step, or 0, and the state with this norm in it.

    A running median moves slowly, whatever the size of a norm. It jumps only when all
    the recent norms lie on one side of it, and then to the nearest of them.
    """
    t = state.seen + 1
    recent = ops.concatenate([norm[..., None], state.recent])
    median = _within(state.median, recent)
    pace = ops.maximum(0.5 / ops.sqrt(t), _SLOWEST_PACE)
    after = median * ops.exp(ops.where(norm > median, pace, -pace))

    is_starting = t <= FIRST_NORMS
    if ops.peek(ops.any(is_starting)) is not False:
        # At the third norm, this is the median of three.
        first = _within(norm, state.recent[..., : FIRST_NORMS - 1])
        first = ops.where(t < FIRST_NORMS, 0.0, first)
        median, after = (ops.where(is_starting, first, x) for x in (median, after))
    return median, state._replace(seen=t, median=after, recent=recent[..., :-1])


def _inherit(state: AutoState, is_trained: Tensor) -> AutoState:
    """If the rule has already trained unclipped, start the level at the median."""
    starts = is_trained & (state.seen == FIRST_NORMS)
    up_to_median = ops.log(ops.maximum(state.median, 1.0) / base_level(state.median))
    return state._replace(
        ceiling=ops.where(starts, state.median, state.ceiling),
        boost=ops.where(starts, up_to_median, state.boost),
    )


def _within(x: Tensor, norms: Tensor) -> Tensor:
    return ops.clip(x, *ops.row_ranges(norms))


def _moved(boost: Tensor, is_biased: Tensor) -> Tensor:
    """Raise the boost while clipping is biased, and let it sink while it is not."""
    moved = ops.minimum(ops.where(is_biased, boost + _RISE, boost + _SINK), _HIGHEST)
    return ops.maximum(moved, ops.minimum(boost + _CATCH_UP, 0.0))
