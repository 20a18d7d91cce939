"""Rules for the clip level that the package does not ship, as pure JAX functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

Array = Any
# No run of a benchmark is longer.
_MOST_STEPS = 2000


class Rule(NamedTuple):
    """`start(count)` is the first state, for a model with `count` variables.

    `factors(state, norms, t)` takes the norm of each variable at the t-th step. It
    returns one factor for all gradients or a factor for each, and the next state.
    """

    start: Callable[[int], Any]
    factors: Callable[[Any, Array, Array], tuple[Array, Any]]

    def clip(self, state: Any, gradients: list[Array], t: Array) -> tuple[Any, Any]:
        norms = jnp.stack([jnp.linalg.norm(g.ravel()) for g in gradients])
        factors, state = self.factors(state, norms, t)
        factors = jnp.broadcast_to(factors, norms.shape)
        return [g * factors[i] for i, g in enumerate(gradients)], state


def _clip_factor(norm: Array, level: Array) -> Array:
    return jnp.where(norm > level, level / norm, 1)


def _global(start: Any, follow: Callable[[Any, Array, Array], Any]) -> Rule:
    """Return the rule that clips the global norm at the level that `follow` gives."""

    def factors(state: Any, norms: Array, t: Array) -> tuple[Array, Any]:
        norm = jnp.linalg.norm(norms)
        level, state = follow(state, norm, t)
        return _clip_factor(norm, level), state

    return Rule(lambda count: start, factors)


def fixed(level: Array) -> Rule:
    return _global((), lambda state, norm, t: (level, state))


UNCLIPPED = fixed(jnp.inf)


def _autoclip(history: Array, norm: Array, t: Array) -> tuple[Array, Array]:
    """Seetharaman et al., arXiv:2007.14469: the 10th percentile of all norms so far."""
    # Insert into the sorted history.
    history = jnp.minimum(history, jnp.maximum(jnp.roll(history, 1).at[0].set(0), norm))
    rank = 0.1 * (t - 1)
    low, high = (history[f(rank).astype("int32")] for f in (jnp.floor, jnp.ceil))
    return low + (rank % 1) * (high - low), history


AUTOCLIP = _global(jnp.full(_MOST_STEPS, jnp.inf), _autoclip)


def _zclip(state: Any, norm: Array, t: Array) -> tuple[Array, Any]:
    """Kumar et al., arXiv:2504.02507: reciprocal clipping of the norm's z-score.

    As in the authors' code, the statistics do not see the cap.
    """
    warmup, smoothing, threshold, cap = 25, 0.97, 2.5, 1.0
    mean, variance = state
    spread = jnp.sqrt(variance)
    z = (norm - mean) / (spread + 1e-6)
    level = jnp.where(
        (t > warmup) & (z > threshold), mean + threshold**2 / z * spread, norm
    )
    pace = jnp.where(t > warmup, 1 - smoothing, 1 / t)
    new_mean = mean + pace * (level - mean)
    # During the warm-up this is the plain mean and variance.
    square = (level - new_mean) * (level - jnp.where(t > warmup, new_mean, mean))
    return jnp.minimum(level, cap), (new_mean, variance + pace * (square - variance))


ZCLIP = _global((0.0, 0.0), _zclip)


def _adagc(means: Array, norms: Array, t: Array) -> tuple[Array, Array]:
    """Wang et al., arXiv:2502.11034: each variable against its mean clipped norm.

    The constants and the warm-up are those of Paddle's `ClipGradByAdaptiveNorm`. A zero
    gradient counts as absent, as a frozen variable's is: it would fix the mean at 0.
    """
    warmup, smoothing, relative, absolute = 100, 0.99, 1.04, 1.0
    start = jnp.where(jnp.isinf(means), norms, means)
    early = _clip_factor(jnp.linalg.norm(norms), absolute)
    late = _clip_factor(norms, relative * start)
    moved = start + (1 - smoothing) * (late * norms - start)
    after = jnp.where(t <= warmup, jnp.minimum(start, norms), moved)
    return jnp.where(t <= warmup, early, late), jnp.where(norms > 0, after, means)


ADAGC = Rule(lambda count: jnp.full(count, jnp.inf), _adagc)


def _stabilizer(state: Array, norms: Array, t: Array) -> tuple[Array, Array]:
    """Huang et al., arXiv:2502.17055, with the defaults of the authors' package.

    Each variable's gradient keeps its direction. Its norm becomes the recent mean of
    its norms, over their long-run root mean square. A norm of 0 or infinity is ignored.
    """
    decays, tiny = jnp.array([[0.6], [0.999]]), 1e-12
    averages = decays * state[:2] + (1 - decays) * jnp.stack([norms, norms**2])
    seen = state[2:] + 1
    mean, square = averages / (1 - decays**seen)
    factors = mean / (jnp.sqrt(square) + tiny) / jnp.maximum(norms, tiny)
    counts = (norms > 0) & jnp.isfinite(norms)
    after = jnp.concatenate([averages, seen])
    return jnp.where(counts, factors, 1), jnp.where(counts, after, state)


GRADIENT_STABILIZER = Rule(lambda count: jnp.zeros((3, count)), _stabilizer)


def _track_median(median: Array, norm: Array, t: Array) -> tuple[Array, Array]:
    """Return the median to use now, and the next, as `QuantileClipLevel` does."""
    smallest = jnp.minimum(median, norm)
    move = jnp.maximum(0.05, t**-0.5) * (0.5 - (norm <= median))
    now = jnp.where(t < 3, 0, jnp.where(t == 3, smallest, median))
    return now, jnp.where(t <= 3, smallest, median * jnp.exp(move))


def growing(factor: float, power: float) -> Rule:
    """The median times a power of the step count, as Theorem 6's level grows."""

    def level(median: Array, norm: Array, t: Array) -> tuple[Array, Array]:
        now, median = _track_median(median, norm, t)
        return factor * now * t**power, median

    return _global(jnp.inf, level)


def clipped_mean(factor: float) -> Rule:
    """A multiple of the running mean of the clipped norms."""

    def level(mean: Array, norm: Array, t: Array) -> tuple[Array, Array]:
        mean = jnp.where(t <= 3, jnp.minimum(mean, norm), mean)
        now = jnp.where(t < 3, 0, factor * mean)
        change = jnp.maximum(0.02, 1 / t) * (jnp.minimum(norm, now) - mean)
        return now, jnp.where(t <= 3, mean, mean + change)

    return _global(jnp.inf, level)
