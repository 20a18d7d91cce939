"""`gradient_noise`, against the closed form for least squares."""

import itertools

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    fit,
    native_batches,
    once,
    only_on,
    replicas,
    small_data,
    small_model,
    values,
)

from keras_clipada import ClipAdam, gradient_noise
from keras_clipada.diagnostics._minibatches import Batch

X, Y = small_data(rows=50)
# The gradient of each row's squared error at w = 0.
ROW_GRADIENTS = -2 * Y * X
FULL = ROW_GRADIENTS.mean(axis=0)
BATCHES = [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 50, 8)]


def least_squares(dropout=0.0):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.layers.Dropout(dropout), dense])
    model.compile("sgd", "mse")
    return model


def measure(model, *data, **options):
    return gradient_noise(model, *data, **{"verbose": False} | options)


def test_each_norm_is_one_row_s_distance_from_the_mean_and_dropout_is_off():
    report = measure(least_squares(dropout=0.5), X, Y, batch_size=1, samples=40)
    distances = np.linalg.norm(ROW_GRADIENTS - FULL, axis=1)
    assert np.abs(report.norms[:, None] - distances).min(axis=1).max() < 1e-4
    assert report.full_norm == pytest.approx(np.linalg.norm(FULL), rel=1e-5)


def test_the_mean_square_is_that_of_sampling_without_replacement():
    report = measure(least_squares(), X, Y, batch_size=20, samples=600)
    expected = ROW_GRADIENTS.var(axis=0).sum() / 20 * (50 - 20) / (50 - 1)
    assert np.mean(report.norms**2) == pytest.approx(expected, rel=0.1)


def test_a_dict_of_arrays_and_a_seed_give_the_same_norms():
    inputs = {"a": keras.Input((1,)), "b": keras.Input((2,))}
    model = keras.Model(
        inputs, least_squares()(keras.ops.concatenate([inputs["a"], inputs["b"]], 1))
    )
    model.compile("sgd", "mse")
    split = measure(model, {"a": X[:, :1], "b": X[:, 1:]}, Y, samples=5, seed=3)
    assert_close(split.norms, measure(least_squares(), X, Y, samples=5, seed=3).norms)
    assert not np.allclose(split.norms, measure(least_squares(), X, Y, samples=5).norms)


class Indexed(keras.utils.PyDataset):
    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        return BATCHES[index]


def native(shuffle=False):
    return native_batches(X, Y, 8, shuffle)


class Rewinding:
    """A loader that is its own iterator."""

    def __len__(self):
        return len(BATCHES)

    def __iter__(self):
        self.rest = iter(BATCHES)
        return self

    def __next__(self):
        return next(self.rest)


@pytest.mark.parametrize("build", [Indexed, native, Rewinding])
def test_a_data_set_gives_its_own_full_batches_and_never_the_same_twice(build):
    with pytest.warns(UserWarning, match="6 samples and not 20"):
        report = measure(least_squares(), build(), samples=20)
    means = ROW_GRADIENTS[:48].reshape(6, 8, 3).mean(axis=1)
    assert_close(report.norms, np.linalg.norm(means - FULL, axis=1))


def test_a_shuffled_data_set_gives_as_many_samples_as_asked():
    assert (
        len(set(measure(least_squares(), native(shuffle=True), samples=20).norms)) == 20
    )


class Reordered(Indexed):
    """Each epoch has the same batches in a new order, and starts with the short one."""

    def on_epoch_begin(self):
        self.order = [6, *np.random.permutation(6)]

    def __getitem__(self, index):
        return BATCHES[self.order[index]]


def test_reordered_batches_of_the_usual_size_count_once_and_the_report_says_so():
    with pytest.warns(UserWarning, match="6 samples and not 1000"):
        report = measure(least_squares(), Reordered(), samples=1000)
    means = ROW_GRADIENTS[:48].reshape(6, 8, 3).mean(axis=1)
    assert_close(sorted(report.norms), sorted(np.linalg.norm(means - FULL, axis=1)))
    assert "6 batches of 8" in str(report)
    assert "repeats do not count" in report._repr_html_()


@once
def test_few_rows_give_each_batch_that_they_can_make_once():
    with pytest.warns(UserWarning, match="10 samples and not 50"):
        report = measure(least_squares(), X[:5], Y[:5], batch_size=2, samples=50)
    assert len(set(report.norms)) == 10


@only_on("torch")
def test_an_endless_loader_is_read_to_its_length():
    from torch.utils import data

    class Endless(data.IterableDataset):
        def __len__(self):
            return len(BATCHES)

        def __iter__(self):
            return itertools.cycle(BATCHES)

    loader = data.DataLoader(Endless(), batch_size=None)
    report = measure(least_squares(), loader, samples=6)
    assert report.full_norm == pytest.approx(np.linalg.norm(FULL), rel=1e-5)


@only_on("torch")
def test_a_loader_s_iterator_is_named():
    with pytest.raises(ValueError, match="not `iter` of it"):
        measure(least_squares(), iter(native()))


@only_on("tensorflow")
def test_inside_a_strategy_s_scope_the_result_is_that_of_one_device():
    with replicas.mirrored().scope():
        report = measure(least_squares(), X, Y, batch_size=1, samples=50)
    distances = np.linalg.norm(ROW_GRADIENTS - FULL, axis=1)
    assert_close(sorted(report.norms), sorted(distances))


def test_the_model_is_left_as_it_was():
    layers = keras.layers
    inputs = keras.Input((3,), dtype="int32")
    hidden = layers.Flatten()(layers.Embedding(12, 2)(inputs))
    hidden = layers.Dropout(0.5)(layers.BatchNormalization()(hidden))
    model = keras.Model(inputs, [layers.Dense(1)(hidden), layers.Dense(1)(hidden)])
    model.compile(ClipAdam(), ["mse", "mae"])
    x, y = small_data(embedding=True)
    fit(model, (x, [y, y]))
    state = model.variables + model.metrics_variables + model.optimizer.variables
    before = values(state)
    measure(model, x, [y, y], samples=4)
    assert_close(values(state), before, 0)


def test_the_report_prints_displays_and_plots(capsys):
    report = gradient_noise(least_squares(), X, Y, batch_size=10, samples=30)
    assert "35/35" in capsys.readouterr().out
    for text in (str(report), report._repr_html_()):
        assert "30 batches of 10" in text
        assert "rho_eR" in text
    assert sum(bar.get_height() for bar in report.plot().patches) == 30


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y[:9]), {}, "same number of rows"),
        ((X, Y), {"batch_size": 50}, "`batch_size`"),
        ((X, Y), {"samples": 0}, "`samples`"),
        ((X, Y * np.nan), {}, "not finite"),
        ((iter(BATCHES),), {}, "length is known"),
        ((X[:3], Y[:3]), {"batch_size": 1}, "needs 4 samples"),
        ((Indexed(), Y), {}, "its own targets"),
        ((Indexed(),), {"batch_size": 4}, "data set's own batches"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        measure(least_squares(), *data, **options)


def test_a_model_that_is_not_compiled_is_refused():
    with pytest.raises(ValueError, match="compile"):
        measure(small_model(), X, Y)


def test_rows_of_text_are_told_apart_by_their_content():
    texts = np.array(["Zoë", "Zoe", "".join("Zoë")], object)
    first, other, same = Batch(texts, None).row_hashes()
    assert first == same != other
