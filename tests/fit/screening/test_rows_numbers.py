"""With `ClipRows`, each loss and metric has the value that the good rows give it."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, only_on
from helpers.dirty import (
    BAD_ROWS,
    assert_no_harm,
    assert_trains_as_without_bad_rows,
    compiled,
    fit_good,
    fit_rows,
    net,
    spoiled,
    table,
    twice,
)

layers, ops = keras.layers, keras.ops


def r2(y, p):
    return 1 - ops.sum((y - p) ** 2) / (ops.sum((y - ops.mean(y)) ** 2) + 1e-7)


def r2_by_row(y, p):
    return 1 - (y - p) ** 2 / (ops.var(y) + 1e-7)


class Summary(keras.metrics.Metric):
    """Joins the errors of each batch to its state by a function of the two."""

    def __init__(self, join, dtype="float32"):
        super().__init__(name="summary")
        self.join, self.state = join, self.add_variable((), "zeros", dtype)

    def update_state(self, y, p, sample_weight=None):
        self.state.assign(self.join(self.state, abs(y - p)))

    def result(self):
        return ops.cast(self.state, "float32")


@pytest.mark.parametrize("metric", [r2, r2_by_row])
def test_a_metric_of_the_whole_batch_is_near_that_of_the_good_rows(metric):
    x, y = table(rows=128)
    bad_rows = list(range(0, 128, 16))
    model, reference = twice(lambda: net(metrics=[metric, "mae"]))
    history = fit_rows(model, spoiled(x, rows=bad_rows), y)
    expected = fit_good(reference, (x, y), bad_rows)
    name = metric.__name__
    assert_close(history[name], expected[name], 1e-5 if BACKEND == "torch" else 0.03)
    assert_close(history["mae"], expected["mae"])


SUMMARIES = {
    "sum": lambda: Summary(lambda old, errors: old + ops.sum(errors)),
    "count": lambda: Summary(
        lambda old, errors: old + ops.sum(ops.cast(errors > 1, "int32")), "int32"
    ),
    "largest": lambda: Summary(lambda old, errors: ops.maximum(old, ops.max(errors))),
    "boolean": lambda: Summary(
        lambda old, errors: ops.logical_or(old, ops.any(errors > 1)), "bool"
    ),
}


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_metric_of_the_user_s_is_that_of_the_good_rows(name):
    x, y = table()

    def make():
        return net(metrics=[SUMMARIES[name]()])

    assert_trains_as_without_bad_rows(make, (spoiled(x), y))


@only_on("torch")
@pytest.mark.parametrize("bad_rows", [[], BAD_ROWS], ids=["clean", "dirty"])
def test_a_metric_that_keeps_a_python_list_sees_each_good_row_once(bad_rows):
    class Median(keras.metrics.Metric):
        def reset_state(self):
            vars(self)["errors"] = []

        def update_state(self, y, p, sample_weight=None):
            self.errors.append(abs(y - p).detach().flatten())

        def result(self):
            return ops.concatenate(self.errors).median()

    def make():
        median = Median(name="median")
        median.reset_state()
        return net(metrics=[median])

    x, y = table()
    assert_trains_as_without_bad_rows(make, (spoiled(x, rows=bad_rows), y), bad_rows)


def test_a_mean_by_sample_weight_divides_by_the_weights_of_the_good_rows():
    x, y = table()
    weights = np.float32(np.exp(2 * x[:, 1]))

    def make():
        return net(loss=keras.losses.MeanSquaredError("mean_with_sample_weight"))

    assert_trains_as_without_bad_rows(make, (spoiled(x), y, weights))


def sequence_model(*front, **options):
    parts = [keras.Input((4, 2)), *front, layers.Dense(2)]
    return compiled(keras.Sequential(parts), **options)


def test_a_masked_mean_divides_by_the_steps_of_the_good_rows():
    x, y = table(features=8)
    x = x.reshape(-1, 4, 2)
    x[1::2, 1:] = 0

    def make():
        return sequence_model(layers.Masking(), metrics=["mae"])

    assert_trains_as_without_bad_rows(make, (x, spoiled(x + y[..., None], np.inf)))


def test_a_masked_padding_whose_square_overflows_costs_no_row():
    x = table(features=8)[0].reshape(-1, 4, 2)
    x[np.arange(len(x)) % 10 < 7, 2:] = 1e20
    model, reference = twice(lambda: sequence_model(layers.Masking(1e20)))
    history = fit_rows(model, x, x)
    expected = reference.fit(x, x, shuffle=False, verbose=0).history
    assert history["rows_left_out"] == history["rows_clipped"] == [0]
    assert_close(model.get_weights(), reference.get_weights())
    # Keras itself logs NaN, unless XLA has turned its product into a selection.
    np.testing.assert_allclose(history["loss"], expected["loss"], 1e-5)


@pytest.mark.parametrize(("step", "value", "lost"), [(3, np.nan, 0), (0, 1e20, 4)])
def test_a_target_beside_such_padding_does_not_spoil_the_gradient(step, value, lost):
    x = table(features=8)[0].reshape(-1, 4, 2)
    x[:, 2:] = 1e20
    y = x.copy()
    y[BAD_ROWS, step] = value
    model = sequence_model(layers.Masking(1e20))
    assert fit_rows(model, x, y)["rows_left_out"] == [lost]
    assert all(np.isfinite(w).all() for w in model.get_weights())


def classifier(*front, **options):
    loss = keras.losses.SparseCategoricalCrossentropy(True, **options)
    return net(*front, loss=loss, outputs=3, metrics=["accuracy"])


@pytest.mark.parametrize("label", [np.nan, -999, -1, 3])
def test_a_label_that_is_no_class_is_left_out_and_named(label, capsys):
    x, _ = table()
    y = np.float32(np.arange(len(x)) % 3)
    assert_trains_as_without_bad_rows(classifier, (x, spoiled(y, label)))
    assert "4 with a label that is not one of the classes" in capsys.readouterr().out


def test_a_class_to_ignore_is_no_bad_label():
    x, _ = table()
    y = spoiled(np.arange(len(x)) % 3, -999)
    assert_no_harm(lambda: classifier(ignore_class=-999), x, y)


def test_one_wrong_class_among_the_labels_of_a_sequence_costs_its_row():
    x, _ = table()
    y = np.float32(np.arange(2 * len(x)) % 3).reshape(-1, 2)
    assert_trains_as_without_bad_rows(
        lambda: classifier(layers.RepeatVector(2)), (x, spoiled(y, np.inf))
    )


@only_on("jax", "torch")
def test_labels_that_pad_a_sequence_are_left_to_keras():
    x, _ = table()
    y = np.column_stack([np.arange(len(x)) % 3, np.full(len(x), -100)])
    assert_no_harm(lambda: classifier(layers.RepeatVector(2)), x, y)
