"""Checkpoints and pickles that a release wrote still open whole.

Each form leans on something else: `tf.train.Checkpoint` on the order and shapes of the
variables, Orbax on their names, and pickle on the module of each class. Running this
file on TensorFlow, and then on JAX, wrote `saved/forms/`. Never rewrite that folder.
"""

import json
import pickle
from functools import partial

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    CLIP_CLASSES,
    SAVED,
    assert_close,
    everything,
    fit,
    make,
    only_on,
    reads_new_layers,
    small_model,
    values,
)
from helpers.reference import CLASSES
from helpers.stored import listing

from keras_clipada import (
    ClipAdam,
    Clipped,
    MatthewsCorrelation,
    QuantileClipLevel,
    RelativeClipLevel,
    WarmupLinearDecay,
)

FORMS = SAVED / "forms"
# Orbax finds a variable by its path, which has the optimizer's name in it.
TRAINED = {
    "own": lambda: ClipAdam(0.05, clip_level="auto", name="own"),
    "wrapped": lambda: Clipped(
        keras.optimizers.Adam(0.05, name="inner"), clip_level="auto", name="wrapped"
    ),
}
each_trained = pytest.mark.parametrize("case", TRAINED)
PARTS = [
    QuantileClipLevel(0.4, 1.5),
    RelativeClipLevel(0.02, 0.1),
    WarmupLinearDecay(0.05, 30),
    MatthewsCorrelation(threshold=0.25, name="correlation"),
]


def wrapped(**options):
    return Clipped(keras.optimizers.Adam(), **options)


def kinds():
    """Return a maker for each class, and for each option that changes the state."""
    own = partial(make, "ClipAdam")
    makers = {name: partial(make, name) for name in CLASSES} | {"Clipped": wrapped}
    for name in [*CLIP_CLASSES, "Clipped"]:
        makers[f"{name}, auto"] = partial(makers[name], clip_level="auto")
    for name in ("ClipAdam", "ClipRAdaGradD", "Clipped"):
        for mode in ("global", "variable"):
            for kind, level in (("auto", "auto"), ("quantile", PARTS[0])):
                makers[f"{name}, {kind}, {mode}"] = partial(
                    makers[name], clip_level=level, clip_mode=mode
                )
        makers[f"{name}, tracking"] = partial(makers[name], track_variables=True)
    for mode in ("global", "variable"):
        makers[f"{mode} accumulator"] = partial(own, accumulator_mode=mode)
    return makers | {
        "schedule": partial(own, PARTS[2]),
        "averages and sums": partial(own, use_ema=True, gradient_accumulation_steps=2),
        "level variable": lambda: own(clip_level=keras.Variable(1.0, name="level")),
    }


def untrained(case):
    model = small_model()
    model = keras.Model(model.inputs[0], model.outputs[0], name="model")
    model.compile(TRAINED[case](), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def stored(name):
    """Return the weights and the optimizer's state that were saved under `name`."""
    with np.load(FORMS / f"{name}.npz") as arrays:
        return list(arrays.values())


def unpickled(name):
    return pickle.loads((FORMS / f"{name}.pickle").read_bytes())


def test_each_kind_of_optimizer_has_the_variables_that_it_had():
    released = json.loads((FORMS / "variables.json").read_text(encoding="utf-8"))
    # Format 4 appends this one. `test_average_format.py` loads a state without it.
    released["averages and sums"] += ", bias_average_master float32 [2]"
    makers = kinds()
    assert {kind: listing(makers[kind]()) for kind in released} == released


@only_on("tensorflow")
@each_trained
def test_a_tensorflow_checkpoint_is_consumed_whole(case):
    import tensorflow as tf

    model = untrained(case)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
    checkpoint.read(str(FORMS / f"{case}-checkpoint")).assert_consumed()
    assert_close(everything(model), stored(f"{case}-tensorflow"), 0)


@only_on("jax")
@pytest.mark.skipif(keras.__version__ < "3.15", reason="needs Keras' Orbax format")
@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@each_trained
def test_an_orbax_checkpoint_restores_every_variable(case):
    # A path has the number that Keras gives a model, so make them as the writer did.
    keras.backend.clear_session(free_memory=False)
    model = {each: untrained(each) for each in TRAINED}[case]
    model.load_weights(FORMS / f"{case}-orbax")
    assert_close(everything(model), stored(f"{case}-jax"), 0)


@reads_new_layers
@each_trained
def test_a_pickled_model_opens_whole(case):
    assert_close(everything(unpickled(f"{case}-model")), stored(f"{case}-jax"), 0)


@each_trained
def test_a_pickled_optimizer_opens_with_its_arguments(case):
    optimizer = unpickled(f"{case}-optimizer")
    assert type(optimizer) is type(TRAINED[case]())
    assert optimizer.clip_level == "auto"
    assert_close(values([optimizer.learning_rate]), [0.05])


def test_pickled_levels_schedules_and_metrics_open():
    for loaded, part in zip(unpickled("parts"), PARTS, strict=True):
        assert (type(loaded), loaded.get_config()) == (type(part), part.get_config())


def write(case):
    model, callbacks = untrained(case), []
    if BACKEND == "jax":
        folder = str(FORMS / f"{case}-orbax")
        callbacks = [keras.callbacks.OrbaxCheckpoint(folder, save_on_background=False)]
    fit(model, epochs=3, callbacks=callbacks)
    np.savez(FORMS / f"{case}-{BACKEND}.npz", *everything(model))
    if BACKEND == "jax":
        (FORMS / f"{case}-model.pickle").write_bytes(pickle.dumps(model))
        # Keras restores a built optimizer only as part of a model.
        (FORMS / f"{case}-optimizer.pickle").write_bytes(pickle.dumps(TRAINED[case]()))
        for marker in FORMS.rglob("commit_success.txt"):
            marker.write_text("")  # It has the folder's absolute path.
    else:
        import tensorflow as tf

        checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
        checkpoint.write(str(FORMS / f"{case}-checkpoint"))


if __name__ == "__main__":
    FORMS.mkdir(exist_ok=True)
    for case in TRAINED:
        write(case)
    (FORMS / "parts.pickle").write_bytes(pickle.dumps(PARTS))
    lists = {kind: listing(maker()) for kind, maker in kinds().items()}
    (FORMS / "variables.json").write_text(json.dumps(lists, indent=1) + "\n")
