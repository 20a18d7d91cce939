"""The rest of Keras works with our optimizers as it does with its own."""

import itertools

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    KINDS,
    assert_close,
    count,
    fit,
    only_on,
    problem,
    reference,
    sgd,
    small_data,
    small_model,
    stepper,
    train,
    values,
)

from keras_clipada import ClipAdaGrad, ClipAdam, Clipped, ClipSGD


def constrain(model):
    model.get_layer("hidden").kernel.constraint = keras.constraints.NonNeg()


def freeze(model):
    model.get_layer("hidden").trainable = False


def add_lora(model):
    keras.utils.set_random_seed(0)
    model.get_layer("hidden").enable_lora(2)


def plateau():
    return [keras.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=100)]


def wrapped_adam(rate, global_clipnorm, **options):
    inner = keras.optimizers.Adam(rate, **options)
    return Clipped(inner, global_clipnorm=global_clipnorm)


EMA = {"use_ema": True, "ema_momentum": 0.6}
FEATURES = {
    "ema": {"optimizer": EMA},
    "ema_overwrite": {"optimizer": EMA | {"ema_overwrite_frequency": 3}},
    "ema_accumulated": {
        "optimizer": EMA
        | {"ema_overwrite_frequency": 2, "gradient_accumulation_steps": 3}
    },
    "accumulation": {"optimizer": {"gradient_accumulation_steps": 3}},
    "loss_scale_factor": {"optimizer": {"loss_scale_factor": 64.0}},
    "weight_decay": {"optimizer": {"weight_decay": 0.5}},
    "constraint": {"prepare": constrain},
    "frozen_layer": {"prepare": freeze},
    "lora": {"prepare": add_lora},
    "steps_per_execution": {"compile": {"steps_per_execution": 3}},
    "run_eagerly": {"compile": {"run_eagerly": True}},
    "reduce_lr_on_plateau": {"callbacks": plateau},
}


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_gives_what_it_gives_with_keras_adam(name):
    if name == "steps_per_execution" and BACKEND == "torch":
        pytest.skip("Keras has none there")
    feature = FEATURES[name]

    def weights(build):
        model = small_model()
        feature.get("prepare", lambda model: None)(model)
        optimizer = build(0.01, global_clipnorm=1.0, **feature.get("optimizer", {}))
        model.compile(optimizer, "mse", **feature.get("compile", {}))
        fit(model, epochs=3, callbacks=feature.get("callbacks", list)())
        return values(model.weights)

    expected = weights(keras.optimizers.Adam)
    assert_close(weights(ClipAdam), expected)
    assert_close(weights(wrapped_adam), expected)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("mode", reference.MODES)
def test_a_variable_without_a_gradient_keeps_its_value_and_its_state(mode):
    def build():
        return ClipAdam(0.1, accumulator_mode=mode, beta_2=0.5, bias_correction=False)

    weights, gradients = problem(steps=3, shapes=[(2,), (3,)])
    if mode == "global":
        gradients = [[None, second] for _, second in gradients]
        expected = weights[0]
    else:
        gradients[1][0] = None
        expected = train(build(), weights[:1], [gradients[0][:1], gradients[2][:1]])[0]
    assert_close(train(build(), weights, gradients)[:1], [expected])


def test_a_variable_that_its_gradient_overwrites_is_neither_clipped_nor_counted():
    scale, x = keras.Variable([0.0]), keras.Variable([0.0])
    scale.overwrite_with_gradient = True
    stepper(ClipSGD(1, beta_1=0.5), [scale, x], compiled=True)([[99.0], [0.5]])
    assert_close(values([scale, x]), [99, -0.25])


def test_two_optimizers_share_a_model_and_nothing_else():
    weights, gradients = problem()
    variables = [keras.Variable(w) for w in weights]
    first = stepper(ClipAdaGrad(0.1, b0=1.0), variables[:1], compiled=True)
    second = stepper(ClipAdaGrad(0.2, b0=1.0), variables[1:], compiled=True)
    for gradient in gradients:
        first(gradient[:1])
        second(gradient[1:])
    for part, rate in ((slice(0, 1), 0.1), (slice(1, None), 0.2)):
        expected = reference.run(
            "ClipAdaGrad",
            weights[part],
            [g[part] for g in gradients],
            learning_rate=rate,
            clip_level=1.0,
        )
        assert_close(values(variables[part]), expected)


class Doubling(ClipSGD):
    """Overrides the update, and has a slot of its own."""

    def build(self, variables):
        super().build(variables)
        self.calls = self.add_variable((), name="calls")

    def update_step(self, gradient, variable, learning_rate):
        self.assign_add(self.calls, 1.0)
        self.assign_sub(variable, 2 * learning_rate * gradient)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_subclass_that_overrides_update_step_inherits_clipping_and_skipping(compiled):
    optimizer = Doubling(1)
    gradients = [[[30.0, 40.0]], [[np.nan, 0.0]]]
    assert_close(train(optimizer, [[0.0, 0.0]], gradients, compiled), [[-1.2, -1.6]])
    assert (count(optimizer.calls), count(optimizer.skipped_steps)) == (1, 1)


def test_a_subclass_can_change_the_rate_of_each_variable():
    class Layerwise(ClipAdam):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate / 10)

    weights, gradients = problem()
    expected = train(keras.optimizers.Adam(0.01, clipnorm=1.0), weights, gradients)
    assert_close(train(Layerwise(0.1), weights, gradients, compiled=True), expected)


@only_on("tensorflow")
def test_plain_tensorflow_variables_in_a_custom_loop():
    import tensorflow as tf

    x, optimizer = tf.Variable([3.0, 4.0]), ClipAdam(0.1, weight_decay=0.1)

    @tf.function
    def step():
        optimizer.apply_gradients([(2 * x, x)])

    step()
    assert_close([x.numpy()], [[2.87, 3.86]])


@only_on("torch")
def test_sparse_and_strided_torch_gradients():
    import torch

    dense = torch.tensor([[3.0, 0.0], [4.0, 0.0]])
    for gradient in (dense.to_sparse(), dense.T.contiguous().T):
        actual = train(ClipAdam(0.1), [np.zeros((2, 2))], [[gradient]])
        assert_close(actual, [[[-0.1, 0], [-0.1, 0]]])


def test_accumulation_in_fit_equals_one_large_batch_with_an_embedding():
    data = small_data(embedding=True)
    small = small_model(ClipAdam(0.05, gradient_accumulation_steps=4), embedding=True)
    large = small_model(ClipAdam(0.05), embedding=True)
    fit(small, data, batch_size=4)
    fit(large, data, batch_size=16)
    assert_close(values(small.weights), values(large.weights))


def test_an_error_in_a_train_step_reaches_the_user():
    model = small_model()
    model.get_layer("hidden").trainable = False
    model.compile(ClipAdam(use_ema=True), "mse")
    model.optimizer.build(model.trainable_variables)
    model.get_layer("hidden").trainable = True
    with pytest.raises(ValueError, match="built with"):
        fit(model)


@pytest.mark.filterwarnings("ignore:The model does not have any trainable weights")
@pytest.mark.parametrize(
    ("kind", "level", "mode"),
    list(itertools.product(KINDS, ["auto", 1.0], ["global", "variable"])),
)
def test_a_model_without_trainable_weights_fits_and_stays(kind, level, mode):
    model = small_model()
    model.trainable = False
    model.compile(sgd(kind, clip_level=level, clip_mode=mode), "mse")
    model.optimizer.build([])
    fit(model)
    assert_close(values(model.weights), values(small_model().weights), 0)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    ("kind", "compiled"), list(itertools.product(KINDS, [False, True]))
)
def test_a_sum_is_applied_though_the_last_batch_has_no_gradient_for_it(kind, compiled):
    x, y = keras.Variable([0.0, 0.0]), keras.Variable(0.0)
    x.constraint = keras.constraints.NonNeg()
    optimizer = sgd(kind, gradient_accumulation_steps=2, clip_level=1)
    step = stepper(optimizer, [x, y], compiled)
    step([[6.0, -6.0], 1.0])
    step([None, 1.0])
    norm = np.linalg.norm([3, -3, 1])
    assert_close(values([x, y]), [[0, 3 / norm], -1 / norm])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("build", [ClipAdam, wrapped_adam])
def test_a_variable_without_a_gradient_in_a_whole_window_stays(build):
    optimizer = build(
        0.1, global_clipnorm=9, weight_decay=1.0, gradient_accumulation_steps=2
    )
    # The first has momentum from one window, and no gradient in the next.
    gradients = [[1.0, 1.0, 1.0], [1.0, 1.0, 1.0], [None, 1.0, 1.0], [None, None, 1.0]]
    first, second, third = train(optimizer, [1.0] * 3, gradients, compiled=True)
    assert_close([first, third], [0.8, 0.62], 1e-4)
    assert third < second < 0.7
