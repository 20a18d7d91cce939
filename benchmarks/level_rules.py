"""Rules for the clip level that the package does not ship, as pure JAX functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

Array = Any
# No run of a benchmark is longer.
_MOST_STEPS = 2000


class Rule(NamedTuple):
    """`start(count)` is the first state, for a model with `count` variables.

    `levels(state, norms, t)` takes the norm of each variable at the t-th step. It
    returns one level for the global norm or a level for each, and the next state.
    """

    start: Callable[[int], Any]
    levels: Callable[[Any, Array, Array], tuple[Array, Any]]

    def clip(self, state: Any, gradients: list[Array], t: Array) -> tuple[Any, Any]:
        norms = jnp.stack([jnp.linalg.norm(g.ravel()) for g in gradients])
        level, state = self.levels(state, norms, t)
        norm = norms if jnp.ndim(level) else jnp.linalg.norm(norms)
        factors = jnp.broadcast_to(
            jnp.where(norm > level, level / norm, 1), norms.shape
        )
        return [g * factors[i] for i, g in enumerate(gradients)], state


def _global(start: Any, level: Callable[[Any, Array, Array], Any]) -> Rule:
    return Rule(
        lambda count: start,
        lambda state, norms, t: level(state, jnp.linalg.norm(norms), t),
    )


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
    """Wang et al., arXiv:2502.11034: each variable against its mean clipped norm."""
    warmup, smoothing, relative, absolute = 100, 0.98, 1.05, 1.0
    early = norms / jnp.maximum(jnp.linalg.norm(norms) / absolute, 1)
    late = jnp.minimum(norms, relative * means)
    return jnp.where(t <= warmup, early, late), jnp.where(
        t <= warmup, jnp.minimum(means, early), means + (1 - smoothing) * (late - means)
    )


ADAGC = Rule(lambda count: jnp.full(count, jnp.inf), _adagc)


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
