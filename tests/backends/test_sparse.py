"""TensorFlow's sparse gradients give the dense result."""

import itertools
import re

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    count,
    fit,
    make,
    module_needs,
    small_data,
    small_model,
    train,
    values,
)
from helpers.inner import INNER
from helpers.reference import CLASSES, MODES
from keras.optimizers.schedules import PolynomialDecay

from keras_clipada import (
    ClipAdaGrad,
    Clipped,
    ClipRAdaGradD,
    ClipSGD,
    RelativeClipLevel,
)

tf = module_needs("tensorflow")

TABLE = [np.ones((100, 2), "float32"), np.ones(3, "float32")]


def slices(rows, row_values):
    row_values = np.reshape(row_values, (-1, 2)).astype("float32")
    return tf.IndexedSlices(
        tf.constant(row_values), tf.constant(rows, tf.int32), tf.constant([100, 2])
    )


def check(build, compiled):
    rng = np.random.default_rng(0)
    sparse = [
        [
            slices(rng.integers(6, size=n), rng.normal(size=(n, 2))),
            np.ones(3, "float32"),
        ]
        for n in (9, 0, 9, 9)
    ]
    dense = [[tf.convert_to_tensor(table), bias] for table, bias in sparse]
    assert_close(train(build(), TABLE, sparse, compiled), train(build(), TABLE, dense))


@pytest.mark.parametrize("name", CLASSES)
def test_every_class(name):
    check(lambda: make(name, 0.1), compiled=False)


@pytest.mark.parametrize("name", INNER)
def test_every_wrapped_optimizer(name):
    check(lambda: Clipped(INNER[name](0.1, loss_scale_factor=8.0)), compiled=True)


@pytest.mark.parametrize(
    ("clip_mode", "accumulator_mode"),
    list(itertools.product(MODES, ["global", "coordinate", "factored"])),
)
def test_every_mode_compiled(clip_mode, accumulator_mode):
    modes = {"clip_mode": clip_mode, "accumulator_mode": accumulator_mode}
    check(lambda: ClipAdaGrad(b0=0, epsilon=0, **modes), compiled=True)


@pytest.mark.parametrize(
    "option",
    [
        {"loss_scale_factor": 8},
        {"weight_decay": 0.1},
        {"gradient_accumulation_steps": 2},
        {"beta_1": 0.5},
    ],
    ids=lambda option: next(iter(option)),
)
def test_with_other_options(option):
    check(lambda: ClipSGD(0.1, **option), compiled=True)
    if "beta_1" not in option:
        check(lambda: Clipped(keras.optimizers.SGD(0.1, **option)), compiled=True)


@pytest.mark.parametrize(
    "option",
    [
        {"learning_rate_multipliers": {".": 0.5}, "skip_above": 4},
        {"clip_level": 0.5, "clip_mode": "unit"},
        *[
            {"clip_level": level, "clip_mode": mode}
            for level in (RelativeClipLevel(0.1), PolynomialDecay(1.0, 4, 0.1))
            for mode in (*MODES, "unit")
        ],
    ],
)
def test_with_the_options_for_fine_tuning(option):
    check(lambda: ClipAdaGrad(accumulator_mode="coordinate", **option), compiled=True)
    if "skip_above" not in option:
        check(lambda: Clipped(keras.optimizers.SGD(0.1), **option), compiled=True)


@pytest.mark.parametrize("clip_mode", ["global", "variable"])
def test_an_automatic_level_sees_the_dense_gradient(clip_mode):
    rng = np.random.default_rng(0)
    sparse = [
        [slices(rng.integers(100, size=60), rng.pareto(2, (60, 2)))] for _ in range(9)
    ]
    states = []
    for gradients in (sparse, [[tf.convert_to_tensor(g)] for (g,) in sparse]):
        optimizer = ClipSGD(clip_level="auto", clip_mode=clip_mode)
        train(optimizer, TABLE[:1], gradients, compiled=True)
        states.append(values(optimizer.variables))
    assert_close(*states)
    assert states[0][-1].any()


def test_a_row_that_occurs_64_times_is_clipped_as_one():
    gradient = slices([7] * 64, [[1.0, 0.0]] * 64)
    for optimizer in (ClipSGD(1), Clipped(keras.optimizers.SGD(1.0))):
        (table,) = train(optimizer, TABLE[:1], [[gradient]], compiled=True)
        assert np.linalg.norm(table - 1) == pytest.approx(1)


def test_a_nan_in_a_row_skips_the_update():
    optimizer = ClipSGD(1)
    gradient = slices([1, 2], [[1.0, 1.0], [np.nan, 0.0]])
    assert_close(train(optimizer, TABLE[:1], [[gradient]], compiled=True), TABLE[:1], 0)
    assert count(optimizer.skipped_steps) == 1


def test_update_step_gets_only_the_rows_that_were_touched(monkeypatch):
    shapes = []
    scatter_add = type(tf.Variable(0.0)).scatter_add

    def spy(variable, change, *args, **kwargs):
        shapes.append(tuple(change.values.shape))
        return scatter_add(variable, change, *args, **kwargs)

    monkeypatch.setattr(type(tf.Variable(0.0)), "scatter_add", spy)
    optimizer = ClipAdaGrad(accumulator_mode="coordinate")
    train(optimizer, TABLE[:1], [[slices([3, 5], np.ones((2, 2)))]])
    assert shapes == [(2, 2), (2, 2)]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_with_an_embedding_and_an_uneven_last_batch(jit_compile):
    def weights(optimizer, **options):
        model = small_model(optimizer, embedding=True, **options)
        fit(model, small_data(rows=37, embedding=True), batch_size=8)
        return values(model.weights)

    class Dense(keras.optimizers.SGD):
        def apply(self, grads, variables=None):
            super().apply([tf.convert_to_tensor(g) for g in grads], variables)

    expected = weights(Dense(0.1, global_clipnorm=1.0))
    for optimizer in (ClipSGD(0.1), Clipped(keras.optimizers.SGD(0.1))):
        assert_close(weights(optimizer, jit_compile=jit_compile), expected)


@pytest.mark.parametrize("cls", [ClipAdaGrad, ClipRAdaGradD])
@pytest.mark.parametrize("mode", ["coordinate", "factored"])
def test_xla_does_not_copy_a_table_to_update_a_few_rows(cls, mode):
    table = keras.Variable(np.ones((1000, 2), "float32"))
    optimizer = cls(accumulator_mode=mode)
    optimizer.build([table])

    @tf.function(jit_compile=True, autograph=False)
    def step(values, rows):
        optimizer.apply([tf.IndexedSlices(values, rows, table.shape)], [table])

    arguments = tf.ones((4, 2)), tf.constant([3, 5, 5, 7])
    hlo = step.experimental_get_compiler_ir(*arguments)("optimized_hlo")
    assert "f32[1000,2]" in hlo
    assert not re.search(r"f32\[1000[,\d]*\]\S* copy\(", hlo)
