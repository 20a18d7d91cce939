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
from spoiled import assert_bad_batches_leave_no_trace, normalized

from keras_clipada import ClipAdam, ClipMonitor, NonFiniteGuard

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
@pytest.mark.slow(unless=lambda kind: kind == "own")
def test_with_no_callback_every_nan_batch_is_counted_and_warned_of(kind):
    model = half_model(sgd(kind))
    with pytest.warns(RuntimeWarning, match="skipped 40 .*loss scale.*NonFiniteGuard"):
        fit(model, (X, Y * np.nan))
    assert skipped(model) == 40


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
@pytest.mark.slow(unless=lambda guarded: guarded)
def test_finding_the_scale_raises_no_alarm(guarded):
    model = half_model(LossScaleOptimizer(ClipAdam(), initial_scale=2.0**30))
    monitor = ClipMonitor()
    fit(model, (X, Y), callbacks=[monitor, *[NonFiniteGuard(3)] * guarded])
    assert 10 < count(model.optimizer.iterations) < 30
    assert skipped(model) == 0
    assert not monitor.trace["skipped"].any()


@pytest.mark.slow("tensorflow")
def test_under_the_guard_a_bad_batch_is_counted_and_costs_no_scale():
    models = (normalized(LossScaleOptimizer(ClipAdam(), 64.0)) for _ in range(2))
    assert_bad_batches_leave_no_trace(*models)


def no_gradient(y, prediction):
    """A finite loss whose gradient is NaN."""
    return keras.ops.sqrt(0 * prediction[:, 0])


@pytest.mark.parametrize("loss", ["mse", no_gradient])
@pytest.mark.slow(unless=lambda loss: loss == "mse")
@pytest.mark.slow("tensorflow")
def test_the_guard_stops_a_hopeless_run_with_a_usable_scale(loss):
    model = half_model(None)
    model.compile(ClipAdam(0.01), loss)
    before = model.get_weights()
    with pytest.warns(RuntimeWarning) as caught:
        fit(model, (X, Y * np.nan), callbacks=[NonFiniteGuard(patience=25)], epochs=9)
    assert any("stopped the training: 25" in str(w.message) for w in caught)
    assert (skipped(model), count(model.optimizer.dynamic_scale)) == (25, 2**15)
    assert_close(model.get_weights(), before, 0)
    if loss == "mse":
        assert_learns(model)


@once
@skips
def test_the_guard_revives_a_scale_that_an_earlier_fit_took_to_zero():
    model = half_model(ClipAdam(0.01))
    fit(model, (X, Y * np.nan), epochs=5)
    assert model.optimizer.dynamic_scale.numpy() == 0
    fit(model, callbacks=[NonFiniteGuard()])
    assert_learns(model)
