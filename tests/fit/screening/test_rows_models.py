"""`ClipRows` serves each kind of model and data, or says why it cannot."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, only_on, values
from helpers.dirty import (
    BAD_ROWS,
    assert_trains_as_without_bad_rows,
    compiled,
    fit_good,
    fit_rows,
    net,
    spoiled,
    table,
    twice,
)
from scipy import sparse

layers, ops = keras.layers, keras.ops


class Affine(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 3))

    def call(self, x):
        return x @ self.kernel


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.first = keras.Sequential([Affine()])
        self.last = layers.Dense(1, kernel_regularizer="l2")

    def call(self, x):
        return self.last(ops.tanh(self.first(x)))


class OwnLoss(Subclassed):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return 3 * super().compute_loss(x, y, y_pred, sample_weight)


class OwnStep(Subclassed):
    """As most do, it takes a batch for a pair, and leaves no room for weights."""

    def train_step(self, *arguments):
        x, y = arguments[-1]
        return super().train_step(*arguments[:-1], (x, y))


@pytest.mark.parametrize("kind", [Subclassed, OwnLoss, OwnStep])
def test_a_subclassed_model_is_built_by_its_first_dirty_batch(kind):
    x, y = table()
    data = spoiled(spoiled(x, -999, [0, 70]), rows=[31]), spoiled(y, np.inf, [100])
    history = fit_rows(model := compiled(kind()), *data)
    keras.utils.set_random_seed(0)
    expected = fit_good(reference := compiled(kind()), (x, y))
    assert history["rows_left_out"] == [4]
    assert_close(history["loss"], expected["loss"])
    assert_close(values(model.weights), values(reference.weights))


def test_dicts_and_several_outputs():
    def make():
        inputs = {
            "a": keras.Input((4,), name="a"),
            "id": keras.Input((), dtype="int32", name="id"),
        }
        both = layers.Concatenate()([inputs["a"], layers.Embedding(9, 2)(inputs["id"])])
        outputs = {
            "size": layers.Dense(1, name="size")(both),
            "kind": layers.Dense(3, "softmax", name="kind")(both),
        }
        losses = {"size": "mse", "kind": "sparse_categorical_crossentropy"}
        options = {
            "metrics": {"kind": "accuracy"},
            "loss_weights": {"size": 0.5, "kind": 2},
        }
        return compiled(keras.Model(inputs, outputs), losses, **options)

    # TensorFlow's mean of an output's loss is by batch, so they have one size.
    x, y = table(rows=128)
    ids = np.arange(len(x), dtype="int32") % 9
    x = {"a": spoiled(x, -999, [0, 40]), "id": ids}
    y = {"size": spoiled(y, np.inf, [70, 100]), "kind": ids % 3}
    assert_trains_as_without_bad_rows(make, (x, y), [0, 40, 70, 100])


@pytest.mark.parametrize("weighted", [False, True])
def test_token_sequences_keep_their_masks(weighted):
    def make():
        parts = [
            keras.Input((6,), dtype="int32"),
            layers.Embedding(9, 4, mask_zero=True),
        ]
        return compiled(keras.Sequential([*parts, layers.Dense(1)]), metrics=["mae"])

    rng = np.random.default_rng(0)
    x = rng.integers(1, 9, (112, 6), "int32")
    x[:, 4:] = 0
    y = np.where(x, rng.normal(size=x.shape), -999).astype("float32")[..., None]
    weights = [rng.random(x.shape, "float32")] * weighted
    model = assert_trains_as_without_bad_rows(make, (x, spoiled(y, np.inf), *weights))
    assert model.history.history["loss"][0] < 2


def test_a_class_to_ignore_stays_ignored():
    loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1)

    def make():
        return net(layers.RepeatVector(2), loss=loss, outputs=3)

    x, y = table()
    y = np.column_stack([np.int32(y > 0), np.full(len(y), -1, "int32")])
    assert_trains_as_without_bad_rows(make, (spoiled(x), y))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.Conv1D(2, 2),
        lambda: layers.Bidirectional(layers.LSTM(2)),
        lambda: layers.TimeDistributed(keras.Sequential([Affine(), layers.Dense(2)])),
    ],
    ids=["convolution", "recurrent", "mapped"],
)
def test_a_sequence_in_the_wrong_units_is_left_out(layer):
    def make():
        parts = [keras.Input((3, 4)), layer(), layers.Flatten(), layers.Dense(1)]
        return compiled(keras.Sequential(parts))

    x, y = table(features=12)
    x[BAD_ROWS] *= 1000
    assert_trains_as_without_bad_rows(make, (x.reshape(-1, 3, 4), y))


def test_one_placeholder_among_ten_thousand_pixels_is_left_out():
    def make():
        parts = [
            keras.Input((100, 100, 1)),
            layers.Conv2D(1, 4, 4),
            layers.GlobalAvgPool2D(),
        ]
        return compiled(keras.Sequential(parts))

    x, y = table(features=10_000)
    x = spoiled(x, -999).reshape(-1, 100, 100, 1)
    assert_trains_as_without_bad_rows(make, (x, y))


def test_a_row_that_the_model_turns_into_nan_is_left_out():
    x, y = table()

    def make():
        return net(layers.Lambda(ops.log))

    assert_trains_as_without_bad_rows(make, (spoiled(np.exp(x), 0.0), y))


def test_a_loss_that_is_one_number_loses_the_rows_with_a_nan():
    x, y = table()
    model = net(loss=lambda y, p: ops.mean((y - p) ** 2))
    with pytest.warns(UserWarning, match="not watching for wild targets"):
        history = fit_rows(model, spoiled(x, rows=[0]), spoiled(y, rows=[1, 70]))
    assert history["rows_left_out"] == [3]
    assert np.isfinite(history["loss"]).all()


def test_a_model_with_no_targets_loses_the_rows_with_a_nan():
    class Autoencoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(4)

        def call(self, x):
            self.add_loss(ops.mean((self.dense(x) - x) ** 2))
            return x

    history = fit_rows(compiled(Autoencoder(), None), spoiled(table()[0]))
    assert history["rows_left_out"] == [4]
    assert np.isfinite(history["loss"]).all()


def test_a_sparse_matrix_trains_as_the_dense_one():
    x, y = table()
    model, reference = twice(net)
    fit_rows(model, sparse.csr_matrix(spoiled(x)), y)
    fit_good(reference, (x, y))
    assert_close(values(model.weights), values(reference.weights))


@only_on("tensorflow")
def test_strings_go_with_their_rows():
    import tensorflow as tf

    def make():
        words = layers.TextVectorization(vocabulary=["a", "b"], output_mode="count")
        return compiled(
            keras.Sequential(
                [keras.Input((1,), dtype="string"), words, layers.Dense(1)]
            )
        )

    y = table()[1]
    x = tf.constant([["a b" if value > 0 else "b"] for value in y[:, 0]])
    model, reference = twice(make)
    assert fit_rows(model, x, spoiled(y))["rows_left_out"] == [4]
    for start in range(0, len(y), 32):
        rows = np.setdiff1d(np.arange(len(y))[start : start + 32], BAD_ROWS)
        reference.fit(tf.gather(x, rows), y[rows], verbose=0)
    assert_close(values(model.weights), values(reference.weights))


@only_on("torch")
def test_a_pytorch_module_keeps_bad_rows_out_of_its_statistics():
    import torch

    norm = torch.nn.BatchNorm1d(4)
    x, y = table()
    model = net(layers.TorchModuleWrapper(norm, output_shape=(None, 4)))
    steps = int(norm.num_batches_tracked)
    assert fit_rows(model, spoiled(x, -999), y)["rows_left_out"] == [4]
    assert int(norm.num_batches_tracked) == steps + 4
    assert norm.running_var.max() < 2


@only_on("torch")
@pytest.mark.slow
def test_torch_compile_gets_the_good_rows(monkeypatch):
    import torch

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f: compile_(f, backend="aot_eager"))
    x, y = table()
    model, reference = twice(lambda: net(metrics=["mae"]))
    model.jit_compile = True
    history, expected = fit_rows(model, spoiled(x), y), fit_good(reference, (x, y))
    assert_close([history[name] for name in expected], expected.values())
    assert_close(values(model.weights), values(reference.weights))


def test_a_batch_with_no_good_row_shows_the_model_s_own_results():
    class Doubling(Subclassed):
        def get_metrics_result(self):
            return {name: 2 * x for name, x in super().get_metrics_result().items()}

    seen, (x, y) = [], table(rows=64)
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: seen.append(float(logs["loss"]))
    )
    with pytest.warns(Warning, match="so many"):
        x = spoiled(x, rows=list(range(32, 64)))
        fit_rows(compiled(Doubling()), x, y, 32, callbacks=[note], epochs=1)
    assert seen[0] > 0
    assert_close(seen[1:], seen[:1])


@only_on("torch")
@pytest.mark.parametrize("mode", [{}, {"training": True}], ids=["none", "forced"])
def test_a_pytorch_module_that_never_hears_of_inference_loses_one_row(mode):
    import torch

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm, self.last = torch.nn.BatchNorm1d(4), layers.Dense(1)

        def call(self, x):
            return self.last(self.norm(x, **mode))

    (x, y), (model, reference) = table(), twice(lambda: compiled(Net()))
    model(x), reference(x)
    assert fit_rows(model, spoiled(x, rows=[40]), y)["rows_left_out"] == [1]
    fit_good(reference, (x, y), [40])
    norm = model.norm.module
    assert norm.num_batches_tracked == reference.norm.module.num_batches_tracked
    assert np.isfinite(values([norm.running_mean, norm.running_var])).all()


def _quantized(mode):
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, "tanh"), layers.Dense(1)]
    )
    if mode == "int8":
        for layer in model.layers:
            layer.enable_lora(2)
    model.quantize(mode)
    return model


def _rematerialized():
    with keras.RematScope("full"):
        parts = [layers.Dense(8, "tanh"), layers.Dense(1)]
    return keras.Sequential([keras.Input((4,)), *parts])


class Folding(keras.Model):
    """Takes each row for two time steps, which it folds into the first axis."""

    def __init__(self, *front):
        super().__init__()
        self.inner = keras.Sequential([*front, layers.Dense(1)])

    def call(self, x):
        steps = self.inner(ops.reshape(x, (-1, 2)))
        return ops.mean(ops.reshape(steps, (-1, 2)), 1, keepdims=True)


HARD_TO_SEE = {
    "int8 with LoRA": lambda: _quantized("int8"),
    "float8": lambda: _quantized("float8"),
    "folded time": lambda: Folding(layers.Dense(8, "tanh")),
    "folded and normalized": lambda: Folding(layers.BatchNormalization()),
}
if BACKEND != "tensorflow":  # There, Keras itself cannot fit such a model.
    HARD_TO_SEE["remat"] = _rematerialized


@pytest.mark.parametrize("name", HARD_TO_SEE)
def test_placeholders_are_found_before_layers_that_are_called_in_other_ways(name):
    x, y = table()
    model = compiled(HARD_TO_SEE[name]())
    history = fit_rows(model, spoiled(x, -999, [5, 70]), y)
    assert history["rows_left_out"] == [2]
    assert history["loss"][0] < 5


def test_a_subclass_of_batch_normalization_does_not_hide_a_placeholder():
    class Own(layers.BatchNormalization):
        def call(self, x, training=None):
            return super().call(2 * x, training=training)

    x, y = table()
    history = fit_rows(net(Own()), spoiled(x + 2000, -999), y)
    assert history["rows_left_out"] == [4]


class Variational(keras.Model):
    """A first feature above 9 overflows the added term, and nothing else."""

    def __init__(self, axis):
        super().__init__()
        self.axis, self.decoder = axis, layers.Dense(4)

    def call(self, x):
        self.add_loss(ops.mean(ops.exp(ops.relu(x - 8) ** 4), self.axis) / 100)
        return self.decoder(x)


def test_an_added_loss_by_row_costs_only_the_rows_that_overflow():
    x = spoiled(table()[0], 12)
    history = fit_rows(compiled(Variational(-1)), x, x)
    assert history["rows_left_out"] == [4]
    assert np.isfinite(history["loss"]).all()


def test_an_added_loss_that_names_no_row_is_given_as_the_reason():
    x = spoiled(table(rows=256)[0], 12, [0, 32, 64, 96, 200])
    with pytest.warns(RuntimeWarning, match="160 in a batch whose loss as a") as caught:
        history = fit_rows(compiled(Variational(None)), x, x)
    (message,) = [str(w.message) for w in caught if "ClipRows" in str(w.message)]
    assert "`add_loss`" in message
    assert "missing values" not in message
    assert np.isfinite(history["loss"]).all()
