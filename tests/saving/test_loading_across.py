"""`load_weights` into an optimizer that is not the one that was saved."""

from functools import partial

import keras
import numpy as np
import pytest
from helpers import assert_close, built, once, values

from keras_clipada import ClipAdaGrad, ClipAdam, ClipAdamW, Clipped, ClipSGD

Adam, SGD = keras.optimizers.Adam, keras.optimizers.SGD
MOMENTUM = partial(ClipSGD, beta_1=0.9)
SQUARES = partial(ClipAdaGrad, accumulator_mode="coordinate")


def wrapped(cls, **options):
    return lambda: Clipped(cls(**options))


def scaled(build):
    return lambda: keras.optimizers.LossScaleOptimizer(build())


def saved_and_new(first, second, path):
    saved, new = built(first()), built(second())
    for variable in saved.weights + saved.optimizer.variables:
        variable.assign(np.full(tuple(variable.shape), 7))
    saved.save_weights(path)
    assert len(saved.optimizer.variables) == len(new.optimizer.variables)
    return saved, new


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        (MOMENTUM, SQUARES, "ClipAdaGrad .* ClipSGD"),
        (scaled(MOMENTUM), scaled(SQUARES), "ClipAdaGrad .* ClipSGD"),
        (MOMENTUM, partial(ClipSGD, use_ema=True), "moving averages.*momentum"),
        (
            wrapped(SGD, momentum=0.9),
            wrapped(keras.optimizers.Adagrad),
            "Clipped Adagrad .* Clipped SGD",
        ),
    ],
)
def test_state_with_another_meaning_is_warned_of_and_left_out(
    first, second, names, tmp_path
):
    path = tmp_path / "model.weights.h5"
    saved, new = saved_and_new(first, second, path)
    is_scaled = isinstance(new.optimizer, keras.optimizers.LossScaleOptimizer)
    optimizer = new.optimizer.inner_optimizer if is_scaled else new.optimizer
    fresh = values(optimizer.variables)
    with pytest.warns(UserWarning, match=names):
        new.load_weights(path)
    assert_close(values(optimizer.variables), fresh, 0)
    assert_close(values(new.weights), values(saved.weights), 0)


@once
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ClipAdam, partial(ClipAdam, clip_level=5.0, clip_mode="global")),
        (ClipAdam, partial(ClipAdam, clip_level=None)),
        (ClipAdam, ClipAdamW),
        (scaled(ClipAdam), scaled(ClipAdam)),
        (wrapped(Adam), wrapped(keras.optimizers.AdamW)),
    ],
)
def test_state_with_the_same_meaning_is_loaded(first, second, tmp_path):
    saved, new = saved_and_new(first, second, tmp_path / "model.weights.h5")
    new.load_weights(tmp_path / "model.weights.h5")
    assert_close(values(new.optimizer.variables), values(saved.optimizer.variables), 0)
