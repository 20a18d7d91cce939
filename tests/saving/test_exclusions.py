"""An exclusion from weight decay stays with its variable."""

import pickle
from contextlib import nullcontext

import keras
import numpy as np
import pytest
from helpers import KINDS, SAVED, fit, once, reloaded, small_data, small_model, values
from packaging.version import Version

from keras_clipada import ClipAdamW, Clipped

each_kind = pytest.mark.parametrize("kind", KINDS)
REFUSES_LATE_EXCLUSIONS = Version(keras.__version__) >= Version("3.16")


def loading(has_state):
    """Keras warns if a file's optimizer was not built for what is now trainable."""
    return (
        nullcontext() if has_state else pytest.warns(match="Skipping variable loading")
    )


def decaying(kind, **options):
    if kind == "own":
        return ClipAdamW(0.5, weight_decay=1.0, **options)
    inner = keras.optimizers.AdamW(0.5, weight_decay=1.0)
    return Clipped(inner) if kind == "wrapped" else inner


def factors(model):
    """Return what a step with a gradient of 0 multiplies each weight by."""
    model.set_weights([np.ones(tuple(w.shape)) for w in model.weights])
    x, y = small_data()
    fit(model, (x, y), batch_size=len(x), sample_weight=np.zeros(len(x)))
    return [round(w.mean(), 5) for w in values(model.weights)]


@keras.saving.register_keras_serializable("tests")
class TwoParts(keras.Model):
    """Its paths end alike. Without `names`, Keras picks new ones at each loading."""

    def __init__(self, names=(None,) * 3, **options):
        super().__init__(**options)
        self.names = names
        self.encoder, self.decoder = (
            keras.Sequential([keras.layers.Dense(3, name=names[2])], name=name)
            for name in names[:2]
        )

    def call(self, x):
        return self.decoder(self.encoder(x))

    def get_config(self):
        return super().get_config() | {"names": self.names}


def two_parts(optimizer, *names):
    model = TwoParts(*names)
    model(np.zeros((1, 3)))
    model.compile(optimizer, "mse")
    return model


@each_kind
@pytest.mark.parametrize("is_built", [True, False])
def test_variables_and_patterns_are_saved(kind, is_built, tmp_path):
    model = small_model(decaying(kind))
    model.optimizer.exclude_from_weight_decay([model.get_layer("out").kernel], ["bias"])
    if is_built:
        model.optimizer.build(model.trainable_variables)
    with loading(is_built):
        loaded = reloaded(model, tmp_path)
    assert factors(pickle.loads(pickle.dumps(loaded))) == [0.5, 1, 1, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_freezing_a_layer_moves_no_exclusion(kind, tmp_path):
    model = small_model(decaying(kind))
    hidden, out = model.layers
    model.optimizer.exclude_from_weight_decay([hidden.bias, out.kernel])
    model.optimizer.build(model.trainable_variables)
    hidden.trainable = False
    with loading(has_state=False):
        loaded = reloaded(model, tmp_path)
    assert factors(loaded) == [1, 1, 1, 0.5]


@once
def test_freezing_a_layer_moves_no_multiplier(tmp_path):
    model = small_model(decaying("own", learning_rate_multipliers={"hidden": 0}))
    model.optimizer.build(model.trainable_variables)
    model.get_layer("hidden").trainable = False
    with loading(has_state=False):
        loaded = reloaded(model, tmp_path)
    assert factors(loaded) == [1, 1, 0.5, 0.5]


@once
@each_kind
@pytest.mark.parametrize("names", [("encoder", "decoder", "dense"), (None,) * 3])
def test_only_the_one_variable_is_excluded_whatever_its_path(kind, names, tmp_path):
    model = two_parts(decaying(kind), names)
    model.optimizer.exclude_from_weight_decay(model.encoder.weights[:1])
    with loading(has_state=False):
        loaded = reloaded(model, tmp_path)
    assert factors(loaded) == [1, 0.5, 0.5, 0.5]


@once
@each_kind
def test_a_config_finds_the_variable_in_another_model_by_its_path(kind):
    names = "encoder", "decoder", "dense"
    first = two_parts(decaying(kind), names)
    first.optimizer.exclude_from_weight_decay(first.encoder.weights[:1])
    config = keras.optimizers.serialize(first.optimizer)
    second = two_parts(keras.optimizers.deserialize(config), names)
    assert factors(second) == [1, 0.5, 0.5, 0.5]
    with pytest.warns(UserWarning, match="dense/kernel.* fits 0 of the variables"):
        assert factors(small_model(keras.optimizers.deserialize(config))) == [0.5] * 4


@pytest.mark.parametrize("kind", [*KINDS, "keras"])
def test_an_exclusion_after_a_fit_holds_or_is_refused_as_in_keras(kind):
    model = small_model(decaying(kind))
    assert factors(model) == [0.5] * 4
    refusal = pytest.raises(ValueError, match="before the optimizer is built")
    with refusal if REFUSES_LATE_EXCLUSIONS else nullcontext():
        model.optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(model.optimizer, "mse")
    assert factors(model) == ([0.5] * 4 if REFUSES_LATE_EXCLUSIONS else [0.5, 1] * 2)


@once
@each_kind
@pytest.mark.parametrize("moment", ["built", "unbuilt"])
def test_the_exclusions_in_an_earlier_release_s_file_hold(kind, moment):
    path = SAVED / f"excluded-{kind}-{moment}.keras"
    with loading(moment == "built"):
        loaded = keras.saving.load_model(path)
    assert factors(loaded) == [0.5, 0.5, 1, 0.5]


@once
def test_an_exclusion_on_the_inner_optimizer_is_saved_before_the_build(tmp_path):
    model = small_model(decaying("wrapped"))
    model.optimizer.inner_optimizer.exclude_from_weight_decay(model.weights[:1])
    with loading(has_state=False):
        loaded = reloaded(model, tmp_path)
    assert factors(loaded) == [1, 0.5, 0.5, 0.5]


def copy_of(optimizer):
    return type(optimizer).from_config(optimizer.get_config())


@once
@each_kind
def test_the_config_of_a_built_optimizer_keeps_an_exclusion_after_unfreezing(kind):
    model = small_model(decaying(kind))
    hidden, out = model.layers
    hidden.trainable = False
    model.optimizer.exclude_from_weight_decay([out.bias])
    assert factors(model) == [1, 1, 0.5, 1]
    hidden.trainable = True
    model.compile(copy_of(copy_of(model.optimizer)), "mse")
    assert factors(model) == [0.5, 0.5, 0.5, 1]


@once
@each_kind
def test_the_config_of_a_built_optimizer_tells_equal_paths_apart(kind):
    model = two_parts(decaying(kind), ("part", "part", "dense"))
    model.optimizer.exclude_from_weight_decay(model.decoder.weights[:1])
    assert factors(model) == [0.5, 0.5, 1, 0.5]
    model.compile(copy_of(copy_of(model.optimizer)), "mse")
    assert factors(model) == [0.5, 0.5, 1, 0.5]


@once
@each_kind
def test_in_a_model_that_is_numbered_anew_it_warns_and_its_advice_works(kind):
    first = two_parts(decaying(kind))
    first.optimizer.exclude_from_weight_decay(first.decoder.weights[:1])
    first.optimizer.build(first.trainable_variables)
    with pytest.warns(UserWarning, match="same places.* make a new optimizer"):
        assert factors(two_parts(copy_of(first.optimizer))) == [0.5, 0.5, 1, 0.5]
    second = two_parts(copy_of(first.optimizer))
    second.optimizer.exclude_from_weight_decay(second.weights[1:2])
    assert factors(second) == [0.5, 1, 0.5, 0.5]
