"""`compile` and then `load_weights` resumes, though the optimizer is not built yet."""

import keras
import pytest
from helpers import (
    KERAS,
    KINDS,
    assert_close,
    count,
    everything,
    fit,
    once,
    only_on,
    small_model,
)

from keras_clipada import ClipAdam, Clipped


def adam(kind):
    return ClipAdam(0.05) if kind == "own" else Clipped(keras.optimizers.Adam(0.05))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.weights.h5"


@pytest.mark.parametrize("kind", KINDS)
def test_it_resumes_under_mixed_float16(kind, path):
    keras.config.set_dtype_policy("mixed_float16")
    model, resumed = small_model(adam(kind)), small_model(adam(kind))
    fit(model, epochs=3)
    model.save_weights(path)
    resumed.load_weights(path)
    fit(model)
    fit(resumed)
    assert_close(everything(resumed), everything(model), 0)


@once
@pytest.mark.parametrize("kind", KINDS)
def test_loading_before_compile_starts_afresh(kind, path):
    fit(model := small_model(adam(kind)))
    model.save_weights(path)
    (fresh := small_model()).load_weights(path)
    fresh.compile(adam(kind), "mse")
    assert count(fresh.optimizer.iterations) == 0
    assert_close(fresh.get_weights(), model.get_weights(), 0)


@once
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_without_slots_builds_nothing(kind, path):
    small_model().save_weights(path)
    with pytest.warns(UserWarning, match="saved optimizer has 0 variables"):
        (model := small_model(adam(kind))).load_weights(path)
    assert not model.optimizer.built


@once
@pytest.mark.filterwarnings("ignore:A total of")
@pytest.mark.parametrize("kind", KINDS)
def test_a_new_head_gets_a_new_optimizer_whole(kind, path):
    def with_head(units):
        layers = [keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(units)]
        (model := keras.Sequential(layers)).compile(adam(kind), "mse")
        return model

    fit(model := with_head(1))
    model.save_weights(path)
    other = with_head(2)
    with pytest.warns(UserWarning, match="variables of other shapes"):
        other.load_weights(path, skip_mismatch=True)
    assert_close(other.get_weights()[:2], model.get_weights()[:2], 0)
    assert count(other.optimizer.iterations) == 0


@only_on("jax", "torch")
@pytest.mark.skipif(KERAS < (3, 15), reason="needs Keras' Orbax format")
@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
class TestOrbax:
    """Keras restores by path, and numbers each new model and optimizer anew."""

    def saved(self, model, folder):
        orbax = keras.callbacks.OrbaxCheckpoint(str(folder), save_on_background=False)
        fit(model, callbacks=[orbax])
        return everything(model)

    def test_load_model_restores_a_sequential_model(self, kind, tmp_path):
        expected = self.saved(small_model(adam(kind)), tmp_path)
        assert_close(everything(keras.saving.load_model(tmp_path)), expected, 0)

    def test_load_weights_restores_a_second_optimizer(self, kind, tmp_path):
        def functional():
            layers = small_model().layers
            inputs = keras.Input((3,))
            model = keras.Model(inputs, layers[1](layers[0](inputs)))
            model.compile(adam(kind), "mse")
            return model

        keras.backend.clear_session(free_memory=False)
        expected = self.saved(functional(), tmp_path)
        keras.backend.clear_session(free_memory=False)
        adam(kind)
        (model := functional()).load_weights(tmp_path)
        assert_close(everything(model), expected, 0)

    def test_layers_with_other_numbers_are_refused(self, kind, tmp_path):
        def unnamed():
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
            model.compile(adam(kind), "mse")
            return model

        self.saved(unnamed(), tmp_path)
        with pytest.raises(ValueError, match="cannot tell which weight"):
            unnamed().load_weights(tmp_path)
