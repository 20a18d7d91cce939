"""A target that is NaN costs only its own term, as with a mask written by hand."""

import keras
import numpy as np
import pytest
from helpers import assert_close, values
from helpers.dirty import (
    assert_no_harm,
    compiled,
    fit_plain,
    fit_rows,
    net,
    table,
    twice,
)
from helpers.nan_bugs import changed, sound_mask

layers, ops = keras.layers, keras.ops
X, Y = table(rows=128)
WIDE = np.hstack([Y, -Y, X[:, 1:2]])
# No row lacks all three.
GAPS = np.random.default_rng(1).random(WIDE.shape) < [0.3, 0.4, 0]


def by_hand(entries):
    """Return a loss that is the mean of `entries(y, p)` over the targets present."""

    def loss(y, p):
        is_there = ops.cast(~ops.isnan(y), "float32")
        return ops.sum(is_there * entries(ops.nan_to_num(y), p)) / ops.sum(is_there)

    return loss


def predictions(model, x=X):
    return keras.tree.map_structure(ops.convert_to_numpy, model(x))


def two_heads(loss, second=1, **options):
    x = keras.Input((4,))
    hidden = layers.Dense(8, "tanh")(x)
    heads = {
        "a": layers.Dense(1, name="a")(hidden),
        "b": layers.Dense(second, name="b")(hidden),
    }
    return compiled(keras.Model(x, heads), loss, **options)


def squares(y, p):
    return (y - p) ** 2


def test_a_head_that_is_labelled_on_a_tenth_of_the_rows():
    y = {"a": Y, "b": changed(-Y, np.arange(len(Y)) % 10 > 0, np.nan)}
    metrics = {"a": ["mae"], "b": ["mae", keras.metrics.R2Score(name="r2")]}
    keras.utils.set_random_seed(0)
    model = two_heads({"a": "mse", "b": "mse"}, metrics=metrics)
    keras.utils.set_random_seed(0)
    reference = two_heads({"a": "mse", "b": by_hand(squares)})

    history = fit_rows(model, X, y, validation_data=(X, y))
    expected = fit_plain(reference, X, y, validation_data=(X, y))

    assert history["rows_left_out"] == history["val_rows_left_out"] == [0]
    assert history["targets_missing"] == [np.isnan(y["b"]).sum()]
    assert history["gradients_mended"] == [0]
    assert_close(values(model.weights), values(reference.weights))
    assert_close([history[name] for name in expected], expected.values())
    errors = {name: p - y[name] for name, p in predictions(model).items()}
    assert_close(history["val_a_mae"], [np.mean(abs(errors["a"]))])
    assert_close(history["val_b_mae"], [np.nanmean(abs(errors["b"]))])
    r2 = 1 - np.nanmean(errors["b"] ** 2) / np.nanvar(y["b"])
    assert_close(history["val_b_r2"], [r2], 1e-3)


def pinball(y, p):
    return ops.maximum(0.9 * (y - p), 0.1 * (p - y))


def logistic(y, p):
    return ops.softplus(p) - y * p


def by_column(y, p):
    return squares(y, p) * ops.array([1, 2, 0.5])


LOSSES = {
    "mse": ("mse", squares),
    "logits": (keras.losses.BinaryCrossentropy(True), logistic),
    "own": (lambda y, p: ops.mean(pinball(y, p), -1), pinball),
    "unreduced": (pinball, pinball),
    "by column": (
        lambda y, p: ops.mean(by_column(y, p), -1),
        by_column,
    ),
    "one number": (lambda y, p: ops.mean(squares(y, p)), squares),
}


@pytest.mark.filterwarnings("ignore:ClipRows is not watching for wild")
@pytest.mark.parametrize("name", LOSSES)
def test_the_other_entries_of_a_row_train(name):
    y = changed(np.float32(WIDE > 0) if name == "logits" else WIDE, GAPS, np.nan)
    loss, entries = LOSSES[name]
    model, reference = twice(lambda: net(outputs=3))
    history = fit_rows(compiled(model, loss), X, y)
    expected = fit_plain(compiled(reference, by_hand(entries)), X, y)
    assert (history["rows_left_out"], history["targets_missing"]) == ([0], [GAPS.sum()])
    assert_close(values(model.weights), values(reference.weights))
    assert_close(history["loss"], expected["loss"])


def test_probabilities_and_their_metrics():
    y = changed(np.float32(WIDE > 0), GAPS, np.nan)
    metrics = [
        *("binary_accuracy", "mse", keras.metrics.RootMeanSquaredError(name="rmse")),
        keras.metrics.Recall(name="recall"),
        keras.metrics.TruePositives(name="hits"),
        keras.metrics.Precision(name="first", class_id=0),
    ]
    model = net(outputs=3, activation="sigmoid", loss="bce", metrics=metrics)
    history = fit_rows(model, X, y, validation_data=(X, y))
    p, truth = predictions(model)[~GAPS], y[~GAPS] == 1
    first = (predictions(model)[:, 0] > 0.5) & ~GAPS[:, 0]
    expected = {
        "binary_accuracy": np.mean((p > 0.5) == truth),
        "mse": np.mean((p - truth) ** 2),
        "rmse": np.sqrt(np.mean((p - truth) ** 2)),
        "recall": np.mean(p[truth] > 0.5),
        "hits": np.sum(p[truth] > 0.5),
        "first": np.mean(y[first, 0]),
    }
    assert_close([history[f"val_{name}"][0] for name in expected], expected.values())


def test_a_missing_target_with_a_weight_of_zero_changes_nothing():
    is_missing = np.arange(len(Y)) % 3 == 0
    weights = {"a": np.ones(len(Y), "float32"), "b": np.float32(~is_missing)}
    model, reference = twice(lambda: two_heads({"a": "mse", "b": "mae"}))
    y = {"a": Y, "b": changed(-Y, is_missing, np.nan)}
    history = fit_rows(model, X, y, sample_weight=weights)
    expected = fit_plain(reference, X, {"a": Y, "b": -Y}, sample_weight=weights)
    assert_close(values(model.weights), values(reference.weights))
    assert_close([history[name] for name in expected], expected.values())


@pytest.mark.parametrize("is_one_hot", [False, True], ids=["sparse", "one-hot"])
def test_a_missing_class_is_as_one_to_ignore(is_one_hot):
    classes = np.arange(len(Y)) % 3
    is_missing = np.arange(len(Y)) % 4 > 0
    y = np.eye(3, dtype="float32")[classes] if is_one_hot else np.float32(classes)
    kind = "CategoricalCrossentropy" if is_one_hot else "SparseCategoricalCrossentropy"
    ignoring = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1)
    keras.utils.set_random_seed(0)
    model = two_heads(
        {"a": "mse", "b": getattr(keras.losses, kind)(True)}, 3, metrics={"b": ["acc"]}
    )
    keras.utils.set_random_seed(0)
    reference = two_heads({"a": "mse", "b": ignoring}, 3)

    gappy = {"a": Y, "b": changed(y, is_missing, np.nan)}
    history = fit_rows(model, X, gappy, validation_data=(X, gappy))
    fit_plain(reference, X, {"a": Y, "b": changed(classes, is_missing, -1)})

    assert history["targets_missing"] == [is_missing.sum()]
    assert_close(values(model.weights), values(reference.weights))
    is_right = predictions(model)["b"].argmax(1) == classes
    assert_close(history["val_b_acc"], [is_right[~is_missing].mean()])


@pytest.mark.parametrize("steps", [4, None], ids=["fixed", "unknown"])
def test_time_steps_beside_a_mask(steps):
    x = table(rows=128, features=8)[0].reshape(-1, 4, 2)
    x[1::2, 3] = 0
    y = changed(-x, (slice(None, None, 3), 1), np.nan)
    y[1::2, 3] = np.nan
    y[::5, 2, 0] = np.nan

    def make():
        return keras.Sequential(
            [keras.Input((steps, 2)), layers.Masking(), layers.Dense(2)]
        )

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, i):
            return x[i::4, : steps or 4 - i % 2], y[i::4, : steps or 4 - i % 2]

    def loss(y, p):
        return ops.ones(ops.shape(y)[:2]) * by_hand(squares)(y, p)

    model, reference = twice(make)
    history = fit_rows(compiled(model), Batches(), batch=None)
    expected = (
        compiled(reference, loss).fit(Batches(), shuffle=False, verbose=0).history
    )
    assert history["rows_left_out"] == [0]
    assert_close(values(model.weights), values(reference.weights))
    assert_close(history["loss"], expected["loss"])


def test_time_steps_of_a_target_that_lacks_the_last_axis():
    x, y = X[..., None], changed(-X, (slice(None, None, 2), 1), np.nan)

    def make():
        return keras.Sequential([keras.Input((4, 1)), layers.Dense(1)])

    model, reference = twice(make)
    history = fit_rows(compiled(model, metrics=["mse"]), x, y)
    expected = fit_plain(compiled(reference, by_hand(squares)), x, y[..., None])
    assert_close(values(model.weights), values(reference.weights))
    assert_close([history["loss"], history["mse"]], [expected["loss"]] * 2)


def test_a_row_with_no_target_or_with_a_bad_feature_is_left_out_beside_the_gaps():
    y = changed(changed(WIDE, GAPS, np.nan), 5, np.nan)
    x, good = changed(X, 40, np.nan), np.setdiff1d(np.arange(len(X)), [5, 40])
    model, reference = twice(lambda: net(outputs=3))
    assert fit_rows(model, x, y, batch=128)["rows_left_out"] == [2]
    compiled(reference, by_hand(squares)).train_on_batch(x[good], y[good])
    assert_close(values(model.weights), values(reference.weights))


def censored(y, p):
    """NaN in the second column means that the first is only a lower bound."""
    errors = p[:, 0] - y[:, 0]
    return ops.where(ops.isnan(y[:, 1]), ops.minimum(errors, 0), errors) ** 2


@pytest.mark.parametrize("loss", [sound_mask, censored])
def test_a_loss_that_handles_nan_is_left_alone(loss):
    y = changed(WIDE, (slice(None, None, 2), 1), np.nan)
    assert_no_harm(lambda: net(outputs=3, loss=loss), X, y)


def test_a_loss_that_joins_a_row_s_targets_loses_the_row():
    y = changed(WIDE, ([3, 50], 1), np.nan)
    history = fit_rows(net(outputs=3, loss="cosine_similarity"), X, y)
    assert history["rows_left_out"] == history["targets_missing"] == [2]
