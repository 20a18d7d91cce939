"""With no callback, a non-finite value never enters the state of a layer."""

import warnings

import keras
import numpy as np
import pytest
from helpers import (
    KINDS,
    assert_close,
    count,
    fit,
    once,
    only_on,
    reloaded,
    several_steps,
    sgd,
    skips,
    small_model,
    spoiled,
    values,
)
from helpers.spoiled import assert_state_stays_finite, normalized

from keras_clipada import ClipAdam, ClipSGD, NonFiniteGuard


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"steps_per_execution": 3}, marks=several_steps),
        {"run_eagerly": True},
        pytest.param({"jit_compile": True}, marks=only_on("tensorflow")),
    ],
    ids=str,
)
def test_the_statistics_are_those_of_the_other_batches(kind, options):
    model = normalized(sgd(kind, 0.1), **options)
    history = assert_state_stays_finite(model, normalized(sgd(kind, 0.1)))
    assert np.isnan(history["loss"])


@once
def test_so_they_are_after_an_infinity_and_in_a_loaded_model(tmp_path):
    model = normalized()
    model.optimizer.build(model.trainable_variables)
    assert_state_stays_finite(reloaded(model, tmp_path), normalized(), np.inf)


def test_so_they_are_inside_a_loss_scale_optimizer():
    models = [
        normalized(keras.optimizers.LossScaleOptimizer(ClipAdam(), 64.0))
        for _ in range(2)
    ]
    for model, data in zip(models, spoiled.data(), strict=True):
        with warnings.catch_warnings(action="ignore"):
            fit(model, data)
    assert_close(*(model.get_weights() for model in models))


@skips
def test_train_on_batch_and_the_batch_that_builds_the_model_are_covered():
    model = keras.Sequential([keras.layers.BatchNormalization(momentum=0.5)])
    model.compile(ClipAdam(), "mse")
    for x in ([[np.nan], [1]], [[2], [4]]):
        model.train_on_batch(np.float32(x), np.ones((2, 1), "float32"))
    assert_close(values(model.non_trainable_weights), [[1.5], [1]])


@once
@skips
def test_a_variance_that_overflows_takes_its_finite_mean_back_with_it():
    model, reference = normalized(), normalized()
    bad, good = spoiled.data(1e25)
    fit(model, bad)
    fit(reference, good)
    assert_close(*(values(m.non_trainable_weights) for m in (model, reference)))


@once
@skips
def test_terminate_on_nan_still_ends_the_run():
    model = normalized()
    fit(model, spoiled.data()[0], callbacks=[keras.callbacks.TerminateOnNaN()])
    assert count(model.optimizer.iterations) == 1


class Remembering(keras.layers.Layer):
    """Stores NaN to mean "nothing seen"."""

    def build(self, shape):
        self.last = self.add_weight(shape=(), initializer="zeros", trainable=False)
        self.last.assign(np.nan)
        self.seen = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.last.assign(self.last + 1)
            self.seen.assign(self.seen + 1)
        return x


def test_a_layer_whose_state_holds_nan_on_purpose_goes_on():
    layer = Remembering()
    model = keras.Sequential([keras.Input((3,)), layer, small_model()])
    model.compile(ClipAdam(), "mse")
    fit(model)
    assert count(layer.seen) == 4


@pytest.mark.parametrize(
    "make", [keras.optimizers.Adam, lambda: ClipAdam(skip_nonfinite=False)]
)
def test_a_model_with_another_optimizer_is_left_as_in_keras(make):
    model = normalized(make())
    fit(model, spoiled.data()[0])
    assert np.isnan(model.layers[0].moving_mean.numpy()).any()


@only_on("jax", "tensorflow")
def test_a_model_with_no_such_state_gets_the_train_function_of_keras():
    def origin(model):
        model.make_train_function()
        function = getattr(model.train_function, "__wrapped__", model.train_function)
        return function.__code__

    assert origin(small_model(ClipAdam())) is origin(small_model("adam"))


@only_on("tensorflow")
def test_a_stateful_layer_does_not_carry_the_nan_into_later_batches():
    assert_state_stays_finite(spoiled.recurrent(), spoiled.recurrent())


@only_on("torch")
@skips
def test_the_buffers_of_a_pytorch_module_are_covered():
    import torch

    def fitted(data):
        module = torch.nn.BatchNorm1d(3)
        layer = keras.layers.TorchModuleWrapper(module, output_shape=(None, 3))
        model = keras.Sequential([keras.Input((3,)), layer, small_model()])
        model.compile(ClipSGD(), "mse")
        module.reset_running_stats()
        fit(model, data)
        return values([module.running_mean, module.running_var])

    assert_close(*map(fitted, spoiled.data()))


@skips
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_float8_layer_s_history_stays_finite(kind, value):
    dense = keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((3,)), dense])
    dense.quantize("float8")
    model.compile(sgd(kind, 0.1), "mse")
    bad, good = spoiled.data(value)
    fit(model, bad)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert dense.inputs_amax_history.numpy().max() == abs(good[0]).max()


@only_on("torch", "tensorflow")
@pytest.mark.parametrize("has_guard", [False, True])
@pytest.mark.parametrize("where", ["compute_loss", "compute_metrics"])
def test_ctrl_c_in_the_middle_of_a_bad_batch_leaves_the_state_finite(where, has_guard):
    model = normalized(run_eagerly=True)
    bad, good = spoiled.data()
    fit(model, good)
    before = values(model.non_trainable_weights)

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    setattr(model, where, interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(model, bad, callbacks=[NonFiniteGuard()] * has_guard)
    assert_close(values(model.non_trainable_weights), before, 0)


@only_on("torch")
def test_ctrl_c_on_the_way_into_no_grad_leaves_gradients_on():
    import torch

    def interrupt(*args, **kwargs):
        torch.no_grad().__enter__()
        raise KeyboardInterrupt

    fit(model := normalized())
    model.compute_metrics = interrupt
    with torch.enable_grad():
        with pytest.raises(KeyboardInterrupt):
            fit(model)
        assert torch.is_grad_enabled()
