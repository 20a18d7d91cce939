"""Every class, in every mode, against the paper's algorithms in float64."""

import itertools

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    assert_close,
    fit,
    make,
    only_on,
    problem,
    reference,
    small_model,
    train,
    values,
)
from helpers.contract import arguments, check
from helpers.reference import ACCUMULATORS, CLASSES, MODES

from keras_clipada import AdaGrad, ClipAdam, ClipAdamW, ClipRAdaGradD, ClipSGD

pytestmark = pytest.mark.usefixtures("either_path")


EVERY_MODE = [
    (name, *modes)
    for name, (family, clips, _, _) in CLASSES.items()
    for modes in itertools.product(
        MODES if clips else ["global"], ACCUMULATORS if family != "SGD" else ["global"]
    )
]


every_mode = pytest.mark.parametrize(
    ("name", "clip_mode", "accumulator_mode"), EVERY_MODE
)


@every_mode
def test_follows_the_paper(name, clip_mode, accumulator_mode):
    # Compiled, as `fit` runs it.
    check(name, arguments(name, clip_mode, accumulator_mode), compiled=True)


@every_mode
def test_follows_the_rule_with_every_option_on(name, clip_mode, accumulator_mode):
    options = {"beta_1": 0.6, "epsilon": 0.01, "eta": "lr_squared"}
    options |= {"bias_correction": True, "weight_decay": 0.1}
    check(name, arguments(name, clip_mode, accumulator_mode, **options))


@only_on("torch")
@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("mode", MODES)
def test_fused_kernels_follow_the_rule_on_tensors_that_they_cut_up(name, mode):
    b0 = 0.7 if CLASSES[name][3] else 0.0
    options = {"b0": b0, "epsilon": 0.01, "bias_correction": True, "clip_level": 2.0}
    chosen = arguments(name, mode, "coordinate", weight_decay=0.1, **options)
    check(name, chosen, shapes=[(5,), (3, 360_000), (2, 2)])


@pytest.mark.parametrize(
    ("name", "mode"), list(itertools.product(["ClipRAdaGradD", "ClipAdam"], MODES))
)
def test_a_model_that_is_updated_in_several_parts_follows_the_rule(name, mode):
    shapes = [(2,), (130, 130), *[(2, 3), (2,), ()] * 18]
    check(name, arguments(name, mode, mode, weight_decay=0.1), True, shapes)


@pytest.mark.parametrize("name", ["ClipRAdaGradD", "ClipRAdam"])
def test_a_schedule_sets_both_the_rate_and_lr_squared(name):
    weights, gradients = problem()
    chosen = arguments(name, eta="lr_squared")
    schedule = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.8)
    optimizer = make(name, **chosen | {"learning_rate": schedule})
    chosen["learning_rate"] = lambda t: 0.5 * 0.8**t
    expected = reference.run(name, weights, gradients, **chosen)
    assert_close(train(optimizer, weights, gradients, compiled=True), expected)


@pytest.mark.parametrize(
    ("ours", "peer"),
    [
        (lambda: ClipAdam(clip_level=None), lambda: keras.optimizers.Adam()),
        (
            lambda: ClipAdam(0.05, clip_level=None, epsilon=0.1),
            lambda: keras.optimizers.Adam(0.05, epsilon=0.1),
        ),
        (lambda: ClipAdam(0.05), lambda: keras.optimizers.Adam(0.05, clipnorm=1.0)),
        (lambda: ClipAdamW(0.1, clip_level=None), lambda: keras.optimizers.AdamW(0.1)),
        (
            lambda: AdaGrad(
                0.1, accumulator_mode="coordinate", epsilon=0, b0=(0.1 + 1e-7) ** 0.5
            ),
            lambda: keras.optimizers.Adagrad(0.1),
        ),
        (
            lambda: ClipSGD(0.01 / (1 - 0.9), beta_1=0.9, clip_level=None),
            lambda: keras.optimizers.SGD(0.01, momentum=0.9),
        ),
    ],
    ids=["Adam", "Adam-epsilon", "Adam-clipnorm", "AdamW", "Adagrad", "SGD-momentum"],
)
def test_equals_its_keras_peer(ours, peer):
    weights, gradients = problem(steps=12)
    assert_close(train(ours(), weights, gradients), train(peer(), weights, gradients))


@pytest.mark.parametrize("name", CLASSES)
def test_defaults_lower_the_loss_in_fit(name):
    x = np.random.default_rng(0).normal(size=(256, 3)).astype("float32")
    history = fit(small_model(make(name)), (x, x[:, :1]), batch_size=8, epochs=6)
    assert history.history["loss"][-1] < 0.7 * history.history["loss"][0]


@pytest.mark.parametrize("mode", ACCUMULATORS)
@pytest.mark.parametrize("compiled", [False, True])
def test_zero_over_zero_is_a_zero_step(mode, compiled):
    optimizer = ClipAdam(epsilon=0, accumulator_mode=mode)
    assert train(optimizer, [[2.0]], [[[0.0]]], compiled)[0] == 2.0
    optimizer = ClipAdam(epsilon=0, accumulator_mode=mode)
    kernel = np.ones((3, 2), "float32")
    assert_close(train(optimizer, [kernel], [[0 * kernel]], compiled), [kernel], 0)


def test_increments_too_small_for_b0_squared_still_add_up():
    optimizer = ClipRAdaGradD(1e-4, b0=1.0)
    train(optimizer, [[0.0]], [[[1.0]]] * 50, compiled=True)
    assert_close([values(optimizer.variables)[-1] / 1e-8], [50])


def test_gradients_are_left_as_they_were():
    gradient = keras.ops.convert_to_tensor([30.0, 40.0])
    for optimizer in (ClipAdam(), ClipRAdaGradD(), ClipAdam(clipvalue=1)):
        train(optimizer, [[0.0, 0.0]], [[gradient]])
    assert_close(values([gradient]), [[30, 40]])


@pytest.mark.parametrize("name", ["ClipAdam", "ClipAdaGrad"])
def test_update_step_alone_updates_one_variable(name):
    weights, gradients = problem(steps=1, shapes=[(3,)])
    chosen = arguments(name, clip_level=None)
    optimizer, variable = make(name, **chosen), keras.Variable(weights[0])
    optimizer.build([variable])
    gradient = keras.ops.convert_to_tensor(gradients[0][0])
    optimizer.update_step(gradient, variable, optimizer.learning_rate)
    assert_close(values([variable]), reference.run(name, weights, gradients, **chosen))


@pytest.mark.parametrize("mode", MODES)
def test_update_step_alone_adds_each_gradient_to_the_accumulator(mode):
    x = keras.Variable([0.0])
    optimizer = AdaGrad(1.0, b0=1, epsilon=0, accumulator_mode=mode)
    optimizer.build([x])
    path = [0.0]
    for _ in range(3):
        optimizer.update_step(keras.ops.ones(1), x, optimizer.learning_rate)
        path.append(values([x])[0][0])
    assert_close(-np.diff(path), [2**-0.5, 3**-0.5, 4**-0.5])


@pytest.mark.skipif(
    BACKEND == "tensorflow", reason="Keras has no stateless_apply there"
)
@pytest.mark.parametrize("name", ["ClipAdam", "ClipRAdaGradD"])
def test_stateless_apply_returns_the_step_and_changes_nothing(name):
    weights, gradients = problem(steps=1)
    chosen = arguments(name, epsilon=0.01)
    optimizer, variables = make(name, **chosen), [keras.Variable(w) for w in weights]
    optimizer.build(variables)
    before = values(variables + optimizer.variables)
    new, _ = optimizer.stateless_apply(
        [v.value for v in optimizer.variables],
        gradients[0],
        [v.value for v in variables],
    )
    assert_close(values(new), reference.run(name, weights, gradients, **chosen))
    assert_close(values(variables + optimizer.variables), before, 0)
