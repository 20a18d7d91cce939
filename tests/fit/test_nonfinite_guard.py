"""`NonFiniteGuard`: a run with bad batches ends as the run without them does."""

import warnings

import keras
import numpy as np
import pytest
from helpers import (
    KERAS,
    KINDS,
    assert_close,
    count,
    finish_all,
    fit,
    once,
    only_on,
    several_steps,
    sgd,
    skips,
    small_data,
    small_model,
    spoiled,
    start_python,
    values,
)
from helpers.known_norms import linear_model, run
from helpers.spoiled import assert_bad_batches_leave_no_trace, normalized

from keras_clipada import ClipAdam, ClipSGD, NonFiniteGuard


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"steps_per_execution": 3}, marks=several_steps),
        pytest.param({"jit_compile": True}, marks=only_on("tensorflow")),
    ],
    ids=str,
)
def test_statistics_loss_and_metrics_are_those_of_the_other_batches(kind, options):
    model = normalized(sgd(kind, 0.1), **options)
    assert_bad_batches_leave_no_trace(model, normalized(sgd(kind, 0.1)))


@skips
@pytest.mark.parametrize("eager", [False, True])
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
    assert_bad_batches_leave_no_trace(spoiled.recurrent(), spoiled.recurrent())


@once
@skips
def test_an_epoch_with_no_good_batch_has_no_loss_rather_than_a_perfect_one():
    x, y = small_data()
    options = {"validation_data": (x, y), "callbacks": [NonFiniteGuard()]}
    history = fit(normalized(), (x * np.nan, y), **options).history
    assert np.isnan([history["loss"], history["mae"]]).all()
    assert np.isfinite(history["val_loss"])


def test_it_stops_after_so_many_skips_in_a_row_and_not_for_shorter_runs():
    norms = [np.nan, np.nan, 1, np.nan, np.nan, 1, 1, *[np.nan] * 5, 1]
    model = linear_model(ClipSGD())
    with pytest.warns(RuntimeWarning) as caught:
        history = run(model, norms, NonFiniteGuard(patience=3), epochs=2)
    assert any("stopped the training: 3 updates" in str(w.message) for w in caught)
    assert (len(history["loss"]), count(model.optimizer.iterations)) == (1, 10)


@skips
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


def y_log_y(y, prediction):
    """At y = 0 this loss is NaN, and its gradient is not."""
    return (y - prediction) ** 2 + y * keras.ops.log(y)


@once
@pytest.mark.parametrize(("loss", "bad"), [("mae", np.nan), (y_log_y, 0.0)])
def test_a_nan_loss_with_a_finite_gradient_is_kept_whole_and_counted(loss, bad):
    check_nan_loss(loss, bad)


@only_on("jax", "tensorflow")
def test_a_compiled_step_keeps_and_counts_such_a_batch_too():
    check_nan_loss(y_log_y, 0.0)


@skips
@only_on("jax", "tensorflow")
def test_nan_targets_under_mae_end_as_without_the_guard_on_any_backend():
    """The sign of NaN, and so this gradient, differs between backends."""
    with warnings.catch_warnings(action="ignore"):
        (plain, _), (guarded, loss) = (
            with_bad_targets("mae", np.nan, *guard)
            for guard in ([], [NonFiniteGuard()])
        )
    assert_close(values(guarded.trainable_weights), values(plain.trainable_weights))
    has_skipped = count(guarded.optimizer.skipped_steps) > 0
    assert loss > 0 if has_skipped else np.isnan(loss)
    if not has_skipped:
        assert_close(guarded.get_weights(), plain.get_weights())


def with_bad_targets(loss, bad, *callbacks):
    model, (x, y) = normalized(), small_data()
    model.compile(ClipAdam(), loss)
    y = abs(y)
    y[[0, 20, 60]] = bad
    return model, fit(model, (x, y), callbacks=list(callbacks)).history["loss"][0]


def check_nan_loss(loss, bad):
    with pytest.warns(RuntimeWarning, match="NonFiniteGuard kept 3 batch"):
        guarded, logged = with_bad_targets(loss, bad, NonFiniteGuard())
    assert np.isnan(logged)
    assert_close(guarded.get_weights(), with_bad_targets(loss, bad)[0].get_weights())


def test_two_guards_are_as_one(monkeypatch):
    model, made = normalized(), []
    make = model.make_train_function
    monkeypatch.setattr(
        model, "make_train_function", lambda **force: made.append(make(**force))
    )
    assert_bad_batches_leave_no_trace(model, normalized(), guards=2)
    # Once for `fit`, and once for the guards.
    assert len(made) == 2


@skips
def test_a_stopped_run_keeps_its_backup_and_a_finished_one_does_not(tmp_path):
    model, (x, y) = small_model(ClipAdam()), small_data()
    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    callbacks = [backup, NonFiniteGuard(patience=6)]
    with pytest.warns(RuntimeWarning, match="stopped the training"):
        fit(model, (x * np.nan, y), epochs=4, callbacks=callbacks)
    assert fit(model, epochs=4, callbacks=callbacks).epoch == [2, 3]
    assert not (tmp_path / "backup").exists()


WITH_NNX = """
import keras
from helpers import dirty, spoiled
assert keras.config.is_nnx_enabled()
spoiled.assert_bad_batches_leave_no_trace(spoiled.normalized(), spoiled.normalized())
spoiled.assert_state_stays_finite(spoiled.normalized(), spoiled.normalized())
x, y = dirty.table()
dirty.assert_trains_as_without_bad_rows(dirty.net, (dirty.spoiled(x), y))
"""


@only_on("jax")
@pytest.mark.skipif(KERAS < (3, 16), reason="needs the Keras that fits this Flax")
def test_with_nnx_enabled_the_callbacks_and_the_default_work():
    # Flax 0.12.12 does not import with JAX 0.12, which Python 3.12 and later get.
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    finish_all([start_python("-c", WITH_NNX, KERAS_NNX_ENABLED="true")])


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
