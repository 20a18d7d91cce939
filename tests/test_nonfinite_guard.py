"""`NonFiniteGuard`: a run with bad batches ends as the run without them does."""

import keras
import numpy as np
import pytest
import spoiled
from helpers import (
    KINDS,
    assert_close,
    count,
    fit,
    once,
    only_on,
    several_steps,
    sgd,
    skips,
    small_data,
    small_model,
    values,
)
from known_norms import linear_model, run
from spoiled import assert_bad_batches_leave_no_trace, normalized

from keras_clipada import ClipAdam, ClipSGD, NonFiniteGuard


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow(unless=lambda kind: kind == "own")
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"steps_per_execution": 3}, marks=several_steps),
        pytest.param(
            {"jit_compile": True}, marks=[only_on("tensorflow"), pytest.mark.slow]
        ),
    ],
    ids=str,
)
def test_statistics_loss_and_metrics_are_those_of_the_other_batches(kind, options):
    model = normalized(sgd(kind, 0.1), **options)
    assert_bad_batches_leave_no_trace(model, normalized(sgd(kind, 0.1)))


@skips
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.slow(unless=lambda eager: not eager)
def test_the_batch_that_builds_the_model_is_guarded_too(eager):
    model = keras.Sequential([keras.layers.BatchNormalization(momentum=0.5)])
    model.compile(ClipAdam(), "mse", metrics=["mae"], run_eagerly=eager)
    x = np.float32([[np.nan], [1], [2], [4]])
    history = fit(model, (x, np.ones((4, 1))), 2, callbacks=[NonFiniteGuard()]).history
    assert_close(values(model.non_trainable_weights), [[1.5], [1]])
    # The good batch is normalized to -1 and 1.
    assert_close([history["loss"], history["mae"]], [[2], [1]], 2e-3)


@once
@skips
def test_an_overflow_in_the_statistics_is_undone_though_the_loss_is_finite():
    model = normalized()
    fit(model, spoiled.data(1e25)[0], callbacks=[NonFiniteGuard()])
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@once
def test_without_the_guard_the_warning_says_why_predictions_are_nan():
    model, (bad, good) = normalized(), spoiled.data()
    with pytest.warns(RuntimeWarning, match="BatchNormalization.*NonFiniteGuard"):
        fit(model, bad)
    assert np.isnan(model.predict(good[0], verbose=0)).all()


@once
@skips
def test_one_bad_batch_of_a_window_is_undone_alone():
    model, reference = normalized(ClipSGD(gradient_accumulation_steps=3)), normalized()
    bad, good = spoiled.data()
    fit(model, bad, callbacks=[NonFiniteGuard()])
    fit(reference, good)
    assert_close(*(values(m.non_trainable_weights) for m in (model, reference)))


@once
def test_on_clean_data_it_changes_nothing_even_with_a_metric_that_is_nan():
    def never(y, prediction):
        return y * np.nan

    ends = []
    for callbacks in ([], [NonFiniteGuard()]):
        model = normalized()
        model.compile(ClipAdam(), "mse", metrics=[never])
        losses = fit(model, callbacks=callbacks).history["loss"]
        ends.append([losses, *model.get_weights()])
    assert_close(*ends, 0)


@skips
@only_on("tensorflow")
def test_a_stateful_layer_does_not_carry_the_nan_into_later_batches():
    def recurrent():
        keras.utils.set_random_seed(0)
        layer = keras.layers.SimpleRNN(1, stateful=True, unroll=True)
        shape = keras.layers.Reshape((3, 1))
        model = keras.Sequential([keras.Input((3,), spoiled.BATCH), shape, layer])
        model.compile(ClipSGD(), "mse")
        return model

    assert_bad_batches_leave_no_trace(recurrent(), recurrent())


@once
@skips
def test_an_epoch_with_no_good_batch_has_no_loss_rather_than_a_perfect_one():
    x, y = small_data()
    options = {"validation_data": (x, y), "callbacks": [NonFiniteGuard()]}
    history = fit(normalized(), (x * np.nan, y), **options).history
    assert np.isnan([history["loss"], history["mae"]]).all()
    assert np.isfinite(history["val_loss"])


@pytest.mark.slow("tensorflow")
def test_it_stops_after_so_many_skips_in_a_row_and_not_for_shorter_runs():
    norms = [np.nan, np.nan, 1, np.nan, np.nan, 1, 1, *[np.nan] * 5, 1]
    model = linear_model(ClipSGD())
    with pytest.warns(RuntimeWarning) as caught:
        history = run(model, norms, NonFiniteGuard(patience=3), epochs=2)
    assert any("stopped the training: 3 updates" in str(w.message) for w in caught)
    assert (len(history["loss"]), count(model.optimizer.iterations)) == (1, 10)


@skips
@pytest.mark.slow("tensorflow")
def test_it_compiles_once_and_leaves_the_model_unguarded_even_after_an_error():
    traces = []

    def loss(y, prediction):
        traces.append(1)
        return keras.losses.mean_squared_error(y, prediction)

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    model, (x, y) = small_model(), small_data()
    model.compile(ClipSGD(), loss)
    y[0] = np.nan
    assert np.isfinite(fit(model, (x, y), callbacks=[NonFiniteGuard()]).history["loss"])
    traces.clear()
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(model, (x, y), callbacks=[NonFiniteGuard(), stop])
    # PyTorch runs the Python code for the one batch.
    assert len(traces) == (keras.backend.backend() == "torch")
    assert np.isnan(fit(model, (x, y)).history["loss"])


@skips
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow("tensorflow", unless=lambda kind: kind == "own")
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.slow(unless=lambda value: np.isnan(value))
def test_a_float8_layer_s_history_stays_finite_with_no_guard(kind, value):
    dense = keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((3,)), dense])
    dense.quantize("float8")
    model.compile(sgd(kind, 0.1), "mse")
    bad, good = spoiled.data(value)
    fit(model, bad)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert dense.inputs_amax_history.numpy().max() == abs(good[0]).max()


@once
@pytest.mark.parametrize(
    "make", [keras.optimizers.Adam, lambda: ClipAdam(skip_nonfinite=False)]
)
def test_an_optimizer_that_does_not_skip_is_refused(make):
    with pytest.raises(ValueError, match=r"skip_nonfinite=True.*Received: .*Adam"):
        fit(small_model(make()), callbacks=[NonFiniteGuard()])


@pytest.mark.parametrize("patience", [0, 2.5, None, True])
def test_patience_is_a_positive_integer(patience):
    with pytest.raises(ValueError, match="`patience`"):
        NonFiniteGuard(patience)
