"""Construction: what is accepted, what is refused, and what the errors say."""

import inspect
import json
import re

import keras
import numpy as np
import pytest
from helpers import (
    CLIP_CLASSES,
    assert_close,
    finish,
    make,
    start_python,
    train,
)
from helpers.reference import CLASSES

import keras_clipada
from keras_clipada import ClipAdam, ClipSGD, QuantileClipLevel


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        *[("clip_level", v) for v in (-1, 0, np.nan, np.inf, "1", True, [1.0])],
        *[("clipnorm", v) for v in (-1, 0, np.nan)],
        *[("learning_rate", v) for v in (-0.1, np.nan, None, "0.1")],
        ("clip_mode", "layer"),
        ("accumulator_mode", "unit"),
        *[("skip_above", v) for v in (0.5, np.inf, np.nan, "10", True)],
        *[("learning_rate_multipliers", v) for v in (0.1, ["a"], {0: 1}, {"(": 1})],
        ("accumulator_mode", None),
        ("eta", -1),
        ("eta", "gamma"),
        ("b0", 0),
        ("b0", 1e30),
        ("beta_1", 1),
        ("beta_2", -0.1),
        ("epsilon", -1e-7),
        ("bias_correction", "no"),
        ("skip_nonfinite", None),
        ("jit_compile", "yes"),
        ("weight_decay", -1),
        ("gradient_accumulation_steps", 2.5),
        ("loss_scale_factor", 0),
        ("ema_momentum", 2),
        ("amsgrad", True),
    ],
)
def test_a_wrong_argument_is_named_with_its_value(argument, value):
    with pytest.raises(ValueError, match=f"`{argument}`.*Received: {argument}="):
        make("ClipRAdamD", **{argument: value})


@pytest.mark.parametrize(
    ("name", "argument", "advice"),
    [
        ("AdaGrad", "eta", "use RAdaGrad[.]"),
        ("AdaGrad", "clipnorm", "use ClipAdaGrad[.]"),
        ("AdaGrad", "skip_above", "use ClipAdaGrad[.]"),
        ("RAdaGradD", "clip_level", "use ClipRAdaGradD[.]"),
        ("RAdamD", "global_clipnorm", "use ClipRAdamD[.]"),
        ("ClipAdamW", "eta", "use ClipRAdam[.]"),
        ("ClipAdaGrad", "beta_2", "use ClipAdam[.]"),
        ("ClipSGD", "b0", "use ClipRAdaGradD[.]"),
        ("ClipSGD", "momentum", r"beta_1=momentum.*\(1 - momentum\)"),
    ],
)
def test_another_class_s_argument_names_that_class(name, argument, advice):
    with pytest.raises(ValueError, match=advice):
        make(name, **{argument: 0.5})


@pytest.mark.parametrize("name", CLIP_CLASSES)
@pytest.mark.parametrize(
    ("form", "mode"),
    [
        ("clipnorm", "variable"),
        ("global_clipnorm", "global"),
        ("clipvalue", "coordinate"),
    ],
)
def test_keras_clipping_arguments_become_ours(name, form, mode):
    config = make(name, **{form: 3}).get_config()
    assert (config["clip_level"], config["clip_mode"], config[form]) == (3, mode, None)


@pytest.mark.parametrize(
    "other", [{"clip_level": 1.0}, {"clip_mode": "variable"}, {"clipvalue": 1}]
)
def test_two_forms_of_clipping_are_refused_even_at_the_default(other):
    with pytest.raises(ValueError, match="either"):
        ClipAdam(clipnorm=2, **other)


@pytest.mark.parametrize("level", ["auto", QuantileClipLevel(0.5)])
@pytest.mark.parametrize("mode", ["coordinate", "unit"])
def test_an_automatic_level_refuses_the_fine_modes(level, mode):
    with pytest.raises(ValueError, match="`clip_mode`"):
        ClipAdam(clip_level=level, clip_mode=mode)


@pytest.mark.parametrize("rate", [1, np.int64(1), np.float32(1), np.array(1.0)])
def test_any_kind_of_number_is_a_learning_rate(rate):
    assert_close(train(ClipSGD(rate), [[0.0]], [[[0.5]]]), [-0.5])


@pytest.mark.parametrize("name", CLASSES)
def test_every_listed_argument_is_saved_with_its_default(name):
    cls = getattr(keras_clipada, name)
    _, first, *rest, _ = inspect.signature(cls.__init__).parameters.values()
    assert first.name == "learning_rate"
    assert all(p.kind is p.KEYWORD_ONLY for p in rest)
    saved = json.loads(json.dumps(keras.optimizers.serialize(cls())))
    loaded = keras.optimizers.deserialize(saved)
    assert type(loaded) is cls
    assert isinstance(loaded, keras.optimizers.Optimizer)
    assert {p.name: getattr(loaded, p.name) for p in rest} == {
        p.name: p.default for p in rest
    }


@pytest.mark.parametrize("name", [*CLASSES, "Clipped"])
def test_each_argument_is_explained_by_its_class_or_with_the_shared_ones(name):
    def explained(x):
        return set(re.findall(r"^    [*]*(\w+): ", inspect.getdoc(x), re.MULTILINE))

    cls = getattr(keras_clipada, name)
    _, *arguments = inspect.signature(cls.__init__).parameters
    assert "help(keras_clipada.optimizers)" in cls.__doc__
    assert explained(cls) <= set(arguments)
    assert set(arguments) <= explained(cls) | explained(keras_clipada.optimizers)


def test_arguments_and_counters_cannot_be_replaced():
    optimizer = ClipAdam()
    with pytest.raises(AttributeError, match="fixed at construction"):
        optimizer.clip_level = 2.0
    with pytest.raises(AttributeError):
        optimizer.skipped_steps = 0


def test_two_gradients_for_one_variable_are_refused():
    x = keras.Variable([0.0])
    with pytest.raises(ValueError, match="two gradients"):
        ClipSGD().apply([x.value, x.value], [x, x])


def test_import_adds_no_package_to_those_of_keras():
    script = (
        "import sys, keras; packages = lambda: {m.split('.')[0] for m in sys.modules};"
        "before = packages(); import keras_clipada;"
        "print(sorted(packages() - before - sys.stdlib_module_names))"
    )
    assert finish(start_python("-c", script))[1].endswith("['keras_clipada']\n")


def test_a_missing_backend_comes_with_its_install_command(tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    script = "import sys; sys.path.insert(0, sys.argv[1]); import keras_clipada"
    _, output = finish(start_python("-c", script, tmp_path, KERAS_BACKEND="torch"))
    assert 'pip install ".[torch]"' in output
