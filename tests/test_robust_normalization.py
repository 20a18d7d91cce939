"""`RobustNormalization`: what it learns, what it gives, and where it can be used."""

import pickle
import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import (
    assert_close,
    finish,
    native_batches,
    once,
    only_on,
    reloaded,
    start_python,
)
from helpers.dirty import assert_no_harm, compiled, fit_rows, spoiled
from helpers.nan_bugs import changed
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from keras_clipada import RobustNormalization

layers = keras.layers
RNG = np.random.default_rng(0)
CENTRES, SPREADS = np.float32([0, 2e5, -3]), np.float32([1, 4e4, 1e-3])
X = RNG.normal(CENTRES, SPREADS, (2000, 3)).astype("float32")
GAPPY = changed(changed(X, (slice(0, None, 10), 1), np.nan), (5, 2), np.inf)


def adapted(data, **options):
    layer = RobustNormalization(**options)
    layer.adapt(data)
    return layer


def through(layer, x):
    return keras.ops.convert_to_numpy(layer(np.asarray(x, "float32")))


def model_with(layer, shape=(3,)):
    return compiled(keras.Sequential([keras.Input(shape), layer, layers.Dense(1)]))


def test_raw_rows_train_and_predict_as_filled_ones_do(tmp_path):
    raw = changed(GAPPY, (slice(3, None, 7), 0), -999)
    model, y = model_with(adapted(raw, missing_values=-999)), X[:, :1]
    history = fit_rows(model, raw, y, validation_data=(raw, y))
    assert history["rows_left_out"] == history["val_rows_left_out"] == [0]

    is_there = np.isfinite(raw) & (raw != -999)
    filled = np.where(is_there, raw, np.nanmedian(np.where(is_there, raw, np.nan), 0))
    predictions = reloaded(model, tmp_path).predict(raw, len(raw), verbose=0)
    assert_close(predictions, model.predict(filled, len(raw), verbose=0), 1e-3)


def test_on_normal_columns_it_is_keras_normalization():
    peer = layers.Normalization()
    peer.adapt(X[:, :2])
    np.testing.assert_allclose(
        through(adapted(X), X)[:, :2], through(peer, X[:, :2]), atol=0.06
    )


@pytest.mark.parametrize(
    "wild",
    [np.nan, -np.inf, 1e30, CENTRES - 20 * SPREADS, 1000 * X[::50]],
    ids=["NaN", "infinite", "huge", "20 deviations", "wrong units"],
)
def test_a_few_wild_values_do_not_move_it(wild):
    moved = through(adapted(changed(X, slice(0, None, 50), wild)), X)
    np.testing.assert_allclose(moved, through(adapted(X), X), atol=0.06)


def test_a_long_tail_stays_linear_and_what_lies_beyond_a_jump_does_not():
    tail = RNG.lognormal(0, 1.5, (5000, 1))
    layer = adapted(np.vstack([tail, np.full((50, 1), 1e7)]))
    expected = (tail - np.median(tail)) / np.sqrt(
        np.mean((tail - np.median(tail)) ** 2)
    )
    np.testing.assert_allclose(through(layer, tail), expected, rtol=1e-2, atol=1e-2)
    far = through(layer, [[tail.max()], [1e4], [1e7], [3e38]])[:, 0]
    assert (np.diff(far) > 0.1).all()
    assert far[-1] < 2 * far[0]


@pytest.mark.parametrize(
    ("column", "inputs", "outputs"),
    [
        ([7.0] * 100, [7, 8], [0, 1]),
        ([0] * 98 + [1] * 2, [0, 1], [0, 1]),
        ([0] * 90 + [500] * 10, [0, 500], [0, 1]),
        ([np.nan] * 100, [np.nan, 0, 1], [0, 0, 1]),
        ([0] * 999_999 + [5e4], [0, 5e4], [0, 1]),
        ([np.nan] * 999_998 + [10, 30], [10, 30], [-1, 1]),
    ],
    ids=["constant", "flag", "mostly 0", "all missing", "one amount", "two values"],
)
def test_odd_columns_get_a_sound_scale(column, inputs, outputs):
    assert_close([through(adapted(np.array(column)), inputs)], [outputs])


@once
@settings(max_examples=60, deadline=None, derandomize=True)
@given(*[arrays("float32", (size, 2), elements=st.floats(width=32)) for size in (9, 5)])
def test_the_output_is_finite_and_bounded_for_any_numbers(data, x):
    # No value of nine lies more than three root mean squares from their median.
    assert (abs(through(adapted(data), x)) <= 6.001).all()


@pytest.mark.parametrize(
    "form",
    [
        pd.DataFrame,
        lambda x: pd.DataFrame(x).astype("Float64"),
        keras.ops.convert_to_tensor,
        np.ndarray.tolist,
        list,
        lambda x: np.array_split(x, 7),
        lambda x: ((part, part[:, 0]) for part in np.array_split(x, 3)),
        lambda x: native_batches(x, x[:, 0], 64, False),
    ],
    ids=["frame", "nullable", "tensor", "numbers", "rows", "list", "pairs", "native"],
)
def test_every_form_of_data_gives_the_same_statistics(form):
    assert_close(adapted(form(GAPPY)).get_weights(), adapted(GAPPY).get_weights(), 0)


def test_memory_does_not_grow_with_the_rows_and_sorted_rows_are_sampled_fairly():
    def peak(batches):
        tracemalloc.start()
        layer = adapted(np.arange(i, i + 1, 2.0**-15)[:, None] for i in range(batches))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert_close(layer.centre.numpy(), [batches / 2], 0.02)
        return size

    assert peak(200) < 1.2 * peak(20)


def test_it_says_what_it_found(capsys):
    table = pd.DataFrame(GAPPY, columns=["level", "price", "drift"])
    table["age"] = changed(RNG.integers(0, 90, len(X)), [3, 9], 999)
    table["income"] = changed(RNG.lognormal(10, 1, len(X)), 4, -999)
    table["score"] = RNG.integers(0, 100, len(X))
    table["amount"] = changed(np.zeros(len(X)), slice(0, None, 20), 500)
    adapted(table)
    gaps, first, second = capsys.readouterr().out.splitlines()
    assert gaps.endswith("values in 2 of 7 columns: 'price' (10%), 'drift' (0.05%).")
    assert "a likely placeholder, -999, in column 'income'." in first
    assert "a likely placeholder, 999, in column 'age'." in second
    adapted(table, missing_values=[999, -999])
    assert "placeholder" not in capsys.readouterr().out
    adapted(X)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("axis", "reduced"),
    [(-1, (0, 1, 2)), (1, (0, 2, 3)), ((1, 3), (0, 2)), (None, None)],
)
def test_images_get_a_centre_for_each_place_on_the_axis(axis, reduced):
    images = RNG.normal(size=(40, 4, 5, 3)) + np.arange(4)[:, None, None] * [1, 2, 3]
    layer = adapted(images, axis=axis)
    assert_close([layer.centre.numpy()], [np.median(images, reduced)])
    assert_close(
        [np.median(through(layer, images), reduced)], [0 * layer.centre.numpy()]
    )


def test_indicators_follow_the_columns_and_a_mask_passes():
    x = GAPPY[:60].reshape(15, 4, 3).copy()
    x[:, 3] = 0
    layer = adapted(GAPPY, indicators=True)
    parts = [keras.Input((None, 3)), layers.Masking(), layer]
    assert keras.Sequential(parts).output_shape == (None, None, 6)
    assert_close([through(layer, x)[..., 3:]], [~np.isfinite(x)])
    pooled = through(keras.Sequential([*parts, layers.GlobalAveragePooling1D()]), x)
    assert_close([pooled], [through(layer, x[:, :3]).mean(axis=1)])


@pytest.mark.parametrize("dtype", [None, "mixed_float16"])
def test_it_keeps_float32_under_mixed_precision(dtype):
    expected = through(adapted(X), X)
    keras.config.set_dtype_policy("mixed_float16")
    layer = adapted(X, dtype=dtype)
    assert_close([through(keras.Sequential([keras.Input((3,)), layer]), X)], [expected])
    assert np.isfinite(model_with(layer).predict(X, len(X), verbose=0)).all()


def test_a_subclassed_model_can_pass_it_float32_too():
    class Net(keras.Model):
        def call(self, x):
            return layer(x)

    layer = adapted(X)
    expected = through(layer, X)
    keras.config.set_dtype_policy("mixed_float16")
    assert_close([Net(autocast=False).predict(X, len(X), verbose=0)], [expected])


def test_a_clean_table_trains_alike_with_clip_rows():
    assert_no_harm(lambda: model_with(adapted(GAPPY)), GAPPY[:128], X[:128, :1])


def test_clip_rows_still_leaves_out_a_row_without_a_target():
    y = spoiled(X[:128, :1], rows=[7])
    assert fit_rows(model_with(adapted(GAPPY)), GAPPY[:128], y)["rows_left_out"] == [1]


@only_on("jax", "tensorflow", "torch")
def test_before_adapt_it_can_be_built_but_not_called():
    model = model_with(RobustNormalization(name="raw"))
    with pytest.raises(ValueError, match="'raw' has not been adapted"):
        model_with(RobustNormalization(name="raw")).fit(X, X[:, 0], verbose=0)
    model.layers[0].adapt(X)
    assert np.isfinite(model.predict(X, len(X), verbose=0)).all()


@pytest.mark.parametrize("way", ["set_weights", "load_weights", "pickle"])
def test_loaded_weights_count_as_adapted(way, tmp_path):
    model, other = model_with(adapted(X)), model_with(RobustNormalization())
    if way == "set_weights":
        other.set_weights(model.get_weights())
    elif way == "load_weights":
        model.save_weights(path := tmp_path / "model.weights.h5")
        other.load_weights(path)
    else:
        other = pickle.loads(pickle.dumps(model))
    assert_close(*([m.predict(GAPPY, len(X), verbose=0)] for m in (other, model)))


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: adapted(X)(X[:, :2]), r"for 3 column\(s\).*\(2000, 2\)"),
        (lambda: adapted(X)(X[:, :1]), "for 3 column"),
        (lambda: adapted(X).adapt(X[:, :2]), "for 3 column"),
        (lambda: adapted([X, X[:, :2]]), "for 3 column"),
        (lambda: adapted(X[:0]), "at least one row"),
        (lambda: adapted(iter([])), "at least one row"),
        (lambda: adapted(pd.DataFrame({"city": ["Oslo"]})), "column 'city'"),
        (lambda: adapted(pd.DataFrame({"day": [pd.Timestamp(0)]})), "column 'day'"),
        (lambda: adapted(np.array([["a"]])), "only numbers"),
        (lambda: adapted({"a": X}), "Received: a dict"),
        (lambda: adapted([{"a": X}]), "a layer for each input"),
        (lambda: adapted(X, axis=2), "axis=.2,., and inputs with 2 axes"),
        (lambda: RobustNormalization(axis=0), "`axis` must be"),
        (lambda: RobustNormalization(missing_values="NA"), "`missing_values` must be"),
    ],
)
def test_bad_input_is_named(action, words):
    with pytest.raises((ValueError, TypeError), match=words):
        action()


@only_on("jax", "tensorflow", "torch")
def test_it_serves_in_tf_data_and_in_a_feature_space(tmp_path):
    tf = pytest.importorskip("tensorflow")
    rows, layer = tf.data.Dataset.from_tensor_slices(GAPPY), adapted(GAPPY)
    for data in (rows, rows.batch(300)):
        assert_close(adapted(data).get_weights(), layer.get_weights(), 0)
    with pytest.raises(ValueError, match="endless"):
        adapted(rows.repeat())
    expected = through(layer, GAPPY)
    assert_close([next(iter(rows.batch(len(X)).map(layer)))], [expected])

    feature = keras.utils.FeatureSpace.feature(
        "float32", RobustNormalization(), "float"
    )
    space = keras.utils.FeatureSpace({"price": feature})
    columns = tf.data.Dataset.from_tensor_slices({"price": GAPPY[:, 1]}).batch(len(X))
    space.adapt(columns)
    space.save(tmp_path / "space.keras")
    for each in (space, keras.saving.load_model(tmp_path / "space.keras")):
        assert_close([next(iter(columns.map(each)))], [expected[:, 1:2]])


@only_on("jax", "tensorflow")
@pytest.mark.slow
def test_an_exported_model_runs_without_the_package(tmp_path):
    pytest.importorskip("tensorflow")
    model = model_with(adapted(GAPPY, missing_values=[-999]))
    expected = model.predict(GAPPY[:20], verbose=0)
    model.export(tmp_path / "served", verbose=False)
    np.savez(tmp_path / "rows", x=GAPPY[:20], expected=expected)
    script = (
        "import sys; sys.modules['keras_clipada'] = None\n"
        "import numpy as np, tensorflow as tf\n"
        "rows = np.load(sys.argv[1] + '/rows.npz')\n"
        "served = tf.saved_model.load(sys.argv[1] + '/served')\n"
        "result = served.serve(rows['x'])\n"
        "np.testing.assert_allclose(result, rows['expected'], atol=1e-5)"
    )
    status, output = finish(start_python("-I", "-c", script, tmp_path))
    assert status == 0, output
