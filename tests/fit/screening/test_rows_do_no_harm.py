"""On sound data, `ClipRows` leaves the weights as they would be without it."""

import keras
import numpy as np
import pytest
from helpers.dirty import assert_no_harm, net, table

layers, ops = keras.layers, keras.ops
ROWS = 1024


def draw(share, shape=(ROWS, 4), seed=1):
    return np.random.default_rng(seed).random(shape) < share


def clipped(*front, **options):
    return net(
        *front, optimizer=keras.optimizers.SGD(0.02, global_clipnorm=1), **options
    )


def without_nan(x):
    return ops.where(ops.isnan(x), 0.0, x)


class LearnedFill(layers.Layer):
    def build(self, shape):
        self.fill = self.add_weight(shape[-1:])

    def call(self, x):
        return ops.where(ops.isnan(x), ops.convert_to_tensor(self.fill), x)


def _features():
    x = table(ROWS)[0]
    rare = draw(0.004)
    return {
        "one-hot": rare,
        "standardized one-hot": (rare - rare.mean(0)) / rare.std(0),
        "sparse amounts": draw(0.03) * np.exp(8 + x),
        "sparse and signed": draw(0.03) * 1000 * x,
        "sparse beside dense": np.where([1, 0, 0, 0], draw(0.05) * np.exp(8 + x), x),
        "raw units": x * [1e4, 10, 1e-3, 1] + [5e4, 1990, 0, 0],
        "a year, or 0 for none": ~draw(0.05) * (1990 + 10 * x),
        "counts": np.random.default_rng(0).poisson([0.01, 1, 30, 0.2], (ROWS, 4)),
    }


@pytest.mark.parametrize("batch", [32, 512])
@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("name", _features())
def test_features(name, normalizes, batch):
    def make():
        return clipped(*[layers.BatchNormalization()] * normalizes)

    assert_no_harm(make, np.float32(_features()[name]), table(ROWS)[1], batch)


@pytest.mark.parametrize("batch", [1, 2, 5])
def test_tiny_batches(batch):
    x, y = table(rows=64)

    def make():
        return clipped(layers.BatchNormalization())

    assert_no_harm(make, 30 * x + 100, 100 * y, batch)


@pytest.mark.parametrize("batch", [4, 32, 512])
def test_a_long_tail_under_a_logarithm(batch):
    x, y = table(ROWS)

    def make():
        return net(layers.Lambda(ops.log1p), layers.BatchNormalization())

    assert_no_harm(make, np.exp(4 * x), y, batch)


@pytest.mark.parametrize("loss", ["bce", "mse"])
@pytest.mark.parametrize("class_weight", [None, {0: 1, 1: 3000}], ids=str)
def test_a_rare_class(loss, class_weight):
    x, y = table(ROWS)[0], np.float32(draw(0.004, (ROWS, 1)))

    def make():
        model = clipped(loss=loss, activation="sigmoid")
        model.weights[-1].assign([-9.0])
        return model

    assert y.any()
    assert_no_harm(make, x, y, 256, class_weight=class_weight)


@pytest.mark.parametrize("batch", [32, 512])
def test_claims_that_are_mostly_zero_beside_skewed_features(batch):
    x, y = table(ROWS)
    claims = np.float32(draw(0.04, (ROWS, 1)) * np.exp(7 + y))
    assert_no_harm(clipped, np.exp(1.5 * x) / 30, claims, batch)


@pytest.mark.parametrize("share", [0.01, 0.9])
@pytest.mark.parametrize(
    "front",
    [
        lambda: [layers.Lambda(without_nan)],
        lambda: [LearnedFill(), layers.BatchNormalization()],
        lambda: [layers.Normalization(mean=0, variance=2), layers.Lambda(without_nan)],
    ],
    ids=["zero", "learned", "normalized"],
)
def test_nan_that_the_model_takes_for_missing(front, share):
    x, y = table(ROWS)
    assert_no_harm(lambda: net(*front()), np.where(draw(share), np.nan, x), y, 128)


@pytest.mark.filterwarnings("ignore:ClipRows is not watching for wild targets")
@pytest.mark.parametrize("axis", [-1, None])
@pytest.mark.parametrize("missing", [np.nan, -999])
def test_targets_that_the_loss_takes_for_missing(missing, axis):
    def loss(y, p):
        is_missing = ops.isnan(y) | (y == -999)
        return ops.mean(ops.where(is_missing, 0.0, p - without_nan(y)) ** 2, axis)

    x, y = table(ROWS)
    y = np.where(draw(0.03, y.shape), missing, y)
    assert_no_harm(lambda: net(loss=loss), x, y, 128)


@pytest.mark.parametrize("padding", [0.0, -999.0])
@pytest.mark.parametrize("share", [0.04, 0.96])
def test_padded_sequences(padding, share):
    def make():
        parts = [keras.Input((8, 4)), layers.Masking(padding), layers.SimpleRNN(2)]
        model = keras.Sequential([*parts, layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    x, y = table(256, features=32)
    x = 50 * x.reshape(-1, 8, 4)
    x[draw(share, len(x)), 1:] = padding
    assert_no_harm(make, x, y, 64)


def test_an_exponential_output_that_overflows_until_the_moving_statistics_are_learned():
    x, y = table(ROWS)

    def make():
        return net(
            layers.BatchNormalization(), loss="poisson", activation="exponential"
        )

    assert_no_harm(make, 1e4 * x, np.round(abs(y)), 128)


def test_dropout_a_stateful_layer_and_added_losses_go_as_without_it():
    def make():
        recurrent = layers.SimpleRNN(2, stateful=True, activity_regularizer="l1")
        parts = [layers.Dropout(0.3, seed=1), layers.Reshape((4, 1)), recurrent]
        model = keras.Sequential([keras.Input((4,), 32), *parts, layers.Dense(1)])
        model.compile("adam", "mse", metrics=[keras.metrics.R2Score()])
        return model

    x, y = table(128)
    assert_no_harm(make, x, y, epochs=2, validation_data=(x, y))
