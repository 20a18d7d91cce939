"""A level that is a schedule or a variable."""

import itertools

import keras
import numpy as np
import pytest
from helpers import (
    KINDS,
    assert_close,
    assert_resumes,
    count,
    fit,
    make,
    once,
    problem,
    reference,
    sgd,
    small_model,
    stepper,
    train,
    values,
)

from keras_clipada import ClipAdam, ClipMonitor

pytestmark = pytest.mark.usefixtures("either_path")

schedules = keras.optimizers.schedules


def halving():
    return schedules.ExponentialDecay(2.0, 1, 0.5)


def clipped_in_turn(gradients, levels, mode):
    pairs = zip(gradients, levels, strict=True)
    return [reference.clip(each, level, mode) for each, level in pairs]


def descended(weights, gradients):
    return reference.run("ClipSGD", weights, gradients, learning_rate=1.0)


@pytest.mark.parametrize(
    ("kind", "mode"), list(itertools.product(KINDS, reference.MODES))
)
def test_a_schedule_sets_the_level_of_each_step(kind, mode):
    weights, gradients = problem()
    clipped = clipped_in_turn(gradients, 2 * 0.5 ** np.arange(6), mode)
    optimizer = sgd(kind, clip_level=halving(), clip_mode=mode)
    trained = train(optimizer, weights, gradients, compiled=True)
    assert_close(trained, descended(weights, clipped))


@once
@pytest.mark.parametrize("mode", reference.MODES)
@pytest.mark.parametrize("name", ["ClipAdam", "ClipRAdaGradD"])
def test_the_adaptive_classes_see_the_same_clipped_gradients(name, mode):
    weights, gradients = problem(3, [(1100, 1000), (4,), ()])
    clipped = clipped_in_turn(gradients, [2, 1, 0.5], mode)
    clipped = [[np.asarray(g, "float32") for g in each] for each in clipped]
    assert_close(
        train(make(name, clip_level=halving(), clip_mode=mode), weights, gradients),
        train(make(name, clip_level=None), weights, clipped),
        1e-4,
    )


@once
@pytest.mark.parametrize("kind", KINDS)
def test_under_accumulation_a_level_keeps_the_time_of_a_scheduled_rate(kind):
    gradients = [[np.float32(100)]] * 6
    by_rate = sgd(kind, halving(), gradient_accumulation_steps=2)
    by_level = sgd(kind, clip_level=halving(), gradient_accumulation_steps=2)
    assert_close(train(by_level, [0.0], gradients), train(by_rate, [0.0], gradients))


@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_step_follows_a_variable(kind):
    level, x = keras.Variable(1.0, trainable=False), keras.Variable([0.0, 0.0])
    optimizer = sgd(kind, clip_level=level)
    step = stepper(optimizer, [x], compiled=True)
    # A level that is not positive lets nothing through.
    for value, expected in [(1, 1), (2, 3), (10, 8), (0, 8), (-1, 8), (np.nan, 8)]:
        level.assign(value)
        step([[-3.0, -4.0]])
        assert_close(values([x]), [[0.6 * expected, 0.8 * expected]])
    assert count(optimizer.clipped_steps) == 5


def test_a_callback_can_set_the_level_of_each_batch():
    class Halve(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            self.model.optimizer.clip_level.assign(2 * 0.5**batch)

    model = small_model(sgd("wrapped", 0.1, clip_level=keras.Variable(9.0)))
    scheduled = small_model(sgd("own", 0.1, clip_level=halving()))
    history = fit(model, callbacks=[Halve(), ClipMonitor()]).history
    fit(scheduled)
    assert_close(values(model.weights), values(scheduled.weights))
    assert history["clip_level"] == [0.25]


@once
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("level", [halving, lambda: keras.Variable(5.0)])
def test_a_saved_model_goes_on_from_its_level(tmp_path, kind, level):
    model = small_model(sgd(kind, 0.1, clip_level=level()))
    fit(model)
    if isinstance(model.optimizer.clip_level, keras.Variable):
        model.optimizer.clip_level.assign(0.05)
    loaded = assert_resumes(model, tmp_path)
    assert type(loaded.optimizer.clip_level) is type(model.optimizer.clip_level)


@pytest.mark.parametrize("value", [[1.0, 2.0], 1])
def test_a_variable_must_be_one_float(value):
    with pytest.raises(ValueError, match="`clip_level` must be a scalar float"):
        ClipAdam(clip_level=keras.Variable(value, trainable=False))
