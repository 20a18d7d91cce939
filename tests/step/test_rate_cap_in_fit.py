"""`rate_cap` in `fit`: what it rescues, what it saves, and what the monitor says."""

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_resumes,
    everything,
    fit,
    once,
    small_data,
    small_model,
    values,
)

from keras_clipada import ClipAdam, ClipMonitor, Clipped, ClipSGD, WarmupLinearDecay

each_adam = pytest.mark.parametrize(
    "adam",
    [ClipAdam, lambda rate, **options: Clipped(keras.optimizers.Adam(rate), **options)],
    ids=["own", "wrapped"],
)


def alarms(caught):
    return [each for each in caught if each.category is RuntimeWarning]


@once
@pytest.mark.slow
def test_a_rate_that_ruins_adam_gives_the_tuned_loss():
    x = np.random.default_rng(0).normal(size=(2048, 4)).astype("float32")
    y = np.sin(2 * x[:, :1]) + np.abs(x[:, 1:2])

    def loss(rate, **options):
        keras.utils.set_random_seed(0)
        hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
        model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(1)])
        model.compile(ClipAdam(WarmupLinearDecay(rate, 192), **options), "mse")
        return fit(model, (x, y), 32, epochs=3).history["loss"][-1]

    tuned = min(loss(0.01), loss(0.03))
    assert loss(3.0) > 10 * tuned
    assert loss(3.0, rate_cap="auto") < 1.3 * tuned


@each_adam
def test_a_saved_model_resumes(adam, tmp_path):
    model = small_model(adam(1.0, rate_cap=0.25))
    fit(model, epochs=5)
    assert assert_resumes(model, tmp_path).optimizer.rate_cap == 0.25


@once
@each_adam
def test_weights_of_a_run_without_a_cap_load_with_a_warning(adam, tmp_path):
    first, second = small_model(adam(0.1)), small_model(adam(0.1, rate_cap="auto"))
    fit(first)
    first.save_weights(tmp_path / "model.weights.h5")
    with pytest.warns(UserWarning, match="rate.cap"):
        second.load_weights(tmp_path / "model.weights.h5")
    assert_close(values(second.weights), values(first.weights), 0)
    assert np.isfinite(fit(second).history["loss"][0])


@once
@each_adam
def test_a_run_that_starts_afresh_forgets_the_saved_cap(adam, tmp_path):
    first = small_model(adam(1.0, rate_cap="auto"))
    fit(first, epochs=3)
    first.save_weights(tmp_path / "model.weights.h5")
    loaded, fresh = (small_model(adam(2.0, rate_cap="auto")) for _ in range(2))
    loaded.load_weights(tmp_path / "model.weights.h5")
    fresh.set_weights(first.get_weights())
    fit(loaded)
    fit(fresh)
    assert_close(everything(loaded), everything(fresh), 0)


@each_adam
def test_reduce_on_plateau_lowers_a_capped_rate(adam):
    def last_move(factor):
        model = small_model(adam(10.0, rate_cap="auto"))
        # No epoch can improve by so much, so the rate falls after the sixth.
        plateau = keras.callbacks.ReduceLROnPlateau("loss", factor, 5, min_delta=1e9)
        fit(model, epochs=6, callbacks=[plateau])
        (before,) = values(model.weights[:1])
        fit(model, small_data(rows=16))
        return values(model.weights[:1])[0] - before

    np.testing.assert_allclose(last_move(0.5), 5 * last_move(0.1), atol=1e-5)


def test_mixed_float16_gives_about_the_steps_of_float32():
    def moves(policy):
        keras.config.set_dtype_policy(policy)
        optimizer = ClipAdam(10.0, rate_cap="auto")
        model = small_model(keras.optimizers.LossScaleOptimizer(optimizer, 64.0))
        before = values(model.weights)
        fit(model, epochs=3)
        return [a - b for a, b in zip(values(model.weights), before, strict=True)]

    expected = moves("float32")
    assert np.abs(expected[0]).max() > 0.02
    assert_close(moves("mixed_float16"), expected, 2e-3)


def test_the_monitor_logs_the_share_of_capped_weights():
    optimizer = ClipAdam(
        1.0,
        learning_rate_multipliers={"hidden": 1e-6},
        rate_cap="auto",
        track_variables=True,
    )
    monitor = ClipMonitor()
    history = fit(small_model(optimizer), callbacks=[monitor]).history
    assert history["capped_weights"] == pytest.approx([9 / 41])
    assert len(monitor.plot_variables().lines) == 4


@each_adam
def test_the_monitor_warns_of_a_high_rate_before_it_comes(adam):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch > 0

    model = small_model(adam(WarmupLinearDecay(3.0, 400, warmup_ratio=0.5)))
    with pytest.warns(RuntimeWarning, match=r"reaches (3|2\.99)\. .*cap=") as caught:
        run = fit(model, epochs=100, callbacks=[ClipMonitor(), Stop()])
    assert len(alarms(caught)) == 1
    assert "capped_weights" not in run.history


@once
def test_the_monitor_warns_of_a_rate_that_a_callback_raises():
    ramp = keras.callbacks.LearningRateScheduler(lambda epoch: 10.0 ** (epoch - 2))
    with pytest.warns(RuntimeWarning, match=r"rate reaches 1\. ") as caught:
        fit(small_model(ClipAdam()), epochs=4, callbacks=[ClipMonitor(), ramp])
    assert len(alarms(caught)) == 1


@once
@pytest.mark.parametrize(
    "build",
    [
        lambda: ClipAdam(0.1),
        lambda: ClipAdam(3.0, learning_rate_multipliers={"hidden": 0.01}),
        lambda: ClipSGD(3.0),
    ],
    ids=["a usual rate", "a low multiplier", "SGD"],
)
def test_the_monitor_is_silent_where_the_rate_may_be_sound(build, recwarn):
    model = small_model(build())
    fit(model, callbacks=[ClipMonitor()])
    assert not alarms(recwarn)
