"""Stochastic problems on which a clip level matters, as pure JAX functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

STEPS = 2000
DIMENSION = 10
_ROWS = 20_000

Array = Any


class Problem(NamedTuple):
    """`draw(rng, seeds)` gives all the randomness, shaped (steps, seeds, ...).

    With a `rate`, every contender gets that one, and not the best of a grid.
    """

    start: Array
    draw: Callable[[np.random.Generator, int], Array]
    gradient: Callable[[Array, Array, Array], Array]
    error: Callable[[Array], Array]
    scale: float = 1.0
    rate: float | None = None


def _quadratic(
    noise: Callable[[np.random.Generator, tuple[int, ...]], Array],
    dimension: int = DIMENSION,
) -> Problem:
    """f(x) = |x|^2 / 2, with noise of mean zero added to its gradient."""
    return Problem(
        jnp.full(dimension, (DIMENSION / dimension) ** 0.5, "float32"),
        lambda rng, seeds: noise(rng, (STEPS, seeds, dimension)),
        lambda x, xi, step: x + xi,
        lambda x: x @ x / 2,
    )


def _regression(degrees: float) -> Problem:
    """Least squares on one row a step, with Student-t errors in the targets."""

    def draw(rng: np.random.Generator, seeds: int) -> Array:
        features = rng.normal(size=(STEPS, seeds, DIMENSION))
        return np.dstack([features, rng.standard_t(degrees, (STEPS, seeds))])

    return Problem(
        jnp.ones(DIMENSION),
        draw,
        lambda x, row, step: (row[:-1] @ x - row[-1]) * row[:-1],
        lambda x: x @ x / 2,
    )


def _skewed(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.pareto(1.8, shape) - 1 / 0.8


def _spikes(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.normal(size=shape) * np.where(rng.random((*shape[:2], 1)) < 0.01, 1e4, 1)


def _first_spike(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    noise = _spikes(rng, shape)
    noise[0] *= 1e6
    return noise


def _classifier(
    start: Array, logit: Callable[[Array, Array], Array], x: Array, p: Array, batch: int
) -> Problem:
    """Cross-entropy on rows whose class is 1 with probability `p`.

    The error is the expected loss above that of the true probabilities.
    """
    x, p = (
        jnp.asarray(x, "float32"),
        jnp.clip(jnp.asarray(p, "float32"), 1e-7, 1 - 1e-7),
    )
    entropy = -jnp.mean(p * jnp.log(p) + (1 - p) * jnp.log1p(-p))

    def loss(weights: Array, features: Array, targets: Array) -> Array:
        z = logit(weights, features)
        return jnp.mean(jax.nn.softplus(z) - targets * z)

    def gradient(weights: Array, uniforms: Array, step: Array) -> Array:
        rows = (uniforms[0] * len(x)).astype("int32") % len(x)
        return jax.grad(loss)(weights, x[rows], uniforms[1] < p[rows])

    return Problem(
        jnp.asarray(start, "float32"),
        lambda rng, seeds: rng.random((STEPS, seeds, 2, batch)),
        gradient,
        lambda weights: loss(weights, x, p) - entropy,
    )


def _logistic() -> Problem:
    rng = np.random.default_rng(0)
    x = rng.standard_t(2.5, (_ROWS, DIMENSION))
    p = jax.nn.sigmoid(x @ rng.normal(size=DIMENSION) / 2)
    return _classifier(np.zeros(DIMENSION), lambda w, x: x @ w, x, p, batch=4)


def _pareto_rows() -> Problem:
    """Logistic regression on one row a step, whose lengths have infinite variance."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(_ROWS, DIMENSION)) * (1 + rng.pareto(1.5, (_ROWS, 1)))
    p = jax.nn.sigmoid(x @ rng.normal(size=DIMENSION) / 2)
    problem = _classifier(np.zeros(DIMENSION), lambda w, x: x @ w, x, p, batch=1)
    return problem._replace(rate=0.5)


def _imbalanced() -> Problem:
    """A network of 8 tanh units, with about 4% of the rows in class 1."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(_ROWS, 4))
    p = jax.nn.sigmoid(2 * np.tanh(x[:, 0] + x[:, 1]) + 2 * np.tanh(x[:, 2]) - 4.5)

    def logit(w: Array, x: Array) -> Array:
        return jnp.tanh(x @ w[:32].reshape(4, 8) + w[32:40]) @ w[40:48] + w[48]

    return _classifier(0.3 * rng.normal(size=49), logit, x, p, batch=8)


def _rescaled(problem: Problem, first: float, last: float) -> Problem:
    """Multiply the loss by a factor that moves from `first` to `last`."""

    def gradient(x: Array, noise: Array, step: Array) -> Array:
        return (
            problem.gradient(x, noise, step) * first * (last / first) ** (step / STEPS)
        )

    return problem._replace(gradient=gradient, scale=(first * last) ** 0.5)


PROBLEMS = {
    "symmetric": _regression(1.5),
    "skewed": _quadratic(_skewed),
    "Gaussian": _quadratic(lambda rng, shape: rng.normal(size=shape)),
    "spikes": _quadratic(_spikes),
    "logistic": _logistic(),
    "logistic, Pareto rows": _pareto_rows(),
    "first-step spike": _quadratic(_first_spike),
    "skewed, 128 dimensions": _quadratic(_skewed, 128),
    "imbalanced net": _imbalanced(),
    "scale rises 100x": _rescaled(_regression(2.5), 0.1, 10),
    "scale falls 100x": _rescaled(_regression(2.5), 10, 0.1),
    "loss x 1e-3": _rescaled(_regression(2.0), 1e-3, 1e-3),
    "loss x 1e3": _rescaled(
        _quadratic(
            lambda rng, shape: rng.lognormal(0, 1.25, shape) - np.exp(1.25**2 / 2)
        ),
        1e3,
        1e3,
    ),
}
