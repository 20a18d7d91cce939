"""Sound data that clipping can damage: rare classes, mixed units and skewed targets.

The rows are drawn from known distributions. So a test row has the true probability or
mean as its target, and a score has no noise from the labels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy.special import expit, logit

from benchmarks.networks.data import Rows, Split
from benchmarks.networks.tasks import SQUARES, Task, dense, regression

FEATURES = 8
_TRAIN_ROWS, _TEST_ROWS = 200_000, 4000
# Takes the features. It returns noisy targets, and their true means.
Source = Callable[[np.random.Generator, np.ndarray], tuple[np.ndarray, np.ndarray]]


def drawn(source: Source) -> Split:
    """Return rows of standard normal features, with the targets of `source`."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(_TRAIN_ROWS + _TEST_ROWS, FEATURES)).astype("float32")
    noisy, true = (y.astype("float32") for y in source(rng, x))
    return Split(
        Rows(x, noisy).take(slice(_TRAIN_ROWS)),
        Rows(x, true).take(slice(_TRAIN_ROWS, None)),
    )


def smooth_mean(x: np.ndarray) -> np.ndarray:
    return 1 + np.abs(x[:, :1]) + np.maximum(x[:, 1:2], 0)


def log_loss(y: Any, z: Any, weights: tuple[float, float] = (1, 1)) -> Any:
    """Binary cross-entropy of logits, with a weight for each class."""
    return ops.mean(
        weights[0] * (1 - y) * ops.softplus(z) + weights[1] * y * ops.softplus(-z)
    )


def rare_class(share: float, prior: bool = False, weighted: bool = False) -> Task:
    """The last two options are the remedies that a Keras user would try."""

    def source(rng: np.random.Generator, x: np.ndarray) -> Any:
        # The mean of exp(x) is exp(1/2).
        p = expit(x[:, :1] + logit(share) - 0.5)
        return rng.random(p.shape) < p, p

    def build() -> keras.Model:
        model = dense((FEATURES,), 1)
        if prior:
            model.layers[-1].bias.assign([logit(share)])
        return model

    weights = (0.5 / (1 - share), 0.5 / share) if weighted else (1, 1)
    loss = partial(log_loss, weights=weights)
    return Task(build, drawn(source), loss, 0.003, 2000, 32)


def two_heads(unit: float, is_shared: bool) -> Task:
    """A classifier beside a price in large units. Only the classifier is scored."""

    def source(rng: np.random.Generator, x: np.ndarray) -> Any:
        p, price = expit(4 * (np.abs(x[:, :1]) - x[:, 1:2] - 1)), unit * smooth_mean(x)
        noisy = price * rng.normal(1, 0.1, price.shape), rng.random(p.shape) < p
        return np.hstack(noisy), np.hstack([price, p])

    def build() -> keras.Model:
        x = keras.Input((FEATURES,))
        if is_shared:
            return dense((FEATURES,), 2)
        heads = [dense((FEATURES,), 1)(features) for features in (2000 * x, x)]
        return keras.Model(x, ops.concatenate(heads, axis=1))

    def score(y: Any, z: Any) -> Any:
        return log_loss(y[:, 1], z[:, 1])

    def loss(y: Any, z: Any) -> Any:
        return SQUARES(y[:, :1], z[:, :1]) + score(y, z)

    return Task(build, drawn(source), loss, 0.003, 1000, 32, score=score)


def skewed(unit: float) -> Task:
    """Log-normal targets, like costs."""

    def source(rng: np.random.Generator, x: np.ndarray) -> Any:
        mean = unit * smooth_mean(x)
        return mean * rng.lognormal(-(1.25**2) / 2, 1.25, mean.shape), mean

    return regression(drawn(source))


def wide_noise() -> Task:
    """Symmetric heavy tails in large units, where clipping harder is free."""

    def source(rng: np.random.Generator, x: np.ndarray) -> Any:
        mean = 20 * smooth_mean(x)
        return mean + 10 * rng.standard_t(1.5, mean.shape), mean

    return regression(drawn(source))


HAZARDS: dict[str, Callable[[], Task]] = {
    "0.05% positives": partial(rare_class, 0.0005),
    "0.15% positives": partial(rare_class, 0.0015),
    "1% positives": partial(rare_class, 0.01),
    "0.15% positives, prior in the bias": partial(rare_class, 0.0015, prior=True),
    "0.15% positives, class weights": partial(rare_class, 0.0015, weighted=True),
    "two heads, apart": partial(two_heads, 1e5, is_shared=False),
    "two heads, one trunk": partial(two_heads, 100, is_shared=True),
    **{f"skewed targets, unit {u}": partial(skewed, u) for u in (1, 10, 100)},
    "symmetric tails, large units": wide_noise,
}
