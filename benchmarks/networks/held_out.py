"""Five more kinds of sound data, which played no part in choosing the rule of "auto".

Each presses on one part of it. Keep them so: choose a change on the other tasks.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from benchmarks.networks import data
from benchmarks.networks.data import Rows, Split
from benchmarks.networks.hazards import FEATURES, drawn, log_loss, smooth_mean
from benchmarks.networks.tasks import SQUARES, Task, dense, regression


def rare_claims() -> Task:
    """Nearly all targets are 0, and the rest are large: sound rows beyond a gap."""

    def source(rng: np.random.Generator, x: np.ndarray) -> Any:
        p = 0.005 * smooth_mean(x)
        return (rng.random(p.shape) < p) * rng.gamma(2, 1000, p.shape), 2000 * p

    return regression(drawn(source))


def wide_features() -> Task:
    """Features with heavy tails and large units, so a few sound rows pull hardest."""

    def source(rng: np.random.Generator, x: np.ndarray) -> Any:
        mean = 10 * np.exp(x[:, :3]).sum(axis=1, keepdims=True)
        return rng.normal(mean, 10), mean

    return regression(Split(*(Rows(np.exp(x), y) for x, y in drawn(source))))


def learned_variance() -> Task:
    """The net also predicts its error, so the gradients grow as it improves."""

    def source(rng: np.random.Generator, x: np.ndarray) -> Any:
        mean, spread = smooth_mean(x), 0.1 * np.exp(x[:, 2:3] / 2)
        return rng.normal(mean, spread), np.hstack([mean, spread])

    def loss(y: Any, z: Any) -> Any:
        return ops.mean(z[:, 1] + ((y[:, 0] - z[:, 0]) * ops.exp(-z[:, 1])) ** 2 / 2)

    def divergence(true: Any, z: Any) -> Any:
        log_ratio = ops.log(true[:, 1]) - z[:, 1]
        excess = ops.expm1(2 * log_ratio) / 2 - ops.log(true[:, 1])
        return loss(true, z) + ops.mean(excess)

    task = regression(drawn(source), loss)
    return task._replace(model=lambda: dense((FEATURES,), 2), score=divergence)


def rare_tokens() -> Task:
    """A price for each of 500 items, most of which are seldom seen."""
    rng, count = np.random.default_rng(0), 500
    shares, prices = 1 / np.arange(1, count + 1), rng.lognormal(3, 0.5, (count, 1))
    items = rng.choice(count, 100_000, p=shares / shares.sum())
    paid = prices[items] * rng.normal(1, 0.1, (len(items), 1))
    train, test = (
        Rows(x[:, None].astype("int32"), y.astype("float32"))
        for x, y in ((items, paid), (np.arange(count), prices))
    )

    def build() -> keras.Model:
        front = keras.Input((1,), dtype="int32"), layers.Embedding(count, 4)
        return keras.Sequential([*front, dense((1, 4), 1)])

    return Task(build, Split(train, test), SQUARES, 0.01, 2000, 32)


def summed_loss() -> Task:
    """An autoencoder whose loss is a sum over pixels, so its norm is far above 1."""
    flat = (x.reshape(len(x), -1) for x, _ in data.digits())
    rows = Split(*(Rows(x, x) for x in flat))
    (pixels,) = rows.test.x.shape[1:]

    def loss(y: Any, z: Any) -> Any:
        return pixels * log_loss(y, z)

    return Task(lambda: dense((pixels,), pixels), rows, loss, 0.01)


HELD_OUT: dict[str, Callable[[], Task]] = {
    "rare, large claims": rare_claims,
    "log-normal features": wide_features,
    "learned variance": learned_variance,
    "rare tokens": rare_tokens,
    "summed loss": summed_loss,
}
