"""Three Keras models of more than a million weights, and a loop that trains them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import jax
import keras
import numpy as np
from keras import layers

from benchmarks.networks import data
from benchmarks.networks.runs import Contender
from benchmarks.networks.tasks import CROSS_ENTROPY, Task

_TEST_ROWS = 500


def _transformer(length: int = 16, width: int = 160) -> keras.Model:
    tokens = keras.Input((length,), dtype="int32")
    places = 0 * tokens + keras.ops.arange(length)
    x = layers.Embedding(32, width)(tokens) + layers.Embedding(length, width)(places)
    for _ in range(4):
        h = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, width // 4)(h, h, use_causal_mask=True)
        h = layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(h)
    return keras.Model(tokens, layers.Dense(32)(layers.LayerNormalization()(x)))


def _residual_net() -> keras.Model:
    def convolve(x: Any, filters: int, size: int, strides: int = 1) -> Any:
        x = layers.Conv2D(filters, size, strides, "same", use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9)(x)

    pixels = keras.Input((14, 14, 1))
    x = keras.ops.relu(convolve(pixels, 32, 4, strides=4))
    for filters, inner, strides in ((64, 32, 1), (768, 96, 2), *[(768, 160, 1)] * 2):
        h = keras.ops.relu(convolve(x, inner, 1, strides))
        h = convolve(keras.ops.relu(convolve(h, inner, 3)), filters, 1)
        is_same = x.shape[-1] == filters
        x = keras.ops.relu(h + (x if is_same else convolve(x, filters, 1, strides)))
    return keras.Model(pixels, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def _recurrent_net() -> keras.Model:
    front = keras.Input((16,), dtype="int32"), layers.Embedding(32, 64)
    lstm = layers.LSTM(480, return_sequences=True)
    return keras.Sequential([*front, lstm, layers.Dense(32)])


def _task(model: Callable[[], keras.Model], rows: data.Split, batch: int) -> Task:
    return Task(model, rows, CROSS_ENTROPY, 0.001, 250, batch)


LARGE: dict[str, Callable[[], Task]] = {
    "large transformer": lambda: _task(_transformer, data.text(16), 16),
    "large residual net": lambda: _task(_residual_net, data.digits(), 32),
    "large LSTM": lambda: _task(_recurrent_net, data.text(16), 16),
}


class LargeTrainer:
    """As `Trainer`, but one run after another, with the layers in training mode."""

    def __init__(self, task: Task, first_seed: int = 100) -> None:
        self.task, self._starts = task, {}
        for seed in range(first_seed, first_seed + task.seeds):
            keras.utils.set_random_seed(seed)
            model = task.model()
            groups = model.trainable_variables, model.non_trainable_variables
            self._starts[seed] = [[v.numpy() for v in group] for group in groups]
        self._model, self._updaters = model, {}

        def loss(weights: Any, state: Any, x: Any, y: Any, training: bool) -> Any:
            z, state = model.stateless_call(weights, state, x, training=training)
            return task.loss(y, z), state

        self._gradients = jax.jit(jax.grad(partial(loss, training=True), has_aux=True))
        self._loss = jax.jit(partial(loss, training=False))

    def losses(
        self, contender: Contender, rates: Sequence[float], decays: Sequence[bool]
    ) -> np.ndarray:
        """Return the last held-out losses, by schedule, rate and seed."""
        runs = product(decays, rates, self._starts)
        losses = [self._run(contender, rate, decay, seed) for decay, rate, seed in runs]
        return np.reshape(losses, (len(decays), len(rates), -1))

    def _run(self, contender: Contender, rate: float, decays: bool, seed: int) -> float:
        task, (update, slots) = self.task, self._updater(contender)
        (weights, state), rng = self._starts[seed], np.random.default_rng(seed)
        for t in range(task.steps):
            batch = task.rows.train.take(
                rng.integers(len(task.rows.train.y), size=task.batch)
            )
            gradients, state = self._gradients(weights, state, *batch)
            now = rate * (2 - 2 * t / task.steps if decays else 1)
            weights, slots = update(slots, weights, gradients, np.float32(now))
        test = task.rows.test.take(slice(_TEST_ROWS))
        return float(self._loss(weights, state, *test)[0])

    def _updater(self, contender: Contender) -> tuple[Any, Any]:
        """Return the compiled update, and the optimizer's first state."""
        if contender not in self._updaters:
            rates = [0.0]
            optimizer = contender.optimizer(lambda: rates[0])
            self._model.compile(optimizer)
            optimizer.build(self._model.trainable_variables)

            def update(slots: Any, weights: Any, gradients: Any, rate: Any) -> Any:
                rates[0] = rate
                return optimizer.stateless_apply(slots, gradients, weights)

            first = [v.numpy() for v in optimizer.variables]
            self._updaters[contender] = jax.jit(update, donate_argnums=(0, 1)), first
        return self._updaters[contender]
