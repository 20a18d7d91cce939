"""Keras' attributes, assigned after construction, act as they do on Keras' `Adam`."""

import itertools

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_resumes,
    fit,
    once,
    problem,
    small_model,
    stepper,
    train,
    values,
)

from keras_clipada import AdaGrad, ClipAdaGrad, ClipAdam, Clipped, ClipSGD

Adam = keras.optimizers.Adam
FORMS = ["clipnorm", "global_clipnorm", "clipvalue"]
OURS = {
    "own": lambda **options: ClipAdam(0.05, **options),
    "wrapped": lambda **options: Clipped(Adam(0.05), **options),
}


def read(optimizer):
    return [getattr(optimizer, form) for form in FORMS]


@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("form", FORMS)
def test_a_form_given_to_the_constructor_reads_back(kind, form):
    assert read(OURS[kind](**{form: 2})) == read(Adam(**{form: 2}))


def test_the_attributes_show_a_fixed_level_in_its_mode():
    assert read(ClipAdam()) == [1, None, None]
    assert read(ClipSGD(clip_level=3)) == [None, 3, None]
    assert read(ClipAdam(clip_level="auto")) == read(AdaGrad()) == [None] * 3


@pytest.mark.parametrize(
    ("kind", "form", "level"), list(itertools.product(OURS, FORMS, [1.0, "auto", None]))
)
def test_an_assigned_form_replaces_the_level(kind, form, level):
    ours, peer = OURS[kind](clip_level=level), Adam(0.05)
    setattr(ours, form, 0.3)
    setattr(peer, form, 0.3)
    assert_close(train(ours, *problem(), compiled=True), train(peer, *problem()))
    assert (read(ours), ours.clip_level) == (read(peer), 0.3)


@once
def test_a_class_that_does_not_clip_follows_too():
    optimizer = AdaGrad()
    optimizer.global_clipnorm = 0.3
    expected = train(ClipAdaGrad(clip_level=0.3), *problem())
    assert_close(train(optimizer, *problem()), expected)


@pytest.mark.parametrize("kind", OURS)
def test_an_eager_step_follows_each_change(kind):
    def run(optimizer):
        weights, gradients = problem(4)
        variables = [keras.Variable(w) for w in weights]
        step = stepper(optimizer, variables)
        for level, each in zip([0.1, None, 2.0, 0], gradients, strict=True):
            optimizer.clipnorm = level
            step(each)
        return values(variables)

    assert_close(run(OURS[kind](clipnorm=1)), run(Adam(0.05, clipnorm=1)))


@pytest.mark.parametrize("kind", OURS)
def test_a_change_between_fits_holds_after_compiling_again(kind):
    def run(optimizer):
        model = small_model(optimizer)
        fit(model)
        optimizer.global_clipnorm = 0.01
        model.compile(optimizer, "mse")
        fit(model)
        return values(model.weights)

    ours = OURS[kind](global_clipnorm=1, jit_compile=True)
    assert_close(run(ours), run(Adam(0.05, global_clipnorm=1)))


def test_none_ends_only_the_form_that_is_in_force():
    optimizer = ClipAdam(global_clipnorm=2)
    optimizer.clipnorm = None
    assert optimizer.clip_level == 2
    optimizer.global_clipnorm = None
    assert optimizer.clip_level is None


@pytest.mark.parametrize("value", [-1, np.nan, "1"])
def test_a_wrong_value_is_refused_and_changes_nothing(value):
    optimizer = ClipAdam(clipnorm=2)
    with pytest.raises(ValueError, match="`clipvalue`"):
        optimizer.clipvalue = value
    assert read(optimizer) == [2, None, None]


@once
@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize(
    ("made", "name", "value"),
    [
        ({"clip_level": "auto"}, "global_clipnorm", lambda: 0.01),
        ({"clipnorm": 0.01}, "clipnorm", lambda: None),
        ({}, "weight_decay", lambda: keras.Variable(0.5)),
        ({}, "inner's weight_decay", lambda: keras.Variable(0.5)),
    ],
)
def test_what_was_assigned_is_saved(tmp_path, kind, made, name, value):
    model = small_model(OURS[kind](**made))
    fit(model)
    optimizer = model.optimizer
    if name.startswith("inner's "):
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    setattr(optimizer, name.split()[-1], value())
    fit(model)
    loaded = assert_resumes(model, tmp_path)
    assert read(loaded.optimizer) == read(model.optimizer)


@pytest.mark.parametrize("kind", OURS)
def test_a_compiled_step_follows_a_weight_decay_that_is_a_variable(kind):
    def run(optimizer):
        decay = keras.Variable(0.0, trainable=False)
        getattr(optimizer, "inner_optimizer", optimizer).weight_decay = decay
        weights, gradients = problem(3)
        variables = [keras.Variable(w) for w in weights]
        step = stepper(optimizer, variables, compiled=True)
        for value, each in zip([0.5, 0.0, 2.0], gradients, strict=True):
            decay.assign(value)
            step(each)
        return values(variables)

    assert_close(run(OURS[kind](clipnorm=1)), run(Adam(0.05, clipnorm=1)))


@pytest.mark.parametrize(
    ("inner", "name", "value"),
    [("SGD", "momentum", 0.5), ("SGD", "nesterov", True), ("RMSprop", "rho", 0.5)],
)
def test_any_attribute_of_the_inner_optimizer_is_read_and_written(inner, name, value):
    plain, inside = (getattr(keras.optimizers, inner)(1.0, momentum=0.9) for _ in "ab")
    wrapper, ends = Clipped(inside, clip_level=None), []
    assert getattr(wrapper, name) == getattr(plain, name)
    for optimizer in (plain, wrapper):
        x = keras.Variable([0.0])
        step = stepper(optimizer, [x])
        step([[1.0]])
        setattr(optimizer, name, value)
        step([[-0.2]])
        ends += values([x])
    assert_close(ends[1], ends[0])
    assert wrapper.get_config()["inner_optimizer"]["config"][name] == value


def test_an_attribute_that_neither_optimizer_has_is_the_wrapper_s():
    wrapper = Clipped(Adam())
    with pytest.raises(AttributeError, match=r"Clipped.*momentum"):
        _ = wrapper.momentum
    wrapper.note = "mine"
    assert not hasattr(wrapper.inner_optimizer, "note")
