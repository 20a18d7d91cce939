"""Twelve small Keras models, each with its data and its way of going wrong."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from benchmarks.networks import data
from benchmarks.networks.data import Rows, Split

CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
SQUARES = keras.losses.MeanSquaredError()


class Task(NamedTuple):
    """`rate` is the third of the four rates in Adam's grid.

    Attributes:
        switches: Whether the first half of the run draws from the first half of the
            rows, and the second from the second.
        bad_batches: The share of batches that are drawn from the second half of the
            rows. All others are drawn from the first.
        frozen: How many variables get no gradient in the first half of the run.
        score: What is measured on the test rows, if it is not `loss`.
    """

    model: Callable[[], keras.Model]
    rows: Split
    loss: Callable[[Any, Any], Any]
    rate: float
    steps: int = 800
    batch: int = 16
    switches: bool = False
    frozen: int = 0
    seeds: int = 10
    bad_batches: float = 0.0
    score: Callable[[Any, Any], Any] | None = None


def dense(shape: tuple[int, ...], outputs: int) -> keras.Model:
    hidden = [layers.Dense(32, "relu") for _ in range(2)]
    return keras.Sequential(
        [keras.Input(shape), layers.Flatten(), *hidden, layers.Dense(outputs)]
    )


def _conv() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((14, 14, 1)),
            layers.Conv2D(8, 4, strides=2, activation="relu"),
            layers.Flatten(),
            layers.Dense(16, "relu"),
            layers.Dense(10),
        ]
    )


def regression(rows: Split, loss: Callable[[Any, Any], Any] = SQUARES) -> Task:
    return Task(lambda: dense(rows.test.x.shape[1:], 1), rows, loss, 0.003, 2000, 16)


def _poisson(count: Any, log_mean: Any) -> Any:
    """Half the Poisson deviance, which is 0 for a perfect prediction."""
    log_count = keras.ops.log(keras.ops.maximum(count, 1))
    gap = count * (log_count - log_mean - 1) + keras.ops.exp(log_mean)
    return keras.ops.mean(gap)


def _digits(train: Rows | None = None) -> Task:
    clean = data.digits()
    return Task(_conv, Split(train or clean.train, clean.test), CROSS_ENTROPY, 0.01)


def wrong_units() -> Task:
    """2% of the training rows are in 0 to 255, where the rest are in 0 to 1."""
    x, y = data.digits().train
    units = np.where(np.arange(len(x)) % 50 == 0, 255, 1).astype("float32")
    return _digits(Rows(x * units[:, None, None, None], y))


def imbalanced() -> Task:
    """Five digits keep a tenth of their training rows. The test rows are balanced."""
    train = data.digits().train
    return _digits(train.take((train.y < 5) | (np.arange(len(train.y)) % 10 == 0)))


def change_of_task() -> Task:
    """The model learns 200 rows by heart. Then come all rows, with other labels."""
    train, test = data.digits()
    few = train.take(np.arange(len(train.y)) % 200)
    both = Rows(np.concatenate([few.x, train.x]), np.concatenate([few.y, 9 - train.y]))
    rows = Split(both, Rows(test.x, 9 - test.y))
    return Task(
        lambda: dense((14, 14, 1), 10), rows, CROSS_ENTROPY, 0.01, 1200, 16, True
    )


@cache
def _pretrained_weights() -> list[np.ndarray]:
    keras.utils.set_random_seed(0)
    model = dense((14, 14, 1), 10)
    model.compile(keras.optimizers.Adam(0.003), CROSS_ENTROPY)
    model.fit(*data.digits().train, epochs=5, verbose=0)
    return model.get_weights()


def _fine_tuning(prepare: Callable[[keras.Model], None], frozen: int = 0) -> Task:
    """A model that knows upright digits learns them mirrored."""
    weights = _pretrained_weights()

    def build() -> keras.Model:
        model = dense((14, 14, 1), 10)
        model.set_weights(weights)
        prepare(model)
        return model

    rows = Split(*(Rows(x[:, :, ::-1], y) for x, y in data.digits()))
    return Task(build, rows, CROSS_ENTROPY, 0.01, frozen=frozen)


def unfreezing() -> Task:
    def new_head(model: keras.Model) -> None:
        kernel = model.layers[-1].kernel
        kernel.assign(keras.initializers.GlorotUniform()(kernel.shape))

    return _fine_tuning(new_head, frozen=4)


def lora() -> Task:
    def adapt(model: keras.Model) -> None:
        for layer in model.layers[1:]:
            layer.enable_lora(4)

    return _fine_tuning(adapt)


def adding(gain: float) -> Task:
    """A ReLU recurrent net. With a `gain` above 1, it starts unstable."""

    def build() -> keras.Model:
        start = keras.initializers.Identity(gain)
        recurrent = layers.SimpleRNN(32, "relu", recurrent_initializer=start)
        return keras.Sequential([keras.Input((40, 2)), recurrent, layers.Dense(1)])

    return Task(build, data.sums(40), SQUARES, 0.006, 1500, 8, seeds=16)


def recurrent_text() -> Task:
    def build() -> keras.Model:
        recurrent = layers.SimpleRNN(
            32, "relu", recurrent_initializer="identity", return_sequences=True
        )
        tokens = keras.Input((24,), dtype="int32")
        return keras.Sequential(
            [tokens, layers.Embedding(32, 16), recurrent, layers.Dense(32)]
        )

    return Task(build, data.text(24), CROSS_ENTROPY, 0.01, batch=4)


def transformer_text() -> Task:
    def build() -> keras.Model:
        tokens = keras.Input((12,), dtype="int32")
        places = 0 * tokens + keras.ops.arange(12)
        x = layers.Embedding(32, 24)(tokens) + layers.Embedding(12, 24)(places)
        attended = layers.MultiHeadAttention(2, 12)(x, x, use_causal_mask=True)
        x = layers.LayerNormalization()(x + attended)
        x = layers.LayerNormalization()(
            x + layers.Dense(24)(layers.Dense(48, "relu")(x))
        )
        return keras.Model(tokens, layers.Dense(32)(x))

    return Task(build, data.text(12), CROSS_ENTROPY, 0.01, batch=4)


def _with_bad_batches(task: Task, share: float, x_unit: int, y_unit: int) -> Task:
    """Whole batches come from a source that has other units."""
    (x, y), test = task.rows
    both = Rows(np.concatenate([x, x_unit * x]), np.concatenate([y, y_unit * y]))
    return task._replace(rows=Split(both, test), bad_batches=share)


def bad_pixels(share: float) -> Task:
    return _with_bad_batches(_digits(), share, x_unit=255, y_unit=1)


def bad_delays(share: float) -> Task:
    return _with_bad_batches(regression(data.flights()), share, x_unit=1, y_unit=60)


NETWORKS: dict[str, Callable[[], Task]] = {
    "medical spending": lambda: regression(data.health("meddol", 1000)),
    "digits": _digits,
    "digits, wrong units": wrong_units,
    "recurrent text": recurrent_text,
    "unstable recurrent": lambda: adding(1.3),
    "change of task": change_of_task,
    "flight delays": lambda: regression(data.flights()),
    "doctor visits": lambda: regression(data.health("mdvis", 1), _poisson),
    "digits, imbalanced": imbalanced,
    "transformer text": transformer_text,
    "unfreezing": unfreezing,
    "LoRA": lora,
}
BAD_BATCHES: dict[str, Callable[[], Task]] = {
    f"{title}, {share:.0%} bad batches": partial(task, share)
    for title, task in (("digits", bad_pixels), ("flight delays", bad_delays))
    for share in (0.02, 0.1)
}
