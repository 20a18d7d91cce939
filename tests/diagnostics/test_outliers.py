"""`gradient_outliers`, against closed forms and against one row at a time."""

import functools
import gc
import math
import tracemalloc

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    assert_close,
    fit,
    native_batches,
    once,
    only_on,
    small_data,
    small_model,
    values,
)

from keras_clipada import ClipAdam, ClipRows, gradient_noise, gradient_outliers
from keras_clipada._backends import models
from keras_clipada._keras import model_internals
from keras_clipada.diagnostics import _rows

layers = keras.layers
X, Y = small_data(rows=50)
WEIGHTS = np.array([[1.0], [-1.0], [0.0]])


def least_squares(name="line"):
    dense = layers.Dense(1, name=name)
    inputs = keras.Input((3,))
    model = keras.Model(inputs, dense(layers.Dropout(0.5)(inputs)))
    model.set_weights([WEIGHTS, np.zeros(1)])
    model.compile("sgd", "mse")
    return model


def exact_norms(x, y):
    """A row's gradient is 2 * error * (x, 1)."""
    errors = (x @ WEIGHTS - y)[:, 0]
    return 2 * abs(errors) * np.sqrt((x.astype("float64") ** 2).sum(axis=1) + 1)


def find(model, *data, **options):
    return gradient_outliers(model, *data, **{"verbose": False} | options)


def assert_reports(report, norms, top=20):
    worst = np.argsort(-norms)[:top]
    assert list(report.rows) == list(worst)
    assert_close(report.norms, norms[worst], 1e-4)
    assert report.typical_norm == pytest.approx(np.median(norms), rel=1e-4)


@pytest.mark.parametrize("batch_size", [None, 1, 7, 500])
def test_the_report_has_the_largest_norms_whatever_the_batch_size(batch_size):
    report = find(least_squares(), X, Y, batch_size)
    assert_reports(report, exact_norms(X, Y))
    is_long = (X[report.rows] ** 2).sum(axis=1) > 1
    assert report.variables == [f"line/{'kernel' if b else 'bias'}" for b in is_long]


def test_it_finds_ordinary_losses_cancelling_rows_and_non_finite_rows_first():
    x, y = X[:32].copy(), Y[:32].copy()
    # The third feature has no weight, so it leaves the loss as it was.
    x[5, 2] = 1e4
    x[10:12], y[10:12, 0] = 0, [500, -500]
    y[30], x[20, 0], y[25] = math.nan, math.inf, 1e25
    report = find(least_squares(), x, y, top=6)
    assert list(report.rows) == [20, 30, 25, 5, 10, 11]
    assert report.non_finite == 2
    assert_close(
        report.norms[2:], exact_norms(x[[25, 5, 10]], y[[25, 5, 10]])[[0, 1, 2, 2]]
    )


class Weighted(keras.utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        rows = np.arange(50)[10 * index :][:10]
        return X[rows], Y[rows], rows.astype("float64")


def test_a_data_set_s_rows_are_numbered_through_and_weighted():
    report = find(least_squares(), Weighted(), top=99)
    assert_reports(report, exact_norms(X, Y) * np.arange(50), top=99)


def test_a_data_set_that_shuffles_is_warned_of():
    data = native_batches(X, Y, 25, shuffle=True)
    with pytest.warns(UserWarning, match="turn the shuffling off"):
        report = find(least_squares(), data, top=1)
    assert_close(report.norms, [exact_norms(X, Y).max()])


class Branching(layers.Layer):
    def call(self, x):
        return 2 * x if float(x.detach().sum()) > 0 else x

    def compute_output_shape(self, shape):
        return shape


def wrapped_module():
    import torch

    return layers.TorchModuleWrapper(torch.nn.Linear(4, 4), output_shape=(None, 3, 4))


MIDDLES = {
    "convolution": lambda: [
        layers.Reshape((3, 2, 2)),
        layers.Conv2D(2, 2, activity_regularizer="l2"),
        # Statistics other than 0 and 1 count as trained, and are used as they are.
        layers.BatchNormalization(moving_mean_initializer="ones"),
    ],
    "recurrent": lambda: [layers.LSTM(2)],
}
if BACKEND == "torch":
    MIDDLES |= {"branch": lambda: [Branching()], "module": lambda: [wrapped_module()]}


@pytest.mark.parametrize("middle", MIDDLES)
def test_rows_together_equal_rows_alone_and_the_model_is_left_as_it_was(middle):
    inputs = {"ids": keras.Input((3,), dtype="int32", name="ids")}
    hidden = layers.Embedding(12, 4)(inputs["ids"])
    for layer in [*MIDDLES[middle](), layers.Flatten()]:
        hidden = layer(hidden)
    model = keras.Model(inputs, [layers.Dense(1)(hidden), layers.Dense(1)(hidden)])
    model.compile(ClipAdam(), ["mse", "mae"])
    x, y = small_data(rows=8, embedding=True)
    if BACKEND == "torch":
        fit(model, ({"ids": x}, [y, y]))
    state = model.variables + model.metrics_variables + model.optimizer.variables
    before = values(state)
    report = find(model, {"ids": x}, [y, -y])
    assert_close(values(state), before, 0)

    gradient, norms = models.gradient_function(model), []
    for ids, target in zip(
        *map(keras.ops.array, (x[:, None], y[:, None])), strict=True
    ):
        parts = values(gradient({"ids": ids}, [target, -target], None))
        norms.append(math.hypot(*map(np.linalg.norm, parts)))
    assert_reports(report, np.array(norms))


@once
def test_a_large_model_takes_fewer_rows_at_once(monkeypatch):
    monkeypatch.setattr(_rows, "_MOST_ENTRIES", 20)
    make, sizes = models.row_squares, set()

    def counting(model):
        function = make(model)
        return lambda rows, *rest: sizes.add(len(rows[0])) or function(rows, *rest)

    monkeypatch.setattr(models, "row_squares", counting)
    assert_reports(find(least_squares(), X, Y), exact_norms(X, Y))
    assert sizes == {4, 2}


@once
def test_memory_does_not_grow_with_the_rows_and_the_median_stays_fair(request):
    # Keras leaves each batch in a reference cycle, and the tests collect those rarely.
    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(700)
    model, peaks = least_squares(), []
    for count in (100_000, 100_000, 400_000):
        # The norms rise with the row, so a sample that favours either end would show.
        x, y = np.zeros((count, 3)), np.linspace(0, 1, count)
        tracemalloc.start()
        report = find(model, x, y, 10_000, top=2)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert list(report.rows) == [count - 1, count - 2]
        assert report.typical_norm == pytest.approx(1, rel=0.02)
    # Keeping one float32 for each row would add more than this.
    assert peaks[2] - peaks[1] < 3 * 300_000


@once
def test_the_report_prints_displays_and_plots_with_names_as_text(capsys):
    y = Y.copy()
    y[3] = math.nan
    report = gradient_outliers(least_squares("<b>"), X, y, 10, top=4)
    assert "5/5" in capsys.readouterr().out
    assert "50 rows" in str(report)
    cause, _, first, second = str(report).splitlines()[1:5]
    assert cause.startswith("The target has NaN")
    assert first.split(None, 3) == ["3", "nan", "-", "(its gradient is not finite)"]
    assert second.endswith("<b>/kernel")
    assert "&lt;b&gt;/kernel" in report._repr_html_()
    assert "<b>" not in report._repr_html_()
    axes = report.plot()
    assert [int(label.get_text()) for label in axes.get_yticklabels()] == [*report.rows]
    lines = {line.get_label(): line for line in axes.lines}
    assert_close(lines["largest"].get_xdata(), report.norms[1:])
    assert list(lines["not finite"].get_ydata()) == [0]


@once
def test_a_model_that_is_itself_nan_is_named_as_the_cause():
    model = least_squares()
    model.set_weights([WEIGHTS * math.nan, np.zeros(1)])
    report = find(model, X, Y)
    assert "The variable 'line/kernel' has NaN" in str(report)
    assert math.isnan(report.typical_norm)
    report.plot().figure.canvas.draw()


def without_call():
    model = type("StepOnly", (keras.Model,), {})()
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    ("make", "data", "options", "message"),
    [
        (least_squares, (X, Y), {"top": 0}, "`top`"),
        (least_squares, (X[:0], Y[:0]), {}, "at least one row"),
        (least_squares, (X, Y[:9]), {}, "same number of rows"),
        (least_squares, (X[:2], [[1.0], [1.0, 2.0]]), {}, "`y` must have one shape"),
        (small_model, (X, Y), {}, "compile"),
        (without_call, (X, Y), {}, "`call` method.* Received: a StepOnly"),
    ],
)
def test_bad_input_is_named(make, data, options, message):
    with pytest.raises(ValueError, match=message):
        find(make(), *data, **options)


class OneBatch(keras.utils.PyDataset):
    def __init__(self, *batch):
        super().__init__()
        self.batch = batch

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.batch


def classifier(loss="sparse_categorical_crossentropy", shape=(3,), end="softmax"):
    model = keras.Sequential([keras.Input(shape), layers.Dense(3, end)])
    model.compile("sgd", loss)
    return model


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_comes_first_although_its_gradient_is(bad):
    model, y = least_squares(), np.hstack([Y, 0 * Y])
    model.compile("sgd", lambda y, p: (y[:, 0] - p[:, 0]) ** 2 + y[:, 1])
    y[9, 1], y[4, 0] = bad, math.nan
    report = find(model, X, y, top=3)
    assert (list(report.rows[:2]), report.non_finite) == ([4, 9], 2)
    assert report.reasons == [
        "its gradient is not finite",
        "its loss is not finite",
        "",
    ]
    assert "(its loss is not finite)" in str(report).splitlines()[-2]


@pytest.mark.parametrize("clip_rows", [None, ClipRows()], ids=["alone", "ClipRows"])
def test_a_label_that_is_no_class_comes_first_and_changes_no_other_row(clip_rows):
    model, y = classifier(), np.arange(50) % 3
    sound = find(model, X, y, top=50)
    y[[0, 41]] = 3, -1
    report = find(model, X, y, top=50, clip_rows=clip_rows)
    assert (list(report.rows[:2]), report.non_finite) == ([0, 41], 2)
    assert report.reasons == ["its label is not one of the classes"] * 2 + [""] * 48
    assert_close(report.norms[2:], sound.norms[~np.isin(sound.rows, [0, 41])])
    assert "call" not in vars(model_internals.compiled_losses(model)[0])


@pytest.mark.parametrize("way", ["ignored", "weight of 0"])
def test_a_label_that_pads_a_sequence_is_no_fault(way):
    ignored = -100 if way == "ignored" else None
    # With probabilities, Keras 3.10's own gradient of an ignored label is NaN.
    loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=ignored)
    model, x = classifier(loss, (2, 3), None), X.reshape(25, 2, 3)
    y = np.tile([1, -100], (25, 1))
    y[7, 0] = 3
    weights = np.ones(y.shape) if ignored else 1.0 * (y != -100)
    report = find(model, OneBatch(x, y, weights))
    assert (report.rows[0], report.non_finite) == (7, 1)


def test_a_nan_under_binary_cross_entropy_is_found_and_not_raised():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1, "sigmoid")])
    model.compile("sgd", "binary_crossentropy")
    x, y = X.copy(), 1.0 * (Y > 0)
    x[2, 1] = math.nan
    report = find(model, x, y)
    assert (report.rows[0], report.non_finite) == (2, 1)
    with pytest.raises(ValueError, match="Look for NaN"):
        gradient_noise(model, x, y, 8, verbose=False)


@pytest.mark.parametrize("batch_size", [1, 32])
def test_before_training_a_column_in_raw_units_hides_no_wild_feature(batch_size):
    x, y = small_data(rows=96)
    x[:, 0] = 50_000 + 10_000 * x[:, 0]
    x[30, 1], x[60, 2] = 200, math.nan
    hidden = [layers.BatchNormalization(), layers.Dense(8, "relu"), layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), *hidden])
    model.compile("sgd", "mse")
    before = values(model.weights)
    report = find(model, x, np.tanh(y), batch_size)
    assert (list(report.rows[:2]), report.non_finite) == ([60, 30], 1)
    assert_close(values(model.weights), before, 0)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_stateful_rnn_keeps_its_state_and_starts_each_row_afresh(batch_size):
    x, y = X[:24, :, None], Y[:24]
    model, plain = (
        keras.Sequential(
            [keras.Input((3, 1), batch_size), layers.SimpleRNN(1, stateful=stateful)]
        )
        for stateful in (True, False)
    )
    plain.set_weights(model.get_weights())
    model.compile("sgd", "mse")
    plain.compile("sgd", "mse")
    (state,) = model.layers[0].states
    state.assign(np.full(state.shape, 0.5))
    assert_close(find(model, x, y).norms, find(plain, x, y).norms)
    gradient_noise(model, x, y, batch_size, samples=20, verbose=False)
    assert (state.numpy() == 0.5).all()
    assert model.layers[0].stateful


@once
def test_targets_can_be_nested_lists_for_one_output_or_for_each():
    assert_reports(find(least_squares(), X, Y.tolist()), exact_norms(X, Y))
    inputs = keras.Input((3,))
    model = keras.Model(inputs, [layers.Dense(1)(inputs), layers.Dense(1)(inputs)])
    model.compile("sgd", ["mse", "mse"])
    listed = find(model, X, [Y.tolist(), (-Y[:, 0]).tolist()])
    assert_close(listed.norms, find(model, X, [Y, -Y]).norms)


@only_on("tensorflow")
def test_a_model_with_string_inputs_shows_the_text_of_its_rows():
    words = layers.TextVectorization(vocabulary=["a", "b"], output_mode="count")
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((), dtype="string"), words, dense])
    model.compile("sgd", "mse")
    x, y = np.array(["a", "b b b", "a a", "b"] * 5), np.ones(20)
    report = gradient_outliers(model, x, y, top=6, clip_rows=ClipRows(), verbose=False)
    assert report.texts == ["b b b"] * 5 + ["a a"]
    assert_close(report.norms, [6] * 5 + [4])
    assert gradient_noise(model, x, y, 4, 20, verbose=False).norms.shape == (20,)
