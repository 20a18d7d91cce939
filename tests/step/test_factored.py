"""`accumulator_mode="factored"`. `test_contract.py` runs it in every class too."""

import math

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    make,
    once,
    only_on,
    problem,
    reference,
    stepper,
    train,
    values,
)
from helpers.contract import arguments, check
from helpers.stored import listing

from keras_clipada import ClipAdaGrad, ClipRAdaGradD

pytestmark = pytest.mark.usefixtures("either_path")

# Attention's two kinds, a convolution, a depthwise one, and some with nothing to save.
KERNELS = [
    (12, 3, 4),
    (3, 4, 12),
    (3, 3, 4, 5),
    (3, 3, 6, 1),
    (9, 1),
    (2, 2),
    (12, 3, 4),
]


def factored(name, clip_mode="global", **options):
    return arguments(name, clip_mode, "factored", **options)


@pytest.mark.parametrize("name", ["ClipRAdaGradD", "ClipAdam"])
def test_kernels_of_any_rank_follow_the_reference(name):
    check(name, factored(name, b0=0.01), compiled=True, shapes=KERNELS)


@only_on("torch")
@pytest.mark.parametrize("name", ["ClipRAdaGradD", "ClipAdaGrad", "ClipRAdamD"])
@pytest.mark.parametrize("mode", reference.MODES)
def test_the_fused_kernel_follows_it_in_pieces_and_stacks(name, mode, monkeypatch):
    for limit in ("_CPU_LARGE_PIECE", "ACCELERATOR_BATCH"):
        monkeypatch.setattr(f"keras_clipada._backends.torch.kernels.{limit}", 64)
    chosen = factored(name, mode, b0=1e-3, epsilon=1e-4, weight_decay=0.1)
    check(name, chosen, shapes=[(5,), (23, 4, 5), (3, 100), *[(4, 4)] * 5])


@only_on("torch")
@pytest.mark.parametrize("name", ["ClipRAdaGradD", "ClipAdaGrad"])
@pytest.mark.parametrize("epsilon", [1e-7, 1e-2])
def test_it_follows_it_in_bands_of_rows_with_any_epsilon(name, epsilon, monkeypatch):
    monkeypatch.setattr("keras_clipada._backends.torch.kernels._CPU_LARGE_PIECE", 400)
    chosen = factored(name, b0=1.0, epsilon=epsilon)
    check(name, chosen, shapes=[(70, 10), (48, 5), (37, 9)])


def test_a_gradient_of_rank_one_gets_the_step_of_an_accumulator_for_each_entry():
    rng = np.random.default_rng(0)
    one = np.outer(rng.normal(size=5), rng.normal(size=7)).astype("float32")
    steps = [[one], [-3 * one], [one / 2]]
    ours, each = (
        train(ClipAdaGrad(b0=0, accumulator_mode=mode), [0 * one], steps)
        for mode in ("factored", "coordinate")
    )
    assert_close(ours, each)


@once
@pytest.mark.parametrize(
    ("shape", "numbers"),
    [
        ((768, 12, 64), 768 + 768),
        ((12, 64, 768), 768 + 768),
        ((3, 3, 64, 128), 576 + 128),
        ((3, 3, 512, 1), 9 + 512),
        ((3000, 16), 3000 + 16),
        ((700, 1), 700),
    ],
)
def test_the_state_is_a_number_for_each_row_and_column(shape, numbers):
    def size(mode):
        optimizer = ClipRAdaGradD(accumulator_mode=mode)
        optimizer.build([keras.Variable("zeros", shape)])
        return sum(math.prod(v.shape) for v in optimizer.variables)

    assert size("factored") - (size("global") - 1) == numbers


@pytest.mark.parametrize(
    ("name", "rates"),
    [("ClipAdaGrad", 1), ("ClipAdaGradD", 1), ("ClipAdam", 6), ("ClipRAdamD", 6)],
)
def test_a_token_and_a_unit_that_wake_get_no_huge_step(name, rates):
    table = keras.Variable("zeros", (30, 20))
    optimizer = make(name, 0.01, b0=1e-6, beta_1=0, accumulator_mode="factored")
    step, awake = (
        stepper(optimizer, [table], compiled=True),
        np.ones((30, 20), "float32"),
    )
    awake[0] = awake[:, 0] = 0
    for _ in range(50):
        step([awake])
    (before,) = values([table])
    step([1 - awake])
    moved = abs(values([table])[0] - before)[awake == 0]
    # Divided by b0 alone, these entries would move thousands of times as far.
    assert 0.001 < moved.min() <= moved.max() < 0.01001 * rates


@pytest.mark.parametrize("mode", ["global", "variable"])
@pytest.mark.parametrize("size", [1e38, 1e18])
def test_a_gradient_whose_square_overflows_or_nearly_enters_the_factors_clipped(
    size, mode
):
    weights, gradients = problem(shapes=[(4, 3), (4, 3)])
    gradients[1][0][0, :2] = 3 * size, -2 * size
    chosen = factored("ClipRAdaGradD", b0=0.1) | {"clip_mode": mode}
    actual = train(ClipRAdaGradD(**chosen), weights, gradients, compiled=True)
    assert_close(actual, reference.run("ClipRAdaGradD", weights, gradients, **chosen))


def test_a_rate_of_zero_moves_nothing_and_spoils_nothing():
    weights, gradients = problem(steps=2)
    rates = keras.optimizers.schedules.PiecewiseConstantDecay([0], [0.0, 0.3])
    optimizer = ClipRAdaGradD(rates, accumulator_mode="factored", epsilon=0)
    chosen = factored("ClipRAdaGradD", eta="lr_squared", b0=1.0, clip_level=1.0)
    expected = reference.run("ClipRAdaGradD", weights, gradients[1:], **chosen)
    assert_close(train(optimizer, weights, gradients), expected)


def test_half_precision_variables_follow_the_reference():
    weights, gradients = problem(shapes=KERNELS)
    weights = [w.astype("float16") for w in weights]
    chosen = factored("ClipRAdaGradD", b0=0.1, weight_decay=0.1)
    actual = train(ClipRAdaGradD(**chosen), weights, gradients, dtype="float16")
    expected = reference.run("ClipRAdaGradD", weights, gradients, **chosen)
    assert_close(actual, expected, 1e-3)


def test_kernels_of_one_shape_keep_their_own_levels_and_multipliers():
    weights, gradients = problem(shapes=[(4, 3)] * 3)
    variables = [keras.Variable(w, name=n) for w, n in zip(weights, "abc", strict=True)]
    chosen = factored("ClipRAdaGradD", "variable", b0=0.1)
    step = stepper(
        ClipRAdaGradD(**chosen, learning_rate_multipliers={"b": 0.5}), variables
    )
    for gradient in gradients:
        step(gradient)
    a, b, c = reference.run("ClipRAdaGradD", weights, gradients, **chosen)
    assert_close(values(variables), [a, (b + weights[1]) / 2, c])


def test_clipping_by_unit_gives_the_step_of_gradients_that_came_clipped():
    weights, gradients = problem(shapes=KERNELS[:4])

    def by_unit(g):
        norms = np.sqrt((g * g).sum(tuple(range(g.ndim - 1))))
        return g * 0.8 / np.maximum(norms, 0.8)

    chosen = factored("ClipRAdaGradD", "unit", b0=0.1)
    actual = train(ClipRAdaGradD(**chosen), weights, gradients)
    clipped = [list(map(by_unit, each)) for each in gradients]
    chosen["clip_level"] = None
    assert_close(actual, reference.run("ClipRAdaGradD", weights, clipped, **chosen))


def test_files_have_the_rows_and_then_the_columns_under_these_names():
    assert listing(ClipRAdaGradD(accumulator_mode="factored")).endswith(
        "rows_0 float32 [3, 1], columns_0 float32 [2], "
        "bias_accumulator float32 [2], bias_master float32 [2]"
    )


def test_the_factors_take_the_gradient_that_a_subclass_hands_on():
    class Doubled(ClipAdaGrad):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(2 * gradient, variable, learning_rate)

    weights, gradients = problem()
    chosen = factored("ClipAdaGrad", clip_level=None)
    doubled = [[2 * g for g in each] for each in gradients]
    expected = reference.run("ClipAdaGrad", weights, doubled, **chosen)
    assert_close(train(Doubled(**chosen), weights, gradients), expected)


def test_a_compiled_step_with_no_clipping_skips_a_nan_and_keeps_its_factors():
    weights, gradients = problem()
    chosen = factored("AdaGradD")
    expected = reference.run("AdaGradD", weights, gradients, **chosen)
    gradients.insert(2, [np.full_like(g, np.nan) for g in gradients[0]])
    assert_close(train(make("AdaGradD", **chosen), weights, gradients, True), expected)
