"""Ordinary models that a level which follows the norms can ruin, beside stock Keras.

The training runs are long, so they are for JAX, which runs them fastest. The
transcription in `test_auto.py` holds the other backends to the same rule.
"""

import keras
import numpy as np
import pytest
from helpers import CLIP_CLASSES, assert_close, make, only_on, problem, train
from keras import layers
from scipy.special import expit
from scipy.stats import gmean, mannwhitneyu

from keras_clipada import ClipAdam, Clipped, WarmupLinearDecay

Adam = keras.optimizers.Adam
on_jax = only_on("jax")


def auto(rate=0.001):
    return ClipAdam(rate, clip_level="auto")


def trainer(build, optimizer, loss, seed=0):
    """Return a model. The seed fixes its weights."""
    keras.utils.set_random_seed(seed)
    model = build()
    model.compile(optimizer, loss, steps_per_execution=100)
    return model


def dense(features, activation=None):
    hidden, out = layers.Dense(16, "relu"), layers.Dense(1, activation)
    return keras.Sequential([keras.Input((features,)), hidden, out])


@on_jax
def test_a_rare_class_is_learned_as_adam_learns_it():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(204_800, 8)).astype("float32")
    p = expit(x[:, 0] - 7.6)
    y = rng.random(len(x)) < p

    def predicted(optimizer):
        model = trainer(lambda: dense(8, "sigmoid"), optimizer, "binary_crossentropy")
        model.fit(x, y.astype("float32"), epochs=3, shuffle=False, verbose=0)
        return np.ravel(model(x))

    def auc(scores):
        return mannwhitneyu(scores[y], scores[~y]).statistic / y.sum() / (~y).sum()

    ours, theirs = predicted(auto()), predicted(Adam())
    assert auc(ours) > auc(theirs) - 0.02
    assert ours.mean() == pytest.approx(p.mean(), rel=0.5)


@on_jax
@pytest.mark.parametrize("name", ["ClipAdam", "ClipAdamW"])
def test_a_head_in_large_units_does_not_starve_a_classifier(name):
    rng = np.random.default_rng(0)
    area, x = rng.normal(2000, 500, (3200, 1)), rng.normal(size=(3200, 4))
    price, label = 150 * area + rng.normal(0, 3e4, area.shape), x[:, :1] > x[:, 1:2]

    def build():
        heads = dense(1), dense(4, "sigmoid")
        inputs = [keras.Input(head.input_shape[1:]) for head in heads]
        return keras.Model(inputs, [h(i) for h, i in zip(heads, inputs, strict=True)])

    def accuracy(optimizer):
        model = trainer(build, optimizer, ["mse", "binary_crossentropy"])
        model.fit([area, x], [price, 1.0 * label], epochs=15, shuffle=False, verbose=0)
        return np.mean((model([area, x])[1] > 0.5) == label)

    theirs = accuracy(Adam(0.01))
    assert theirs > 0.98
    assert accuracy(make(name, 0.01, clip_level="auto")) > theirs - 0.01


@on_jax
def test_delays_with_a_tenth_of_the_batches_in_minutes_train_as_at_level_one():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 16, 8)).astype("float32")
    hours = 0.2 + 0.1 * x[..., :1] + 0.3 * (rng.lognormal(-0.6, 1.1, (2000, 16, 1)) - 1)
    y = hours * np.where(rng.random((2000, 1, 1)) < 0.1, 60, 1)
    x, y, hours = (each.reshape(2000 * 16, -1) for each in (x, y, hours))

    def error(optimizer):
        model = trainer(lambda: dense(8), optimizer, "mse")
        model.fit(x, y, 16, shuffle=False, verbose=0)
        return np.mean((model(x) - hours) ** 2)

    rate = WarmupLinearDecay(0.006, 2000, warmup_ratio=0)
    assert error(auto(rate)) < 1.05 * error(Adam(rate, global_clipnorm=1))


@on_jax
@pytest.mark.slow
def test_a_recurrent_net_that_starts_unstable_trains_as_at_level_one():
    """The adding problem. Its runs are chaotic, so this takes the mean of many."""
    rng, rows, steps = np.random.default_rng(0), np.arange(12_000), 1500
    x = np.stack([rng.random((len(rows), 40)), np.zeros((len(rows), 40))], -1)
    for start in (0, 20):
        x[rows, start + rng.integers(20, size=len(rows)), 1] = 1
    y = np.sum(x[..., :1] * x[..., 1:], axis=1)

    def build():
        start = keras.initializers.Identity(1.3)
        recurrent = layers.SimpleRNN(32, "relu", recurrent_initializer=start)
        return keras.Sequential([keras.Input((40, 2)), recurrent, layers.Dense(1)])

    def mean_loss(optimizer):
        model, losses = trainer(build, optimizer, "mse"), []
        optimizer.build(model.trainable_variables)
        fresh = [np.array(v.numpy()) for v in optimizer.variables]
        for seed in range(32):
            keras.utils.set_random_seed(seed)
            model.set_weights(build().get_weights())
            optimizer.set_weights(fresh)
            model.fit(x, y, 8, verbose=0)
            losses.append(model.evaluate(x[:500], y[:500], 500, verbose=0))
        return gmean(losses)

    rate = WarmupLinearDecay(0.012, steps, warmup_ratio=0)
    ours, theirs = mean_loss(auto(rate)), mean_loss(Adam(rate, global_clipnorm=1))
    assert ours < 3 * theirs


@pytest.mark.parametrize(
    "ours", [auto, lambda: Clipped(Adam(), clip_level="auto")], ids=["own", "wrapped"]
)
def test_the_first_two_steps_are_those_of_keras_level_of_one(ours):
    weights, gradients = problem(steps=2)
    expected = train(Adam(global_clipnorm=1), weights, gradients)
    assert_close(train(ours(), weights, gradients), expected, 1e-6)


@only_on("torch")
@pytest.mark.parametrize("name", CLIP_CLASSES)
def test_every_class_starts_as_it_does_at_level_one(name):
    weights, gradients = problem(steps=2)
    expected = train(make(name, clip_level=1, clip_mode="global"), weights, gradients)
    assert_close(train(make(name, clip_level="auto"), weights, gradients), expected)
