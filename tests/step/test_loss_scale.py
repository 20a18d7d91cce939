"""Under `mixed_float16`, Keras drops non-finite batches before we see them."""

import keras
import numpy as np
import pytest
from helpers import (
    KINDS,
    assert_close,
    count,
    fit,
    once,
    reloaded,
    sgd,
    skips,
    small_data,
    small_model,
)
from helpers.spoiled import assert_bad_batches_leave_no_trace, normalized

from keras_clipada import (
    ClipAdam,
    ClipMonitor,
    NonFiniteGuard,
    gradient_noise,
    gradient_outliers,
)

LossScaleOptimizer = keras.optimizers.LossScaleOptimizer
X, Y = small_data(rows=40 * 16)


def half_model(optimizer):
    keras.config.set_dtype_policy("mixed_float16")
    return small_model(optimizer)


def skipped(model):
    return count(model.optimizer.inner_optimizer.skipped_steps)


def assert_learns(model):
    y = X[:, :1]
    first, *_, last = fit(model, (X, y), epochs=3).history["loss"]
    assert last < first / 2


@pytest.mark.parametrize("kind", KINDS)
def test_with_no_callback_every_nan_batch_is_counted_and_warned_of(kind):
    model = half_model(sgd(kind))
    with pytest.warns(RuntimeWarning, match="skipped (40|4 of its last 4) ") as caught:
        fit(model, (X, Y * np.nan))
    assert any("skipped 40 " in str(warning.message) for warning in caught)
    assert skipped(model) == 40


@skips
@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_in_every_twelfth_batch_does_not_sink_the_scale(kind):
    model, x = half_model(sgd(kind, 0.01)), X.copy()
    x[16 :: 12 * 16, 0] = np.nan
    # Keras would halve the scale 40 times.
    fit(model, (x, Y), epochs=10)
    assert model.optimizer.dynamic_scale.numpy() >= 1
    assert_learns(model)


@pytest.mark.parametrize("guarded", [False, True])
def test_targets_that_need_a_scale_below_1_train_as_in_keras(guarded):
    stock = half_model(keras.optimizers.SGD(0.1, global_clipnorm=1.0))
    model = half_model(sgd("own", 0.1))
    fit(stock, (X, Y + 40_000))
    fit(model, (X, Y + 40_000), callbacks=[NonFiniteGuard()] * guarded)
    assert stock.optimizer.dynamic_scale.numpy() < 1
    assert count(model.optimizer.iterations) == count(stock.optimizer.iterations) > 0
    assert_close(model.get_weights(), stock.get_weights(), 1e-3)


def test_the_diagnostics_blame_no_clean_row_for_an_overflow_of_float16():
    data = X[:64].copy(), Y[:64] + 40_000
    data[0][5, 0] = np.nan

    def measure():
        model = small_model(ClipAdam())
        rows = gradient_outliers(model, *data)
        noise = gradient_noise(model, data[0][6:], data[1][6:], samples=20)
        return rows, noise

    exact_rows, exact_noise = measure()
    keras.config.set_dtype_policy("mixed_float16")
    rows, noise = measure()
    assert (rows.non_finite, rows.rows[0]) == (1, 5)
    assert_close([rows.norms[1:]], [exact_rows.norms[1:]], 1e-2)
    assert_close([noise.full_norm], [exact_noise.full_norm], 1e-2)


@once
def test_a_loaded_model_counts_them_too_and_the_monitor_warns(tmp_path):
    model = half_model(ClipAdam())
    fit(model)
    model, monitor = reloaded(model, tmp_path), ClipMonitor()
    with pytest.warns(RuntimeWarning) as caught:
        history = fit(model, (X, Y * np.nan), callbacks=[monitor]).history
    assert any("in a row" in str(warning.message) for warning in caught)
    assert history["skipped_steps"][0] >= 40
    assert monitor.trace["skipped"].all()


@pytest.mark.parametrize("guarded", [False, True])
def test_finding_the_scale_raises_no_alarm(guarded):
    model = half_model(LossScaleOptimizer(ClipAdam(), initial_scale=2.0**30))
    monitor = ClipMonitor()
    fit(model, (X, Y), callbacks=[monitor, *[NonFiniteGuard(3)] * guarded])
    assert 10 < count(model.optimizer.iterations) < 30
    assert skipped(model) == 0
    assert not monitor.trace["skipped"].any()


def test_under_the_guard_a_bad_batch_is_counted_and_costs_no_scale():
    models = (normalized(LossScaleOptimizer(ClipAdam(), 64.0)) for _ in range(2))
    assert_bad_batches_leave_no_trace(*models)


def no_gradient(y, prediction):
    """A finite loss whose gradient is NaN."""
    return keras.ops.sqrt(0 * prediction[:, 0])


# A finite loss does not tell a bad batch from an overflow, so the scale goes first.
@pytest.mark.parametrize(("loss", "batches"), [("mse", 25), (no_gradient, 36)])
def test_the_guard_stops_a_hopeless_run_and_the_model_can_go_on(loss, batches):
    model = half_model(None)
    model.compile(optimizer := LossScaleOptimizer(ClipAdam(0.01)), loss)
    before = model.get_weights()
    with pytest.warns(RuntimeWarning) as caught:
        fit(model, (X, Y * np.nan), callbacks=[NonFiniteGuard(patience=25)], epochs=9)
    assert any("stopped the training" in str(w.message) for w in caught)
    assert skipped(model) == batches
    assert_close(model.get_weights(), before, 0)
    model.compile(optimizer, "mse")
    assert_learns(model)


@once
@skips
def test_gradients_that_turn_nan_in_mid_run_stop_it_after_the_patience():
    model = half_model(ClipAdam(0.01))
    fit(model)
    model.compile(model.optimizer, no_gradient)
    with pytest.warns(RuntimeWarning, match="stopped the training: 30 "):
        fit(model, (X, Y), callbacks=[NonFiniteGuard(patience=30)])
    assert skipped(model) == 30


@once
@skips
def test_a_model_learns_again_after_a_long_run_of_nan():
    model = half_model(ClipAdam(0.01))
    fit(model, (X, Y * np.nan), epochs=5)
    assert_learns(model)


@once
@skips
def test_a_scale_that_was_saved_as_zero_comes_back():
    model = half_model(ClipAdam(0.01))
    fit(model)
    model.optimizer.dynamic_scale.assign(0.0)
    assert_learns(model)
