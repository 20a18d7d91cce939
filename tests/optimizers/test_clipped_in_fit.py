"""`fit`, its callbacks and mixed precision work through `Clipped`."""

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    built,
    count,
    fit,
    small_data,
    small_model,
    values,
)
from helpers.inner import INNER, groups, needs_groups

from keras_clipada import ClipMonitor, Clipped

Adam, LossScaleOptimizer = keras.optimizers.Adam, keras.optimizers.LossScaleOptimizer
EMA = {"use_ema": True, "ema_momentum": 0.6}


@pytest.mark.parametrize("name", INNER)
def test_a_row_of_nan_costs_its_batch_and_the_monitor_counts_it(name):
    x, y = small_data()
    y[20] = np.nan
    model = small_model(Clipped(INNER[name](0.01), clip_level=1e4))
    # On TensorFlow, `fit` would lose what ScheduleFreeAdamW assigns in `build`.
    plain = built(INNER[name](0.01))
    with pytest.warns(RuntimeWarning, match="Clipped has skipped 1 update"):
        history = fit(model, (x, y), callbacks=[ClipMonitor()]).history
    fit(plain, (np.delete(x, range(16, 32), 0), np.delete(y, range(16, 32), 0)))
    assert_close(values(model.weights), values(plain.weights))
    assert (history["skipped_steps"], history["clip_level"]) == ([1], [1e4])


def test_a_rate_is_read_and_written_through():
    inner = Adam(0.5)
    optimizer = Clipped(inner)
    optimizer.learning_rate = 0.25
    assert_close(values([inner.learning_rate]), [0.25], 0)
    optimizer.learning_rate.assign(2.0)
    assert_close(values([inner.learning_rate]), [2], 0)


@pytest.mark.parametrize("scales_loss", [False, True])
def test_a_rate_scheduler_and_swapped_averages_give_what_they_give_in_keras(
    scales_loss,
):
    def run(optimizer):
        model = small_model(LossScaleOptimizer(optimizer) if scales_loss else optimizer)
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
            keras.callbacks.SwapEMAWeights(),
        ]
        history = fit(
            model, epochs=2, validation_data=small_data(), callbacks=callbacks
        )
        return [history.history["val_loss"], *values(model.weights)]

    assert_close(
        run(Clipped(Adam(0.1, **EMA))), run(Adam(0.1, global_clipnorm=1.0, **EMA))
    )


@needs_groups
def test_the_averages_of_groups_are_swapped_and_fit_can_be_called_again():
    def run(wrap):
        inner = groups(Adam(0.1), {".*kernel": Adam(0.1, **EMA)})
        model = small_model(wrap(inner))
        swap = keras.callbacks.SwapEMAWeights()
        return model, fit(model, validation_data=small_data(), callbacks=[swap]).history

    model, history = run(lambda inner: Clipped(inner, clip_level=None))
    assert history["val_loss"] == pytest.approx(run(lambda x: x)[1]["val_loss"], 1e-5)
    fit(model)
    assert count(model.optimizer.iterations) == 8


@needs_groups
def test_a_rate_scheduler_reaches_each_group():
    inner = groups(Adam(0.5), {".*kernel": Adam(2.0)})
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    fit(small_model(Clipped(inner)), callbacks=[halve])
    assert sorted(float(group.learning_rate) for group in inner.optimizers) == [0.25, 1]


def test_mixed_float16_clips_the_unscaled_gradient():
    def run():
        model = small_model(Clipped(keras.optimizers.SGD(0.1), clip_level=2.0))
        if isinstance(model.optimizer, LossScaleOptimizer):
            # The default would spend the first steps on finding a scale.
            model.optimizer.initial_scale = 64.0
        history = fit(model, callbacks=[ClipMonitor()]).history
        assert count(model.optimizer.iterations) == 4
        return model, [*history["clip_rate"], *model.get_weights()]

    _, expected = run()
    keras.config.set_dtype_policy("mixed_float16")
    model, actual = run()
    assert isinstance(model.optimizer, LossScaleOptimizer)
    assert_close(actual, expected, 2e-3)


def test_the_monitor_numbers_batches_from_the_start_of_a_rescued_run():
    model, (x, y) = small_model(Adam()), small_data()
    fit(model)
    model.compile(Clipped(model.optimizer), "mse")
    y[40], monitor = 1e6, ClipMonitor()
    fit(model, (x, y), callbacks=[monitor])
    assert monitor.spike.step == 4 + 2
