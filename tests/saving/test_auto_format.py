"""Runs that were saved with an older format of "auto" go on without a jump.

`saved/auto-format-N.npz` has what the last release with format N stored and then did.
Running this file with that release wrote it. Never rewrite one.
"""

import sys
import zipfile
from functools import partial
from itertools import permutations

import h5py
import keras
import numpy as np
import pytest
from helpers import (
    SAVED,
    assert_close,
    count,
    everything,
    fit,
    make,
    once,
    small_data,
    small_model,
    stepper,
    values,
)
from numpy.linalg import norm

from keras_clipada import Clipped, WarmupLinearDecay


def adam():
    optimizer = make(
        "ClipAdamW",
        WarmupLinearDecay(0.05, 30),
        clip_level="auto",
        gradient_accumulation_steps=3,
    )
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def wrapped():
    inner = keras.optimizers.AdamW(0.05, gradient_accumulation_steps=3, amsgrad=True)
    inner.exclude_from_weight_decay(var_names=["bias"])
    return Clipped(inner, clip_level="auto")


FILES = {
    "adam-from-jax": (1, adam),
    "wrapped-adamw-from-torch": (1, wrapped),
    "adam-auto-2-from-jax": (2, adam),
    "wrapped-adamw-auto-2-from-torch": (2, wrapped),
    "noted-from-torch": (
        2,
        lambda: make("ClipRAdamD", clip_level="auto", use_ema=True),
    ),
    "noted-wrapped-from-torch": (2, wrapped),
}
auto = partial(make, clip_level="auto")
OPTIMIZERS = {
    "ClipAdam": partial(auto, "ClipAdam"),
    "ClipRAdaGradD": partial(auto, "ClipRAdaGradD", beta_1=0.5),
    "ClipSGD": partial(auto, "ClipSGD", 1e-4),
    "Clipped": lambda: Clipped(keras.optimizers.Adam(), clip_level="auto"),
    "ClipAdam-variable": partial(auto, "ClipAdam", clip_mode="variable"),
    "ClipAdam-global": partial(auto, "ClipAdam", clip_mode="global"),
}
BEFORE, AFTER = 400, 30
# The size of each variable's gradient at step t. The noise is skewed, which raises the
# level. Format 2 also lowered the level of a norm that kept falling.
SIZES = {
    "large": lambda t: (50, 50),
    "small": lambda t: (1e-3, 1e-3),
    "unequal": lambda t: (50, 0.05),
    "falling": lambda t: (1e6 * 0.99**t,) * 2,
}
RUNS = [(1, name, "large") for name in list(OPTIMIZERS)[:4]]
RUNS += [(2, name, size) for name in OPTIMIZERS for size in SIZES]
# No state of today's rule gives the steps of these runs. Each has a test of its own.
CHANGED = [("ClipAdam", "falling"), ("ClipSGD", "falling")]


def start(name):
    variables = [keras.Variable(np.zeros(shape, "float32")) for shape in [(8, 5), (5,)]]
    optimizer = OPTIMIZERS[name]()
    return optimizer, variables, stepper(optimizer, variables, compiled=True)


def steps(step, variables, size, times):
    """Return the moves of all weights. Each starts from 0, to keep all its digits."""
    moves = []
    for t in times:
        rng, pairs = (
            np.random.default_rng(t),
            zip(variables, SIZES[size](t), strict=True),
        )
        for variable in variables:
            variable.assign(np.zeros(variable.shape, "float32"))
        step([(scale * rng.pareto(2, v.shape)).astype("float32") for v, scale in pairs])
        moves.append(np.concatenate(values(variables), axis=None))
    return np.array(moves)


def all_but_level(model):
    variables = model.weights + model.optimizer.variables
    return [v for v in variables if not v.name.startswith("level_")]


def one_more_update(model):
    """Return all but the level's state, after the two batches that a window lacks."""
    model.jit_compile = False
    fit(model, small_data(rows=32))
    return values(all_but_level(model))


def key(version, name, size):
    return name if version == 1 else f"{name}, {size}"


def released(version, prefix):
    with np.load(SAVED / f"auto-format-{version}.npz") as arrays:
        return [arrays[key] for key in arrays if key.startswith(prefix + "/")]


def resumed(version, name, size):
    """Return the steps after loading, and those that the release went on to take."""
    optimizer, variables, step = start(name)
    optimizer.set_weights(released(version, f"{key(version, name, size)}/state"))
    (expected,) = released(version, f"{key(version, name, size)}/steps")
    return steps(step, variables, size, range(BEFORE, BEFORE + AFTER)), expected


def in_file(name, folder):
    """Return the optimizer's variables, as they are in a `.keras` file."""
    with zipfile.ZipFile(SAVED / name) as archive:
        path = archive.extract("model.weights.h5", folder)
    with h5py.File(path) as file:
        stored = file["optimizer/vars"]
        return [stored[key][()] for key in sorted(filter(str.isdigit, stored), key=int)]


@pytest.mark.parametrize(
    ("version", "name", "size"), [run for run in RUNS if run[1:] not in CHANGED]
)
def test_the_steps_go_on_as_they_would_have(version, name, size):
    actual, expected = resumed(version, name, size)
    errors = norm(actual - expected, axis=1) / norm(expected, axis=1)
    assert errors[0] < 1e-3
    assert errors.max() < 0.25


@once
def test_variables_that_were_cut_unequally_come_to_one_level_gradually():
    """Format 2 cut one variable 26 times as hard as the other. One norm cannot."""
    actual, expected = resumed(2, "ClipAdam", "falling")
    ratios = norm(actual, axis=1) / norm(expected, axis=1)
    assert ratios[0] == pytest.approx(1, abs=0.1)
    assert 1 < ratios.min() <= ratios.max() < 2.5


@once
def test_sgd_that_was_saved_at_its_longest_step_gets_todays_bound():
    actual, expected = resumed(2, "ClipSGD", "falling")
    assert_close([actual], [expected * 0.15 / 0.5])


@once
@pytest.mark.parametrize("name", ["ClipAdam", "ClipAdam-variable", "Clipped"])
def test_a_level_that_was_saved_below_one_rises_to_it(name):
    optimizer, variables, step = start(name)
    optimizer.set_weights(released(2, f"{name}, small/state"))
    steps(step, variables, "small", range(600))
    before = count(optimizer.clipped_steps)
    step([np.full(v.shape, 0.14, "float32") for v in variables])  # Its norm is 0.94.
    assert count(optimizer.clipped_steps) == before


@once
@pytest.mark.parametrize("names", [*permutations(["ClipAdam", "ClipAdam-variable"])])
def test_a_state_goes_on_in_the_other_mode_that_has_its_shapes(names):
    (first, *running), (second, *other) = map(start, names)
    steps(*reversed(running), "large", range(100))
    second.set_weights([np.array(v.numpy()) for v in first.variables])
    expected, actual = (
        steps(*reversed(each), "large", range(100, 130)) for each in (running, other)
    )
    ratios = norm(actual, axis=1) / norm(expected, axis=1)
    assert ratios.min() > 0.5
    assert ratios.max() < 2


@pytest.mark.parametrize("case", FILES)
def test_a_file_opens_whole_and_takes_the_update_that_it_would_have(case):
    version, make_optimizer = FILES[case]
    loaded = keras.saving.load_model(SAVED / f"{case}.keras")
    from_weights = small_model(make_optimizer())
    from_weights.load_weights(SAVED / f"{case}.weights.h5")
    assert_close(everything(from_weights), everything(loaded), 0)
    actual, expected = one_more_update(loaded), released(version, case)
    # These two have medians near 1, which the level no longer follows. So it differs.
    is_near = case in ("adam-auto-2-from-jax", "noted-from-torch")
    if is_near:
        at = [v.name for v in all_but_level(loaded)].index("clip_level")
        assert actual.pop(at) == pytest.approx(expected.pop(at), rel=0.1)
    assert_close(actual, expected, 1e-2 if is_near else 1e-4)
    weights = slice(len(loaded.weights))
    assert_close(actual[weights], expected[weights], 1e-4)


@once
def test_a_file_saved_after_assigning_global_clipnorm_opens_and_clips_there(tmp_path):
    """It is from a release that ignored the assignment, and so trained with "auto"."""
    name = "assigned-global-clipnorm.keras"
    optimizer = keras.saving.load_model(SAVED / name).optimizer
    assert_close(values(optimizer.variables), in_file(name, tmp_path), 0)
    assert (optimizer.clip_level, optimizer.clip_mode) == (0.01, "global")


if __name__ == "__main__":
    version, record = int(sys.argv[1]), {}
    for case in (case for case in FILES if FILES[case][0] == version):
        record[case] = one_more_update(keras.saving.load_model(SAVED / f"{case}.keras"))
    for run in (run for run in RUNS if run[0] == version):
        optimizer, variables, step = start(run[1])
        steps(step, variables, run[2], range(BEFORE))
        state = [np.array(v.numpy()) for v in optimizer.variables]
        after = steps(step, variables, run[2], range(BEFORE, BEFORE + AFTER))
        record[f"{key(*run)}/state"] = state
        record[f"{key(*run)}/steps"] = [after.astype("float32")]
    arrays = {f"{k}/{i}": a for k, each in record.items() for i, a in enumerate(each)}
    np.savez_compressed(SAVED / f"auto-format-{version}.npz", **arrays)
