"""Runs that were saved with format 1 of "auto" go on without a jump.

`saved/auto-format-1.npz` has what the last release with that format stored and then
did. Running this file with that release wrote it. Never rewrite it.
"""

from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    built,
    everything,
    fit,
    make,
    portable_but,
    small_data,
    stepper,
    values,
)
from test_saved_files import adam, wrapped

from keras_clipada import Clipped

SAVED = Path(__file__).parent / "saved"
RELEASED = SAVED / "auto-format-1.npz"
FILES = {"adam-from-jax": adam, "wrapped-adamw-from-torch": wrapped}
OPTIMIZERS = {
    "ClipAdam": lambda: make("ClipAdam", clip_level="auto"),
    "ClipRAdaGradD": lambda: make("ClipRAdaGradD", clip_level="auto", beta_1=0.5),
    "ClipSGD": lambda: make("ClipSGD", 1e-4, clip_level="auto"),
    "Clipped": lambda: Clipped(keras.optimizers.Adam(), clip_level="auto"),
}
BEFORE, AFTER = 400, 30


def start(name):
    variables = [keras.Variable(np.zeros(shape, "float32")) for shape in [(8, 5), (5,)]]
    optimizer = OPTIMIZERS[name]()
    return optimizer, variables, stepper(optimizer, variables, compiled=True)


def steps(step, variables, times):
    """Return the moves for large, skewed gradients, which raise the level."""
    path = [np.concatenate(values(variables), axis=None)]
    for t in times:
        rng = np.random.default_rng(t)
        step([(50 * rng.pareto(2, v.shape)).astype("float32") for v in variables])
        path.append(np.concatenate(values(variables), axis=None))
    return np.diff(path, axis=0)


def one_more_update(model):
    """Return all but the level's state, after the two batches that a window lacks."""
    model.jit_compile = False
    fit(model, small_data(rows=32))
    variables = model.weights + model.optimizer.variables
    return values([v for v in variables if not v.name.startswith("level_")])


def released(prefix):
    with np.load(RELEASED) as arrays:
        return [arrays[key] for key in arrays if key.startswith(prefix + "/")]


@pytest.mark.parametrize("name", portable_but(OPTIMIZERS, "ClipAdam"))
def test_the_steps_go_on_as_they_would_have(name):
    optimizer, variables, step = start(name)
    optimizer.set_weights(released(f"{name}/state"))
    (expected,) = released(f"{name}/steps")
    actual = steps(step, variables, range(BEFORE, BEFORE + AFTER))
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(
        expected, axis=1
    )
    assert errors[0] < 1e-3
    assert errors.max() < 0.25


@pytest.mark.parametrize("case", FILES)
@pytest.mark.portable
def test_a_file_opens_whole_and_takes_the_update_that_it_would_have(case):
    loaded = keras.saving.load_model(SAVED / f"{case}.keras")
    from_weights = built(FILES[case]())
    from_weights.load_weights(SAVED / f"{case}.weights.h5")
    assert_close(everything(from_weights), everything(loaded), 0)
    assert_close(one_more_update(loaded), released(case), 1e-4)


if __name__ == "__main__":
    record = {}
    for case in FILES:
        record[case] = one_more_update(keras.saving.load_model(SAVED / f"{case}.keras"))
    for name in OPTIMIZERS:
        optimizer, variables, step = start(name)
        steps(step, variables, range(BEFORE))
        record[f"{name}/state"] = [np.array(v.numpy()) for v in optimizer.variables]
        record[f"{name}/steps"] = [
            steps(step, variables, range(BEFORE, BEFORE + AFTER))
        ]
    arrays = {f"{k}/{i}": a for k, each in record.items() for i, a in enumerate(each)}
    np.savez_compressed(RELEASED, **arrays)
