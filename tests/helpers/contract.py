"""Comparing one of our classes with the paper's algorithm in float64."""

from helpers import assert_close, make, problem, reference, train
from helpers.reference import CLASSES


def arguments(name, clip_mode="global", accumulator_mode="global", **others):
    family, clips, reweights, _ = CLASSES[name]
    chosen = {"learning_rate": 0.3, "beta_1": 0.0, "weight_decay": 0.0}
    if clips:
        chosen |= {"clip_level": 0.8, "clip_mode": clip_mode}
    if reweights:
        chosen |= {"eta": 0.4}
    if family != "SGD":
        chosen |= {"b0": 0.7, "accumulator_mode": accumulator_mode, "epsilon": 0.0}
    if family == "Adam":
        chosen |= {"beta_1": 0.8, "beta_2": 0.9, "bias_correction": False}
    return chosen | {k: v for k, v in others.items() if k in chosen}


def check(name, chosen, compiled=False, shapes=None):
    weights, gradients = problem(shapes=shapes) if shapes else problem()
    actual = train(make(name, **chosen), weights, gradients, compiled)
    assert_close(actual, reference.run(name, weights, gradients, **chosen))
