"""The private names of Keras that `keras_clipada/_keras/` depends on."""

import inspect
from pathlib import Path
from types import SimpleNamespace

import keras
import pytest
from helpers import BACKEND, KERAS, built, reloaded

import keras_clipada

ADVICE = f"Keras {keras.__version__} changed this: update keras_clipada/_keras/."
METHODS = {
    "_backend_apply_gradients": ["grads", "trainable_variables"],
    "_get_variable_index": ["variable"],
    "_use_weight_decay": ["variable"],
    "_update_model_variables_moving_average": ["trainable_variables"],
    "_var_key": ["variable"],
    "_check_variables_are_known": ["variables"],
    "_backend_update_step": ["grads", "trainable_variables", "learning_rate"],
    "_apply_weight_decay": ["variables"],
    "_backend_increment_gradient_accumulators": ["grads", "acc_grads"],
    "_overwrite_model_variables_with_average_value": ["trainable_variables"],
}
ATTRIBUTES = [
    "_iterations",
    "_trainable_variables",
    "_accumulated_gradients",
    "_model_variables_moving_average",
    "_trainable_variables_indices",
    "_variables",
    "_tracker",
    "_learning_rate",
    "_exclude_from_weight_decay",
    "_exclude_from_weight_decay_pattern",
]

MODEL_NAMES = ["_flatten_layers", "_non_trainable_variables", "_symbolic_build"]
BACKEND_MODEL_NAMES = {
    # An older Keras neither has this nor asks for it.
    "jax": ["_get_state_sharding_spec"] if KERAS >= (3, 13) else [],
    "tensorflow": ["_distribute_strategy"],
}


class Plain(keras.optimizers.Optimizer):
    def _backend_apply_gradients(self, grads, trainable_variables):
        self.received = float(keras.ops.convert_to_numpy(grads[0]))


CALLERS = set()


@keras.saving.register_keras_serializable("tests")
class Watched(keras.optimizers.SGD):
    def note_callers(self):
        CALLERS.update(frame.function for frame in inspect.stack(context=0))

    def get_config(self):
        self.note_callers()
        return super().get_config()

    @classmethod
    def from_config(cls, config):
        optimizer = cls(**config)
        optimizer.note_callers()
        return optimizer


@pytest.mark.parametrize(("name", "arguments"), METHODS.items())
def test_a_private_method_has_its_signature(name, arguments):
    method = getattr(keras.optimizers.Optimizer, name, None)
    assert method is not None, ADVICE
    assert list(inspect.signature(method).parameters)[1:] == arguments, ADVICE


@pytest.mark.parametrize("name", MODEL_NAMES + BACKEND_MODEL_NAMES.get(BACKEND, []))
def test_a_model_has_a_private_name(name):
    assert hasattr(keras.Sequential(), name), ADVICE


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_private_attribute_exists(name):
    optimizer = Plain(0.1, use_ema=True, gradient_accumulation_steps=2)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.build([keras.Variable(0.0)])
    assert hasattr(optimizer, name), ADVICE


def test_apply_only_unscales_before_our_hook_and_only_counts_after_it():
    x = keras.Variable(1.0)
    optimizer = Plain(0.1, weight_decay=1.0, clipnorm=1.0, loss_scale_factor=2.0)
    optimizer.apply([keras.ops.convert_to_tensor(8.0)], [x])
    assert (optimizer.received, x.numpy(), optimizer.iterations.numpy()) == (4, 1, 1), (
        ADVICE
    )


def test_keras_tells_whether_xla_is_allowed_from_a_list_of_layers_alone():
    from keras.src.trainers.trainer import model_supports_jit

    refusing = [SimpleNamespace(supports_jit=False)]
    assert not model_supports_jit(SimpleNamespace(_flatten_layers=lambda: refusing))
    assert model_supports_jit(SimpleNamespace(_flatten_layers=list)), ADVICE


@pytest.mark.parametrize("method", ["get_compile_config", "compile_from_config"])
def test_a_model_saves_and_loads_its_optimizer_inside_these_methods(method, tmp_path):
    CALLERS.clear()
    reloaded(built(Watched()), tmp_path)
    assert method in CALLERS, ADVICE


def test_these_names_are_used_in_one_folder_only():
    private = (
        *METHODS,
        *ATTRIBUTES,
        *MODEL_NAMES,
        "_direction",
        "_compile_loss",
        "_loss_tracker",
    )
    names = [f".{name}" for name in private] + ["keras.src"]
    users = {
        path.parent.name
        for path in Path(keras_clipada.__file__).parent.rglob("*.py")
        if any(name in path.read_text(encoding="utf-8") for name in names)
    }
    assert users == {"_keras"}
