"""Training that is saved and resumed goes on exactly as if it had not stopped."""

import functools
import itertools
import pickle
import re
import signal

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    assert_close,
    built,
    everything,
    finish,
    fit,
    make,
    once,
    only_on,
    reloaded,
    small_model,
    start_python,
    stepper,
    values,
)
from helpers.stored import OPTIMIZERS


def through_keras_file(model, build, folder):
    return reloaded(model, folder)


def through_weights_file(model, build, folder):
    model.save_weights(folder / "model.weights.h5")
    fresh = small_model(build())
    fresh.load_weights(folder / "model.weights.h5")
    return fresh


def through_pickle(model, build, folder):
    return pickle.loads(pickle.dumps(model))


def through_checkpoint(model, build, folder):
    import tensorflow as tf

    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(
        folder / "c"
    )
    fresh = built(build())
    tf.train.Checkpoint(model=fresh, optimizer=fresh.optimizer).restore(
        path
    ).assert_consumed()
    return fresh


@functools.cache
def trained(name):
    """Return a model after four epochs, and all that it holds after two more."""
    model = small_model(OPTIMIZERS[name]())
    fit(model, epochs=4)
    variables = model.weights + model.optimizer.variables
    state = [np.array(v.numpy()) for v in variables]
    fit(model, epochs=2)
    expected = everything(model)
    for variable, value in zip(variables, state, strict=True):
        variable.assign(value)
    return model, expected


WAYS = [through_keras_file, through_weights_file, through_pickle]
if BACKEND == "tensorflow":
    WAYS.append(through_checkpoint)


@pytest.mark.parametrize(("name", "resume"), list(itertools.product(OPTIMIZERS, WAYS)))
def test_resumes_exactly(name, resume, tmp_path):
    model, expected = trained(name)
    resumed = resume(model, OPTIMIZERS[name], tmp_path)
    fit(resumed, epochs=2)
    assert_close(everything(resumed), expected, 0)


@once
@pytest.mark.skipif(keras.__version__ < "3.11", reason="loses any optimizer's state")
@pytest.mark.parametrize("name", ["adam", "wrapped"])
def test_resumes_from_shards(name, tmp_path):
    model, path = trained(name)[0], tmp_path / "model.weights.json"
    model.save_weights(path, max_shard_size=5e-7)
    assert len(list(tmp_path.glob("*.h5"))) > 1
    fresh = small_model(OPTIMIZERS[name]())
    fresh.load_weights(path)
    assert_close(everything(fresh), everything(model), 0)


@only_on("tensorflow")
def test_a_checkpoint_takes_a_weight_decay_that_is_a_variable(tmp_path):
    def build():
        optimizer = make("ClipAdam")
        optimizer.weight_decay = keras.Variable(0.1, trainable=False)
        return optimizer

    fit(model := small_model(build()))
    resumed = through_checkpoint(model, build, tmp_path)
    assert_close(everything(resumed), everything(model), 0)


KILLED = """
import os, signal, sys, keras
from helpers import built, fit
from helpers.stored import OPTIMIZERS

def kill(epoch, logs):
    if epoch == 4:
        os.kill(os.getpid(), signal.SIGKILL)

backup = keras.callbacks.BackupAndRestore(sys.argv[1])
killer = keras.callbacks.LambdaCallback(on_epoch_begin=kill)
fit(built(OPTIMIZERS[sys.argv[2]]()), epochs=6, callbacks=[backup, killer])
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
@pytest.mark.parametrize(
    "name", ["adam", pytest.param("wrapped", marks=pytest.mark.slow)]
)
def test_backup_and_restore_resumes_a_killed_process(name, tmp_path):
    status, output = finish(start_python("-c", KILLED, tmp_path, name))
    assert status == -signal.SIGKILL, output
    resumed = small_model(OPTIMIZERS[name]())
    backup = keras.callbacks.BackupAndRestore(str(tmp_path))
    assert fit(resumed, epochs=6, callbacks=[backup]).epoch == [4, 5]
    assert_close(everything(resumed), trained(name)[1], 0)


def test_numpy_arguments_round_trip(tmp_path):
    names = ["learning_rate", "clip_level", "eta", "b0", "beta_1", "beta_2", "epsilon"]
    names += ["weight_decay", "ema_momentum", "loss_scale_factor"]
    arguments = dict.fromkeys(names, np.float32(0.5))
    arguments |= {"gradient_accumulation_steps": np.int64(2), "use_ema": np.True_}
    model = built(make("ClipRAdamD", **arguments))
    config = through_keras_file(model, None, tmp_path).optimizer.get_config()
    assert {name: config[name] for name in arguments} == arguments


@pytest.mark.parametrize("steps", [None, 2])
def test_zeroed_slots_and_iterations_start_again_as_in_keras(steps):
    x = keras.Variable(0.0)
    optimizer = make("ClipAdam", 0.1, gradient_accumulation_steps=steps)
    step = stepper(optimizer, [x], compiled=True)
    for _ in range(40):
        step([-0.5])
    for variable in (x, *optimizer.variables):
        if variable is x or re.search("momentum|accumulator|iteration", variable.name):
            variable.assign(0)
    for _ in range(10 * (steps or 1)):
        step([1.0])
    assert_close(values([x]), [-1.0], 1e-4)


@once
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_state_of_the_start_can_be_put_back(name):
    model, new = built(OPTIMIZERS[name]()), built(OPTIMIZERS[name]())
    start = [np.array(v.numpy()) for v in model.optimizer.variables]
    fit(model, epochs=3)
    model.optimizer.set_weights(start)
    model.set_weights(new.get_weights())
    fit(model)
    fit(new)
    assert_close(everything(model), everything(new), 0)
