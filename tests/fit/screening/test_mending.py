"""A finite loss with a NaN gradient trains on, and the NaN is counted."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, count, nan_bugs, only_on, skips, values
from helpers.dirty import assert_no_harm, compiled, fit_plain, fit_rows, twice
from helpers.nan_bugs import BACKWARD, BUGS, EVERY_TENTH, X, Y, dense, stack

from keras_clipada import ClipAdam, ClipRows

layers, ops = keras.layers, keras.ops


def test_a_mask_after_the_arithmetic_trains_as_a_sound_one():
    keras.utils.set_random_seed(0)
    model, x, y = nan_bugs.mask_after_the_arithmetic()
    keras.utils.set_random_seed(0)
    reference = nan_bugs.mask_after_the_arithmetic(nan_bugs.sound_mask)[0]
    history, expected = (
        fit_rows(model, x, y, epochs=2),
        fit_plain(reference, x, y, epochs=2),
    )
    assert_close(values(model.weights), values(reference.weights))
    assert_close(history["loss"], expected["loss"])
    assert history["gradients_mended"] == [np.isnan(y).sum()] * 2
    assert history["targets_missing"] == history["rows_left_out"] == [0, 0]


def test_identical_pairs_train_as_with_an_epsilon_under_the_root():
    keras.utils.set_random_seed(0)
    model, x, y = nan_bugs.distance_of_identical_pairs()
    keras.utils.set_random_seed(0)
    reference = nan_bugs.distance_of_identical_pairs(epsilon=1e-20)[0]
    history, expected = fit_rows(model, x, y), fit_plain(reference, x, y)
    assert_close(history["loss"], expected["loss"], 1e-4)
    # Each pair has two embeddings of three entries.
    assert history["gradients_mended"] == [6 * len(y[EVERY_TENTH])]


@pytest.mark.parametrize("name", BACKWARD)
def test_no_update_is_lost_where_most_would_be(name):
    model, x, y = BUGS[name][0]()
    with pytest.warns(RuntimeWarning, match="has skipped"):
        fit_plain(model, x, y)
    assert count(model.optimizer.skipped_steps) > 4

    model, x, y = BUGS[name][0]()
    if BACKEND == "tensorflow":
        model.jit_compile = True
    history = fit_rows(model, x, y, epochs=2)
    assert count(model.optimizer.skipped_steps) == 0
    assert history["loss"][1] < history["loss"][0]
    assert min(history["gradients_mended"]) > 0


def test_it_mends_for_keras_own_optimizer_too():
    model, x, y = nan_bugs.layer_norm_of_a_padded_step()
    fit_rows(compiled(model), x, y)
    assert all(np.isfinite(w).all() for w in model.get_weights())


def test_a_gradient_that_is_lost_as_a_whole_is_a_warning():
    def spread(y, p):
        """Each row is at a distance of 0 from itself."""
        return ops.mean(ops.sqrt(ops.sum((p[:, None] - p[None]) ** 2, -1)), -1)

    with pytest.warns(RuntimeWarning, match="whole gradient .* 8 of 8 steps.*'spread'"):
        fit_rows(dense(outputs=2, loss=spread), X, Y)


def test_a_nan_inside_a_layer_that_learns_is_skipped_and_named(capsys):
    class Rooted(layers.Dense):
        def call(self, x):
            return ops.sqrt(super().call(x) ** 2)

    model = stack((4,), Rooted(2, use_bias=False, name="inner"), layers.Dense(1))
    with pytest.warns(RuntimeWarning, match="has skipped 1 update") as caught:
        fit_rows(model, nan_bugs.changed(X, 40, 0), Y)
    assert "backward pass, the layer 'inner' (Rooted)" in capsys.readouterr().out
    assert not any("ClipRows" in str(warning.message) for warning in caught)


def half_precision(make):
    keras.config.set_dtype_policy("mixed_float16")
    return make()


@pytest.mark.parametrize("activation", [None, "softmax"], ids=["linear", "softmax"])
def test_an_overflow_of_float16_lowers_the_scale_as_without_the_callback(activation):
    def make():
        own = layers.Lambda(lambda x: x)
        parts = [
            layers.Dense(3),
            own,
            layers.Dense(3),
            own,
            layers.Activation(activation),
        ]
        model = keras.Sequential([keras.Input((4,)), *parts])
        wrapper = keras.optimizers.LossScaleOptimizer(ClipAdam(), 2.0**22)
        model.compile(wrapper, "categorical_crossentropy" if activation else "mse")
        return model

    model, reference = twice(lambda: half_precision(make))
    y = np.eye(3, dtype="float32")[np.arange(len(X)) % 3]
    history = fit_rows(model, X, y)
    fit_plain(reference, X, y)
    scale = float(model.optimizer.dynamic_scale.numpy())
    assert scale == float(reference.optimizer.dynamic_scale.numpy()) < 2**21
    assert history["gradients_mended"] == [0]
    assert_close(values(model.weights), values(reference.weights), 1e-3)


def test_in_float16_a_nan_from_the_loss_costs_no_batch():
    model, x, y = half_precision(nan_bugs.mask_after_the_arithmetic)
    assert fit_rows(model, x, y)["gradients_mended"] == [np.isnan(y).sum()]
    assert count(model.optimizer.inner_optimizer.iterations) == 8


def test_in_float16_a_nan_from_a_layer_is_mended_once_the_scale_is_low():
    model, x, y = half_precision(nan_bugs.distance_of_identical_pairs)
    history = fit_rows(model, x, y, epochs=2)
    assert float(model.optimizer.dynamic_scale.numpy()) == 256
    assert count(model.optimizer.inner_optimizer.iterations) == 16 - 7
    assert history["loss"][1] < history["loss"][0]


def test_a_sigmoid_keeps_its_logits_for_the_loss():
    """TensorFlow's cross-entropy finds them, and so does not clip at 1e-7."""

    def make():
        steep = layers.Dense(
            2, "sigmoid", kernel_initializer=keras.initializers.Constant(9)
        )
        return compiled(stack((4,), layers.Lambda(lambda x: x), steep), "bce")

    assert_no_harm(make, X, np.float32(X[:, :2] > 0))


@only_on("jax")
def test_a_loss_can_differentiate_the_model_in_forward_mode():
    import jax

    class Sloped(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [layers.Dense(3, "tanh"), layers.Dense(1)]

        def call(self, x):
            return self.parts[1](self.parts[0](x))

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            slope = jax.jvp(self, (x,), (ops.ones_like(x),))[1]
            return ops.mean((y - y_pred) ** 2 + slope**2)

    assert_no_harm(lambda: compiled(Sloped(), None), X, Y)


@only_on("torch")
@pytest.mark.slow
@skips
def test_under_torch_compile_it_mends_from_the_first_skips_on(monkeypatch):
    import torch

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f: compile_(f, backend="aot_eager"))
    model, x, y = nan_bugs.distance_of_identical_pairs()
    model.jit_compile = True
    history = model.fit(
        x, y, 32, 2, verbose=0, shuffle=False, callbacks=ClipRows()
    ).history
    assert count(model.optimizer.skipped_steps) == 2
    assert history["gradients_mended"][1] == 6 * len(y[EVERY_TENTH])
