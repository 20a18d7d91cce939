"""Format 4 appends a float32 copy of each half-precision average. Older states load.

Running this file with release 0.1.0, on TensorFlow and then on JAX, wrote
`saved/averages/`. Never rewrite that folder.
"""

import pickle

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    KERAS,
    KINDS,
    SAVED,
    assert_close,
    assert_resumes,
    everything,
    fit,
    once,
    only_on,
    reads_new_layers,
    small_model,
    values,
)

from keras_clipada import ClipAdam, Clipped

FOLDER = SAVED / "averages"
pytestmark = pytest.mark.parametrize("kind", KINDS)


def untrained(kind):
    keras.config.set_dtype_policy("float16")
    options = {"use_ema": True, "ema_momentum": 0.5, "epsilon": 0.01, "name": "adam"}
    model = small_model()
    model = keras.Model(model.inputs[0], model.outputs[0], name="model")
    own, inner = ClipAdam(0.05, **options), keras.optimizers.Adam(0.05, **options)
    optimizer = own if kind == "own" else Clipped(inner, name="wrapped")
    model.compile(optimizer, "mse", jit_compile=False)
    return model


def stored(kind, backend):
    with np.load(FOLDER / f"{kind}-{backend}.npz") as arrays:
        return list(arrays.values())


def from_keras_file(kind):
    return keras.saving.load_model(FOLDER / f"{kind}.keras")


def from_pickle(kind):
    return pickle.loads((FOLDER / f"{kind}.pickle").read_bytes())


def from_weights_file(kind):
    (model := untrained(kind)).load_weights(FOLDER / f"{kind}.weights.h5")
    return model


def from_lists(kind):
    model, arrays = untrained(kind), stored(kind, "jax")
    model.optimizer.build(model.trainable_variables)
    model.set_weights(arrays[:4])
    model.optimizer.set_weights(arrays[4:])
    return model


def assert_whole(model, expected):
    held = model.weights + model.optimizer.variables
    older = [v for v in held if not v.name.endswith("average_master")]
    assert len(held) == len(older) + len(model.weights)
    assert_close(values(older), expected, 0)


@pytest.mark.parametrize(
    "load",
    [
        pytest.param(from_keras_file, marks=reads_new_layers),
        pytest.param(from_pickle, marks=reads_new_layers),
        from_weights_file,
        from_lists,
    ],
)
def test_an_older_state_opens_whole(kind, load):
    assert_whole(load(kind), stored(kind, "jax"))


@only_on("jax")
@pytest.mark.skipif(KERAS < (3, 15), reason="needs Keras' Orbax format")
@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_an_older_orbax_checkpoint_opens_whole(kind):
    # A path has the number that Keras gives a model, so make them as the writer did.
    keras.backend.clear_session(free_memory=False)
    model = {each: untrained(each) for each in KINDS}[kind]
    model.load_weights(FOLDER / f"{kind}-orbax")
    assert_whole(model, stored(kind, "jax"))


@only_on("tensorflow")
def test_an_older_tensorflow_checkpoint_opens_whole(kind):
    import tensorflow as tf

    model = untrained(kind)
    model.optimizer.build(model.trainable_variables)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
    checkpoint.read(str(FOLDER / f"{kind}-checkpoint")).expect_partial()
    assert_whole(model, stored(kind, "tensorflow"))


@once
def test_the_averages_go_on_from_their_saved_values(kind):
    model = from_weights_file(kind)
    held = getattr(model.optimizer, "inner_optimizer", model.optimizer).variables
    averages = [v for v in held if v.name.endswith("average")]
    before = values(averages)
    model.train_on_batch(np.ones((2, 3), "float32"), np.ones((2, 1), "float32"))
    pairs = zip(before, values(model.weights), strict=True)
    assert_close(values(averages), [(old + x) / 2 for old, x in pairs], 2e-3)


@once
def test_the_new_state_resumes(kind, tmp_path):
    fit(model := untrained(kind))
    assert_resumes(model, tmp_path)


def write(kind):
    model = untrained(kind)
    fit(model, epochs=2)
    np.savez(FOLDER / f"{kind}-{BACKEND}.npz", *everything(model))
    if BACKEND == "tensorflow":
        import tensorflow as tf

        checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
        checkpoint.write(str(FOLDER / f"{kind}-checkpoint"))
        return
    model.save(FOLDER / f"{kind}.keras")
    model.save_weights(FOLDER / f"{kind}.weights.h5")
    (FOLDER / f"{kind}.pickle").write_bytes(pickle.dumps(model))
    folder = str(FOLDER / f"{kind}-orbax")
    orbax = keras.callbacks.OrbaxCheckpoint(folder, save_on_background=False)
    orbax.set_model(model)
    orbax.on_epoch_end(0)
    for marker in FOLDER.rglob("commit_success.txt"):
        marker.write_text("")  # It has the folder's absolute path.


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for kind in KINDS:
        write(kind)
