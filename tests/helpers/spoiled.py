"""A fit with bad batches, beside the same fit without them."""

import keras
import numpy as np
import pytest

from helpers import assert_close, count, fit, small_data, small_model
from keras_clipada import ClipAdam, ClipSGD, NonFiniteGuard

BATCH = 16
BAD_BATCHES = [0, 4]


def normalized(optimizer=None, **options):
    model = keras.Sequential(
        [
            keras.Input((3,)),
            keras.layers.BatchNormalization(momentum=0.5),
            small_model(),
        ]
    )
    model.compile(optimizer or ClipAdam(), "mse", metrics=["mae"], **options)
    return model


def recurrent():
    keras.utils.set_random_seed(0)
    layer = keras.layers.SimpleRNN(1, stateful=True, unroll=True)
    shape = keras.layers.Reshape((3, 1))
    model = keras.Sequential([keras.Input((3,), BATCH), shape, layer])
    model.compile(ClipSGD(), "mse")
    return model


def data(value=np.nan):
    """Return the rows with a bad feature in two batches, and the other batches."""
    x, y = small_data(rows=6 * BATCH)
    is_good = ~np.isin(np.arange(len(x)) // BATCH, BAD_BATCHES)
    # One row is the first of its batch and one the last, so they reach two replicas.
    x[[0, 5 * BATCH - 1], 1] = value
    return (x, y), (x[is_good], y[is_good])


def assert_bad_batches_leave_no_trace(model, reference, guards=1):
    """Fit `model` with the bad batches and the guard, and `reference` with neither."""
    (bad, good), seen = data(), []
    guards = [NonFiniteGuard() for _ in range(guards)]
    reader = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: seen.append(logs)
    )
    with pytest.warns(RuntimeWarning, match="has skipped 2 ") as caught:
        history = fit(model, bad, BATCH, callbacks=[reader, *guards]).history
    assert not any("NonFiniteGuard" in str(warning.message) for warning in caught)
    expected = fit(reference, good, BATCH).history
    assert_close(model.get_weights(), reference.get_weights())
    assert_close([history[k] for k in expected], expected.values())
    assert np.isfinite([logs["loss"] for logs in seen]).all()
    optimizer = model.optimizer
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        for name in ("dynamic_scale", "step_counter"):
            assert count(getattr(optimizer, name)) == count(
                getattr(reference.optimizer, name)
            )


def assert_state_stays_finite(model, reference, value=np.nan):
    """Fit `model` with the bad batches, `reference` without, and use no callback."""
    bad, good = data(value)
    with pytest.warns(RuntimeWarning, match="has skipped 2 "):
        history = fit(model, bad, BATCH).history
    fit(reference, good, BATCH)
    assert_close(model.get_weights(), reference.get_weights())
    return history
