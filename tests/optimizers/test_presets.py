"""The fourteen classes are one rule. This is the table of their released constants."""

import pytest
from helpers import assert_close, make, problem, reference, train

ADAGRAD = {"learning_rate": 1.0, "b0": 1.0, "accumulator_mode": "global"}
ADAGRAD |= {"beta_1": 0.0, "epsilon": 1e-7}
R_ADAGRAD = ADAGRAD | {"learning_rate": 0.1, "eta": "lr_squared"}
ADAM = {"learning_rate": 0.001, "b0": 0.0, "accumulator_mode": "coordinate"}
ADAM |= {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7, "bias_correction": True}
DELAYED_ADAM = ADAM | {"eta": 1.0, "b0": 0.01, "bias_correction": False}
GLOBAL = {"clip_level": 1.0, "clip_mode": "global"}
EACH = {"clip_level": 1.0, "clip_mode": "variable"}
PRESETS = {
    "AdaGrad": ADAGRAD,
    "AdaGradD": ADAGRAD,
    "RAdaGrad": R_ADAGRAD,
    "RAdaGradD": R_ADAGRAD,
    "ClipAdaGrad": ADAGRAD | GLOBAL,
    "ClipAdaGradD": ADAGRAD | GLOBAL,
    "ClipRAdaGrad": R_ADAGRAD | GLOBAL,
    "ClipRAdaGradD": R_ADAGRAD | GLOBAL,
    "ClipSGD": {"learning_rate": 0.1, "beta_1": 0.0} | GLOBAL,
    "ClipAdam": ADAM | EACH,
    "ClipAdamW": ADAM | EACH | {"weight_decay": 0.004},
    "ClipRAdam": ADAM | EACH | {"eta": 1.0},
    "ClipRAdamD": DELAYED_ADAM | EACH,
    "RAdamD": DELAYED_ADAM,
}


@pytest.mark.parametrize("name", reference.CLASSES)
def test_a_class_has_its_constants_and_steps_by_them(name):
    optimizer, constants = make(name), PRESETS[name]
    config = optimizer.get_config()
    rate = {"learning_rate": pytest.approx(constants["learning_rate"])}
    assert {key: config[key] for key in constants} == constants | rate
    weights, gradients = problem()
    expected = reference.run(name, weights, gradients, **constants)
    assert_close(train(optimizer, weights, gradients), expected)
