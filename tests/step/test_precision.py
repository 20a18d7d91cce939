"""Half-precision, mixed-precision and float64 variables."""

import contextlib

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    KINDS,
    assert_close,
    count,
    fit,
    make,
    problem,
    reference,
    sgd,
    small_model,
    stepper,
    train,
    values,
)

from keras_clipada import ClipAdam, Clipped, ClipSGD

pytestmark = pytest.mark.usefixtures("either_path")


def float64_enabled():
    if BACKEND != "jax":
        return contextlib.nullcontext()
    import jax

    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("compiled", [False, True])
def test_half_precision_gives_the_float32_result_rounded(dtype, compiled):
    # Each step is below half the spacing of either type at 4.
    weights, gradients = [[0.0, 4.0]], [[[1e-4, 1e-4]]] * 100
    exact = train(keras.optimizers.Adam(1e-3), weights, gradients)
    rounded = values([keras.ops.cast(exact[0].astype("float32"), dtype)])
    assert_close(train(ClipAdam(1e-3), weights, gradients, compiled, dtype), rounded, 0)


def test_a_half_precision_variable_that_is_set_from_outside_keeps_that_value():
    x = keras.Variable([1.0], dtype="float16")
    step = stepper(ClipSGD(1), [x], compiled=True)
    step([[0.25]])
    x.assign([8.0])
    step([[0.25]])
    assert_close(values([x]), [7.75], 0)


def test_slots_and_sums_of_half_precision_variables_are_float32():
    optimizer = ClipAdam(gradient_accumulation_steps=2)
    optimizer.build([keras.Variable([1.0], dtype="float16")])
    assert {v.dtype for v in optimizer.variables if "float" in v.dtype} == {"float32"}


@pytest.mark.parametrize("compiled", [False, True])
def test_one_global_norm_covers_float16_and_float32(compiled):
    # The square of 300 overflows float16.
    gradient = [np.array([300], "float16"), np.array([400], "float32")]
    dtypes = ["float16", "float32"]
    actual = train(ClipSGD(5), [[0.0], [0.0]], [gradient], compiled, dtypes)
    assert_close(actual, [-3, -4])


@pytest.mark.parametrize("name", ["ClipAdam", "ClipRAdaGradD"])
@pytest.mark.parametrize("compiled", [False, True])
def test_float64_variables_get_float64_arithmetic(name, compiled):
    weights, gradients = problem()
    chosen = {"learning_rate": 0.25, "clip_level": 0.7, "clip_mode": "global"}
    chosen |= {
        "b0": 0.3,
        "beta_1": 0.9,
        "epsilon": 1e-3,
        "accumulator_mode": "coordinate",
    }
    chosen |= (
        {"beta_2": 0.99, "bias_correction": True}
        if name == "ClipAdam"
        else {"eta": 0.1}
    )
    gradients = [
        [np.array(g.astype("float64") / 3) for g in step] for step in gradients
    ]
    gradients[2][1][0] = 1e150
    with float64_enabled():
        actual = train(make(name, **chosen), weights, gradients, compiled, "float64")
    assert_close(actual, reference.run(name, weights, gradients, **chosen), 1e-12)


def test_float64_and_float32_share_a_norm_that_overflows_float64_squares():
    gradient = [np.array([3e200, 4e200]), np.array([1e30], "float32")]
    with float64_enabled():
        dtypes = ["float64", "float32"]
        actual = train(ClipSGD(5), [[0.0, 0.0], [0.0]], [gradient], dtype=dtypes)
    assert_close(actual, [[-3, -4], [0]])


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_clips_the_unscaled_gradient(policy):
    def weights():
        optimizer = ClipSGD(0.1, clip_level=2.0)
        model = small_model(
            keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=64.0)
            if keras.config.dtype_policy().name == "mixed_float16"
            else optimizer
        )
        fit(model)
        assert count(optimizer.iterations) == 4
        return model.get_weights()

    expected = weights()
    keras.config.set_dtype_policy(policy)
    assert_close(weights(), expected, 2e-3 if policy == "mixed_float16" else 1e-2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_complex_variable_is_refused(kind):
    z = keras.Variable(np.complex64(1 + 1j), dtype="complex64", name="phase")
    with pytest.raises(ValueError, match=r"real variables only.*'phase'"):
        sgd(kind, clip_level=None).build([z])


@pytest.mark.parametrize(
    "build",
    [ClipSGD, lambda *args, **ema: Clipped(keras.optimizers.SGD(*args, **ema))],
    ids=KINDS,
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_average_in_half_precision_is_the_float32_one_rounded(build, dtype):
    def averaged(dtype):
        x, optimizer = keras.Variable([1.0], dtype=dtype), build(0.5, use_ema=True)
        step = stepper(optimizer, [x], compiled=True)
        for gradient in [0.0, -0.25] + [0.0] * 60:
            step([[gradient]])
        optimizer.finalize_variable_values([x])
        return x

    exact = averaged("float32")
    assert exact.numpy() > 1.05
    assert_close(values([averaged(dtype)]), values([keras.ops.cast(exact, dtype)]), 0)
