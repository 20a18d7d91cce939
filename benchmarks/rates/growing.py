"""Sound tasks that a cap on the rate could damage: their weights must grow large."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from benchmarks.networks import data
from benchmarks.networks.data import Rows, Split
from benchmarks.networks.hazards import FEATURES, drawn, smooth_mean
from benchmarks.networks.tasks import CROSS_ENTROPY, SQUARES, Task, dense, regression


def raw_linear(features: int, size: float) -> Task:
    """A linear model whose weights must reach about `size`. The noise has size 1."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, features))
    y = x @ rng.normal(0, size, (features, 1)) + size + rng.normal(size=(len(x), 1))
    rows = Rows(x.astype("float32"), y.astype("float32"))
    split = Split(rows.take(slice(2000, None)), rows.take(slice(2000)))

    def build() -> keras.Model:
        return keras.Sequential([keras.Input((features,)), layers.Dense(1)])

    return Task(build, split, SQUARES, size / 100, 1000, 32)


def raw_prices() -> Task:
    """A dense net for prices near 200,000, with noise of 20,000."""

    def source(rng: np.random.Generator, x: np.ndarray) -> Any:
        return (rng.normal(1e5 * smooth_mean(x), 2e4) for _ in range(2))

    return Task(lambda: dense((FEATURES,), 1), drawn(source), SQUARES, 0.1, 1000, 32)


class _Scale(layers.Layer):
    def build(self, shape: Any) -> None:
        self.factor = self.add_weight((), "ones", name="factor")

    def call(self, x: Any) -> Any:
        return self.factor * ops.normalize(x)


def learned_scalar() -> Task:
    """The logits have length 1, times a learned scalar that must grow from 1."""

    def build() -> keras.Model:
        return keras.Sequential([dense((14, 14, 1), 10), _Scale()])

    return Task(build, data.digits(), CROSS_ENTROPY, 0.01)


GROWING: dict[str, Callable[[], Task]] = {
    "linear, weights of 3,000": lambda: raw_linear(FEATURES, 3000),
    "wide linear, weights of 100": lambda: raw_linear(500, 100),
    "prices in raw units": raw_prices,
    "learned scalar": learned_scalar,
    "medical spending in dollars": lambda: regression(data.health("meddol", 1)),
}
