"""`compile` and then `load_weights` resumes the same, unfinished run, and no other."""

import h5py
import keras
import pytest
from helpers import (
    BACKEND,
    KERAS,
    KINDS,
    assert_close,
    built,
    count,
    everything,
    fit,
    once,
    only_on,
    reloaded,
    small_model,
    values,
)

from keras_clipada import ClipAdam, ClipAdamW, Clipped, WarmupLinearDecay

schedules = keras.optimizers.schedules


def adam(kind, rate, **options):
    if kind == "own":
        return ClipAdam(rate, **options)
    if kind == "scaled":
        return keras.optimizers.LossScaleOptimizer(ClipAdam(rate, **options), 64.0)
    return Clipped(keras.optimizers.Adam(rate, **options))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.weights.h5"


def save(optimizer, path, **options):
    """Train for four steps an epoch, and save."""
    fit(model := small_model(optimizer), **options)
    model.save_weights(path)
    return model


def assert_trains_as_new(model, optimizer):
    """Compare with the model's weights under an optimizer that has loaded nothing."""
    new = small_model()
    new.set_weights(model.get_weights())
    for layer, other in zip(new.layers, model.layers, strict=True):
        layer.trainable = other.trainable
    new.compile(optimizer, "mse")
    fit(model)
    fit(new)
    assert_close(everything(model), everything(new), 0)


def halving():
    return keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9)


def forget_settings(path):
    """Make it a file of format 4."""
    with h5py.File(path, "a") as file:
        del file["optimizer/vars/settings"]


@pytest.mark.parametrize("kind", [*KINDS, "scaled"])
def test_a_finished_schedule_starts_again(kind, path, capsys):
    save(adam(kind, WarmupLinearDecay(0.05, 4)), path)
    (model := small_model(adam(kind, WarmupLinearDecay(0.05, 4)))).load_weights(path)
    (line,) = capsys.readouterr().out.splitlines()
    assert "starts afresh" in line
    assert "end of its schedule" in line
    assert_trains_as_new(model, adam(kind, WarmupLinearDecay(0.05, 4)))


@once
@pytest.mark.parametrize(
    ("rate", "step"),
    [
        (schedules.CosineDecay(0.05, 4, alpha=0.1), 0),
        (schedules.CosineDecay(0.0, 3, warmup_target=0.05, warmup_steps=2), 4),
        (schedules.PolynomialDecay(0.05, 4), 0),
        (schedules.PolynomialDecay(0.05, 4, 0.0, cycle=True), 4),
        (schedules.CosineDecayRestarts(0.05, 4), 4),
        (schedules.PiecewiseConstantDecay([2], [0.05, 0.01]), 4),
        (schedules.ExponentialDecay(0.05, 2, 0.5), 4),
        (lambda: 0.05, 4),
    ],
)
def test_only_a_schedule_with_an_end_can_be_finished(rate, step, path):
    save(ClipAdam(rate), path)
    (model := small_model(ClipAdam(rate))).load_weights(path)
    assert count(model.optimizer.iterations) == step


@once
def test_a_schedule_without_a_config_is_saved_and_told_apart(path):
    class Own(schedules.LearningRateSchedule):
        def __init__(self, rate):
            self._rate = keras.ops.convert_to_tensor(rate)

        def __call__(self, step):
            return self._rate

    save(ClipAdam(Own(0.05)), path)
    for rate, step in [(0.05, 4), (0.01, 0)]:
        (model := small_model(ClipAdam(Own(rate)))).load_weights(path)
        assert count(model.optimizer.iterations) == step


@pytest.mark.parametrize("kind", [*KINDS, "scaled"])
@pytest.mark.parametrize("rate", [1e-5, 0.1])
def test_another_rate_is_the_one_that_trains(kind, rate, path, capsys):
    save(adam(kind, 1e-2), path)
    (model := small_model(adam(kind, rate))).load_weights(path)
    assert "had another `learning_rate`" in capsys.readouterr().out
    assert_trains_as_new(model, adam(kind, rate))


@once
@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        (ClipAdam, lambda: ClipAdam(beta_2=0.9), "beta_2"),
        (ClipAdam, lambda: ClipAdamW(weight_decay=0.0), "class"),
        (ClipAdam, lambda: ClipAdam(weight_decay=0.1), "weight_decay"),
        (
            lambda: ClipAdam(clip_level=keras.Variable(1.0, trainable=False)),
            lambda: ClipAdam(clip_level=keras.Variable(5.0, trainable=False)),
            "clip_level",
        ),
        (
            lambda: ClipAdam(WarmupLinearDecay(0.05, 8)),
            lambda: ClipAdam(WarmupLinearDecay(0.05, 5)),
            "learning_rate",
        ),
        (
            lambda: ClipAdam(0.1, use_ema=True, track_variables=True),
            lambda: ClipAdam(0.2, use_ema=True, track_variables=True),
            "learning_rate",
        ),
    ],
)
def test_other_settings_are_another_run(first, second, name, path, capsys):
    save(first(), path)
    (model := small_model(second())).load_weights(path)
    assert f"had another `{name}`" in capsys.readouterr().out
    assert_trains_as_new(model, second())


@once
def test_a_run_can_be_resumed_with_other_clipping(path):
    saved = save(ClipAdam(), path)
    (model := small_model(ClipAdam(clip_level=0.1))).load_weights(path)
    assert_close(everything(model), everything(saved), 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_lowered_rate_resumes_exactly(kind, path, capsys):
    saved = save(adam(kind, 0.04), path, epochs=3, callbacks=[halving()])
    (model := small_model(adam(kind, 0.04))).load_weights(path)
    (line,) = capsys.readouterr().out.splitlines()
    assert "resumes the saved run at step 12, at a rate of 0.01." in line
    fit(saved)
    fit(model)
    assert_close(everything(model), everything(saved), 0)


@once
def test_the_first_rate_is_passed_on_through_a_whole_model(path, tmp_path, capsys):
    first = save(ClipAdam(0.04), path, epochs=2, callbacks=[halving()])
    second = reloaded(first, tmp_path)
    assert not capsys.readouterr().out
    fit(second, epochs=2, callbacks=[halving()])
    second.save_weights(path)
    (third := small_model(ClipAdam(0.04))).load_weights(path)
    assert_close(everything(third), everything(second), 0)


@once
@pytest.mark.parametrize(("rate", "step"), [(0.04, 8), (0.02, 8), (1e-5, 0)])
def test_an_older_file_resumes_unless_its_rate_is_higher(rate, step, path):
    save(ClipAdam(0.04), path, epochs=2, callbacks=[halving()])
    forget_settings(path)
    (model := small_model(ClipAdam(rate))).load_weights(path)
    assert count(model.optimizer.iterations) == step
    assert_close(values([model.optimizer.learning_rate]), [min(rate, 0.02)], 1e-7)


@once
def test_an_optimizer_that_is_built_loads_any_run_as_in_keras(path, capsys):
    saved = save(ClipAdam(1e-2), path)
    (model := built(ClipAdam(1e-5))).load_weights(path)
    assert_close(everything(model), everything(saved), 0)
    assert not capsys.readouterr().out


@once
def test_a_second_file_is_judged_as_the_first_was(path, tmp_path):
    save(ClipAdam(0.05), path)
    save(ClipAdam(0.5), other := tmp_path / "other.weights.h5")
    (model := small_model(ClipAdam(0.05))).load_weights(path)
    model.load_weights(other)
    assert_trains_as_new(model, ClipAdam(0.05))


@pytest.mark.parametrize("kind", [*KINDS, "scaled"])
@pytest.mark.parametrize("was_trainable", [False, True])
def test_a_layer_can_be_frozen_or_unfrozen_after_loading(kind, was_trainable, path):
    def compiled():
        model = small_model()
        model.layers[0].trainable = was_trainable
        model.compile(adam(kind, 0.05), "mse")
        return model

    fit(saved := compiled())
    saved.save_weights(path)
    (model := compiled()).load_weights(path)
    model.layers[0].trainable = not was_trainable
    assert_trains_as_new(model, adam(kind, 0.05))


@once
def test_a_rate_that_was_assigned_after_loading_outlasts_the_freezing(path, capsys):
    save(ClipAdam(0.05), path)
    (model := small_model(ClipAdam(0.05))).load_weights(path)
    model.optimizer.learning_rate = 1e-3
    model.layers[0].trainable = False
    assert_trains_as_new(model, ClipAdam(1e-3))
    assert "afresh after all" in capsys.readouterr().out


@only_on("tensorflow")
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_holds_nothing_of_the_state_that_was_dropped(kind, path, tmp_path):
    import tensorflow as tf

    save(adam(kind, 1e-2), path)
    (model := small_model(adam(kind, 1e-3))).load_weights(path)
    fit(model)
    file = tf.train.Checkpoint(model=model).save(tmp_path / "c")
    other = built(adam(kind, 1e-3))
    tf.train.Checkpoint(model=other).restore(file).assert_consumed()
    assert_close(everything(other), everything(model), 0)


@pytest.mark.skipif(
    BACKEND == "tensorflow" or KERAS < (3, 15),
    reason="needs Keras' Orbax format",
)
@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_an_orbax_checkpoint_with_a_higher_rate_is_another_run(tmp_path):
    orbax = keras.callbacks.OrbaxCheckpoint(str(tmp_path), save_on_background=False)
    keras.backend.clear_session(free_memory=False)
    fit(small_model(ClipAdam(1e-2)), callbacks=[orbax])
    keras.backend.clear_session(free_memory=False)
    (model := small_model(ClipAdam(1e-5))).load_weights(tmp_path)
    assert_trains_as_new(model, ClipAdam(1e-5))
