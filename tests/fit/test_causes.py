"""The cause of a NaN is named at once, with its remedy."""

import warnings

import keras
import numpy as np
import pytest
from helpers import assert_close, count, only_on, several_steps, values
from helpers.dirty import compiled
from helpers.nan_bugs import BUGS, X, Y, changed, dense, hidden_nan, stack

from keras_clipada import ClipAdam, ClipRows, gradient_outliers

layers, ops = keras.layers, keras.ops


@pytest.fixture
def told(capsys):
    """Fit, and return all that the user has been told before each batch, and in all."""

    def fit(model, x, y, clips_rows=True, **options):
        texts, printed = [], []
        with warnings.catch_warnings(record=True, action="always") as caught:

            def note(batch=None, logs=None):
                printed.append(capsys.readouterr().out)
                texts.append(" ".join([*printed, *(str(w.message) for w in caught)]))

            last = keras.callbacks.LambdaCallback(on_train_batch_begin=note)
            callbacks = [*[ClipRows()] * clips_rows, last]
            model.fit(
                x, y, 32, verbose=0, shuffle=False, callbacks=callbacks, **options
            )
            note()
        return texts

    return fit


@pytest.mark.parametrize("name", BUGS)
def test_clip_rows_names_the_cause_within_the_first_batches(name, told):
    make, words = BUGS[name]
    texts = told(*make())
    early = texts[0] if "before any step" in words else texts[:4][-1]
    assert [each for each in words if each not in early] == []
    assert "diverged" not in texts[-1]
    assert "learning rate" not in texts[-1]


@pytest.mark.parametrize("name", BUGS)
def test_gradient_outliers_gives_the_same_cause(name):
    make, words = BUGS[name]
    report = gradient_outliers(*make(), verbose=False)
    (cause,) = report.causes
    assert [each for each in words if each not in cause + "before any step"] == []
    assert cause in repr(report)
    assert f"({report.reasons[0]})" in repr(report)
    if "ctc" in name:
        assert (report.non_finite, list(report.rows[:2])) == (2, [40, 90])


def test_a_lone_nan_in_the_last_batch_or_in_validation_is_named(told):
    validation = X, changed(Y, 100, np.inf)
    text = told(dense(), changed(X, (-1, 2), np.nan), Y, validation_data=validation)[-1]
    assert "The input has NaN in column 2, in 1 of a batch's 32 rows" in text
    assert "The target has an infinity" in text


@several_steps
def test_with_several_steps_an_execution(told):
    model = dense(steps_per_execution=3)
    text = told(model, changed(X, ([40, 130, 250], 2), np.nan), Y)[-1]
    assert text.count("The input has NaN in column 2") == 1


def test_a_column_whose_nan_the_model_handles_gets_no_blame(told):
    front = layers.Lambda(
        lambda x: ops.concatenate([ops.nan_to_num(x[:, :1]), x[:, 1:]], 1)
    )
    x = changed(changed(X, (slice(None, None, 2), 0), np.nan), (4, 3), np.nan)
    assert "has NaN in column 3, in 1 of" in told(dense(front), x, Y)[-1]


def test_nor_does_one_whose_rows_all_lack_their_target(told):
    front = layers.Lambda(ops.nan_to_num)
    text = told(dense(front), changed(X, 4, np.nan), changed(Y, 4, np.nan))[-1]
    assert "The target has NaN" in text
    assert "The input" not in text


def test_the_infinities_of_a_mask_get_no_blame(told):
    x = keras.Input((4,))
    masked = layers.Lambda(lambda x: ops.where(x > 2.5, -np.inf, x), name="mask")(x)
    y = layers.Dense(1)(ops.softmax(masked)) + ops.log(abs(x[:, :1]))
    data = changed(changed(X, (slice(None, None, 2), 1), 3), (4, 0), 0)
    text = told(compiled(keras.Model(x, y)), data, Y)[-1]
    assert "The operation Log is the first to give an infinity, in 1 of" in text
    assert "'mask'" not in text


def test_two_causes_in_one_batch(told):
    def loss(y, p):
        return (ops.sqrt(y) - p) ** 2

    text = told(dense(loss=loss), changed(X, (1, 1), np.nan), changed(abs(Y), 2, -4))[
        -1
    ]
    assert "The input has NaN in column 1" in text
    assert "The targets there are all -4" in text


@pytest.mark.parametrize("optimizer", [keras.optimizers.SGD, ClipAdam])
def test_weights_that_once_gave_finite_results_have_diverged(optimizer, told):
    model = stack((4,), layers.Dense(8), layers.Dense(8), layers.Dense(1))
    model.compile(optimizer(1e7), "mse")
    assert "The model has diverged" in told(model, X, Y, epochs=2)[-1]


def test_rows_that_fail_only_later_are_no_divergence(told):
    x = X * np.where(np.arange(len(X)) < 64, 1, 1e12)[:, None].astype("float32")
    text = told(dense(layers.Lambda(lambda x: x**4, name="power")), x, Y)[-1]
    assert "'power' (Lambda) is the first to give an infinity" in text
    assert "diverged" not in text


def test_a_search_leaves_the_run_as_it_was(told, monkeypatch):
    def make():
        front = layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5)
        return dense(*front, loss=hidden_nan)

    def run():
        keras.utils.set_random_seed(0)
        model = make()
        text = told(model, X, changed(Y, 3, np.nan), epochs=2)[-1]
        return values(model.variables), "backward pass" in text

    state, is_named = run()
    monkeypatch.setattr("keras_clipada._fit.causes.watch._ATTEMPTS", ())
    expected, is_named_again = run()
    assert (is_named, is_named_again) == (True, False)
    assert_close(state, expected, 0)


@pytest.mark.parametrize("name", ["distance_of_identical_pairs", "masking_of_nan"])
def test_without_a_callback_most_updates_skipped_are_told_in_the_first_epoch(
    name, told
):
    make, words = BUGS[name]
    texts = told(*make(), clips_rows=False)
    assert "has skipped 4 of its last 4 updates" in texts[5]
    assert all(each in texts[5] for each in words)
    assert texts[-1].count("hardly learning") == 1


def test_that_holds_for_an_epoch_of_two_batches(told):
    texts = told(dense(), X[:64] * np.nan, Y[:64], clips_rows=False, epochs=3)
    assert "has skipped 2 of its last 2 updates" in texts[2]


def test_a_few_skips_are_told_only_at_the_end(told):
    texts = told(dense(), changed(X, 0, np.nan), Y, clips_rows=False, epochs=2)
    assert "skipped" not in texts[-2]
    assert "has skipped 2 update(s)" in texts[-1]


@pytest.mark.parametrize("place", ["input", "target"])
def test_a_nan_under_binary_cross_entropy_costs_one_step(place, told):
    x, y = X, np.float32(Y > 0)
    bad = (
        (changed(x, 40, np.nan), y) if place == "input" else (x, changed(y, 40, np.nan))
    )
    metrics = ["binary_crossentropy", "accuracy", "auc"]
    model = dense(activation="sigmoid", loss="bce", metrics=metrics)
    told(model, *bad, clips_rows=False)
    assert count(model.optimizer.skipped_steps) == 1
    assert all(np.isfinite(w).all() for w in model.get_weights())


@only_on("torch")
def test_pytorch_still_refuses_a_label_that_is_no_probability():
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        dense(activation="sigmoid", loss="bce").fit(X, np.sign(Y), verbose=0)


def test_a_lone_nan_in_float16_is_counted_and_leaves_the_scale(told):
    keras.config.set_dtype_policy("mixed_float16")
    model = dense()
    texts = told(model, changed(X, [40, 100], np.nan), Y / 4, clips_rows=False)
    assert "has skipped 2 update(s)" in texts[-1]
    assert float(model.optimizer.dynamic_scale.numpy()) == 2**15
    assert np.isnan(model.history.history["loss"][0])
