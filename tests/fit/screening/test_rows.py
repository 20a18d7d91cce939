"""`ClipRows` trains dirty data as if its bad rows were not there."""

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    assert_close,
    everything,
    fit,
    only_on,
    several_steps,
    values,
)
from helpers.dirty import (
    BAD_ROWS,
    BATCH,
    assert_trains_as_without_bad_rows,
    fit_good,
    fit_rows,
    net,
    spoiled,
    table,
    twice,
)

from keras_clipada import ClipAdam, ClipMonitor, ClipRows, ClipSGD, NonFiniteGuard

layers = keras.layers


@pytest.mark.parametrize("value", [np.nan, np.inf, -999, 1e4, 1e30])
def test_a_bad_feature_leaves_no_trace(value):
    x, y = table()

    def make():
        return net(metrics=["mae"])

    assert_trains_as_without_bad_rows(make, (spoiled(x, value), spoiled(y, rows=[31])))


@pytest.mark.parametrize("reduction", ["sum", "mean", "mean_with_sample_weight"])
def test_each_reduction_is_that_of_the_good_rows(reduction):
    x, y = table()

    def make():
        return net(loss=keras.losses.Huber(0.1, reduction))

    assert_trains_as_without_bad_rows(make, (x, spoiled(y)))


def test_a_placeholder_is_found_in_a_last_batch_of_two():
    x, y = table(rows=BATCH + 2)
    assert_trains_as_without_bad_rows(net, (spoiled(x, -999, [-1]), y), [BATCH + 1])


def test_sample_weights_count_and_a_nan_among_them_is_left_out():
    x, y = table()
    weights = np.linspace(0, 3, len(x), dtype="float32")

    def make():
        return net(weighted_metrics=["mae"])

    data = spoiled(x, rows=[0, 31]), y, spoiled(weights, rows=[70, 100])
    assert_trains_as_without_bad_rows(make, data)


def test_class_weights_count():
    x, y = table()
    y = (y > 0).astype("float32")
    model, reference = twice(lambda: net(loss="bce", activation="sigmoid"))
    fit_rows(model, spoiled(x), y, class_weight={0: 1, 1: 5})
    fit_good(reference, (x, y, 1 + 4 * y[:, 0]))
    assert_close(values(model.weights), values(reference.weights))


def test_a_classifier_and_its_metrics_see_no_nan(either_path):
    x, y = table()
    y = spoiled((y > 0).astype("float32"), rows=[70, 100])

    def make():
        metrics = [
            "accuracy",
            keras.metrics.AUC(name="auc"),
            keras.metrics.BinaryIoU(name="iou"),
        ]
        return net(loss="bce", activation="sigmoid", metrics=metrics)

    assert_trains_as_without_bad_rows(make, (spoiled(x, rows=[0, 31]), y))


def test_batch_normalization_sees_a_placeholder_beside_a_column_in_raw_units():
    x, y = table(rows=512)
    x[:, 1] = 5000 + 1000 * x[:, 1]
    model, reference = twice(lambda: net(layers.BatchNormalization(momentum=0.5)))
    history = fit_rows(model, spoiled(x, -999), y, 128)
    fit_good(reference, (x, y), batch=128)
    assert history["rows_left_out"] == [4]
    # The copies of good rows that fill the places are in the batch's statistics.
    assert_close(values(model.weights), values(reference.weights), 0.03)


def test_a_wild_target_pulls_no_harder_than_an_error_of_twenty_times_the_usual():
    x, y = np.zeros((64, 4), "float32"), np.float32(np.resize([[1], [-1]], (64, 1)))
    y[0] = 1000
    model = net(optimizer=keras.optimizers.SGD(1.0))
    history = fit_rows(model, x, y, 64)
    weight = (20 / 1000) ** 4
    assert (history["rows_left_out"], history["rows_clipped"]) == ([0], [1])
    assert_close(history["loss"], [(63 + weight * 1000**2) / 64])
    assert_close(values(model.weights[-1:]), [2 * (weight * 1000 - 1) / 64])


def test_a_label_of_minus_999_hardly_pulls_though_its_loss_is_ordinary():
    x, y = np.zeros((64, 4), "float32"), np.float32(np.resize([[1], [0]], (64, 1)))
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model = net(optimizer=keras.optimizers.SGD(1.0), loss=loss)
    model.weights[-1].assign([1e-3])
    history = fit_rows(model, x, spoiled(y, -999, [0, 1]), 64)
    assert history["rows_clipped"] == [2]
    assert abs(values(model.weights)[-1]) < 1e-3


@pytest.mark.filterwarnings("ignore:.*That is so many")
@pytest.mark.parametrize("name", ["keras", "ours", "guarded"])
def test_a_batch_with_no_good_row_changes_nothing(name, either_path):
    def make():
        keras_own = keras.optimizers.AdamW(use_ema=True)
        optimizer = keras_own if name == "keras" else ClipAdam(clip_level="auto")
        front = layers.BatchNormalization(), layers.Dropout(0.5, seed=1)
        options = {"loss": "bce", "activation": "sigmoid", "metrics": ["mae"]}
        options["jit_compile"] = BACKEND == "jax" or (BACKEND, name) == (
            "tensorflow",
            "keras",
        )
        return net(*front, optimizer=optimizer, **options)

    x, y = table()
    y, bad_rows = np.float32(y > 0), [*range(BATCH), *range(2 * BATCH, 3 * BATCH)]
    model, reference = twice(make)
    guards = [NonFiniteGuard()] if name == "guarded" else []
    seen = []
    reader = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: seen.append(logs["loss"])
    )
    history = fit_rows(model, spoiled(x, rows=bad_rows), y, callbacks=[reader, *guards])
    expected = fit_good(reference, (x, y), bad_rows)
    assert history["rows_left_out"] == [2 * BATCH]
    assert_close(everything(model), everything(reference))
    assert_close([history[name] for name in expected], expected.values())
    assert seen[2] == seen[1] > 0


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"steps_per_execution": 3}, marks=several_steps),
        {"run_eagerly": True},
        pytest.param({"jit_compile": True}, marks=only_on("tensorflow")),
    ],
    ids=str,
)
def test_it_works_however_the_step_is_run(options):
    x, y = table()
    model, reference = twice(net)
    model.compile(keras.optimizers.SGD(0.02), "mse", **options)
    history = fit_rows(model, spoiled(x), y)
    assert_close(history["loss"], fit_good(reference, (x, y))["loss"])
    assert_close(values(model.weights), values(reference.weights))


@pytest.mark.parametrize("kind", [keras.optimizers.SGD, ClipSGD])
def test_accumulation_gets_the_good_rows(kind):
    x, y = table()

    def make():
        return net(optimizer=kind(0.1, gradient_accumulation_steps=2))

    assert_trains_as_without_bad_rows(make, (spoiled(x), y))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_keeps_its_loss_scale(policy):
    keras.config.set_dtype_policy(policy)
    x, y = table()
    x = spoiled(spoiled(x, 1e6), -999, [31])
    model = assert_trains_as_without_bad_rows(net, (x, y / 4), tolerance=0.01)
    assert (
        int(
            getattr(
                model.optimizer, "inner_optimizer", model.optimizer
            ).iterations.numpy()
        )
        == 4
    )


@pytest.mark.filterwarnings("ignore:.*That is so many")
def test_the_monitor_sees_only_the_steps_that_were_taken():
    (x, y), bad_rows = table(), range(BATCH, 2 * BATCH)
    model, reference = twice(lambda: net(optimizer=ClipSGD(0.02)))
    history = fit_rows(model, spoiled(x, rows=bad_rows), y, callbacks=[ClipMonitor()])
    good = (np.delete(a, bad_rows, 0) for a in (x, y))
    expected = fit(reference, tuple(good), BATCH, callbacks=[ClipMonitor()]).history
    assert_close([history[name] for name in expected], expected.values())


def test_a_later_fit_without_the_callback_is_as_in_keras():
    x, y = table()
    model = net()
    fit_rows(model, spoiled(x), y)
    history = model.fit(x, spoiled(y), verbose=0).history
    assert list(history) == ["loss"]
    assert np.isnan(history["loss"]).all()


def test_a_larger_factor_lets_more_through():
    x, y = table()
    model = net(optimizer=keras.optimizers.SGD(0.0))
    for factor, expected in [(20, len(BAD_ROWS)), (1000, 0)]:
        run = model.fit(spoiled(x, 500), y, 56, verbose=0, callbacks=ClipRows(factor))
        assert run.history["rows_left_out"] == [expected]


@pytest.mark.parametrize("factor", [1, 0, -3, np.nan, np.inf, "20", None, True])
def test_a_bad_factor_is_refused(factor):
    with pytest.raises(ValueError, match="`factor` must be"):
        ClipRows(factor)


@only_on("tensorflow")
@pytest.mark.parametrize("way", ["xla", "strategy"])
def test_no_step_chooses_between_new_weights_and_a_copy_of_the_old(way, monkeypatch):
    import tensorflow as tf
    from helpers.replicas import mirrored

    shapes, where = [], tf.where

    def noting(*arguments):
        shapes.append((result := where(*arguments)).shape.as_list())
        return result

    monkeypatch.setattr(tf, "where", noting)
    with (mirrored() if way == "strategy" else tf.distribute.get_strategy()).scope():
        model = net(layers.Dense(1000), jit_compile=way == "xla")
    x, y = table()
    assert fit_rows(model, spoiled(x), y)["rows_left_out"] == [4]
    assert shapes
    assert [4, 1000] not in shapes


@only_on("tensorflow")
def test_under_xla_the_model_is_compiled_and_the_choice_to_skip_is_not(monkeypatch):
    """Inside a branch of XLA's, a CPU's convolutions take twenty times as long."""
    import tensorflow as tf

    from keras_clipada._backends.tensorflow.branches import is_under_xla

    conds, calls, cond = [], [], tf.cond
    model = net(layers.Lambda(lambda x: calls.append(is_under_xla()) or x))
    model.jit_compile = True
    calls.clear()
    monkeypatch.setattr(
        tf, "cond", lambda *a, **k: conds.append(is_under_xla()) or cond(*a, **k)
    )
    fit_rows(model, *table())
    assert calls
    assert all(calls)
    assert not all(conds)


@only_on("tensorflow")
def test_under_xla_it_works_beside_the_guard_the_monitor_and_validation():
    (x, y), front = table(), layers.BatchNormalization
    histories = []
    for jit_compile in (True, False):
        keras.utils.set_random_seed(0)
        model = net(front(), optimizer=ClipSGD(0.02), jit_compile=jit_compile)
        options = {"callbacks": [NonFiniteGuard(), ClipMonitor()]}
        options["validation_data"] = spoiled(x), y
        histories.append(fit_rows(model, spoiled(x, -999), y, **options))
    assert histories[0]["rows_left_out"] == histories[0]["val_rows_left_out"] == [4]
    assert_close(*(history.values() for history in histories))
