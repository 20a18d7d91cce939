"""XLA on a CPU updates in place: each tensor as large as a kernel is a variable's."""

import re

import keras
import numpy as np
import pytest
from helpers import assert_close, module_needs, values

from keras_clipada import ClipAdam, Clipped, ClipRAdaGradD

tf = module_needs("tensorflow")

SHAPE = (300, 200)


def compiled_step(optimizer):
    kernel = keras.Variable(np.ones(SHAPE, "float32"))
    optimizer.build([kernel])
    step = tf.function(
        lambda g: optimizer.apply([g], [kernel]), jit_compile=True, autograph=False
    )
    return step, kernel


@pytest.mark.parametrize(
    ("build", "variables"),
    [
        (lambda: Clipped(keras.optimizers.Lion()), 2),
        (lambda: ClipAdam(accumulator_mode="factored", beta_1=0), 1),
        (lambda: ClipRAdaGradD(accumulator_mode="factored"), 1),
        (lambda: ClipRAdaGradD(accumulator_mode="factored", skip_nonfinite=False), 1),
    ],
)
def test_xla_makes_no_large_temporary(build, variables):
    step, _ = compiled_step(build())
    hlo = step.experimental_get_compiler_ir(tf.ones(SHAPE))("optimized_hlo")
    written = re.findall(r"= f32\[300,200\]\S* (?:copy|fusion)\(", hlo)
    assert len(written) == variables


def test_lion_written_in_order_takes_keras_steps():
    options = {"learning_rate": 0.01, "weight_decay": 0.1, "use_ema": True}
    keras_own = keras.optimizers.Lion(global_clipnorm=1.0, **options)
    inner = keras.optimizers.Lion(**options)
    ours, kernel = compiled_step(Clipped(inner, clip_level=1.0, clip_mode="global"))
    theirs, expected = compiled_step(keras_own)
    for g in np.random.default_rng(0).standard_normal((3, *SHAPE), "float32"):
        ours(g), theirs(g)
    actual = values([kernel, *inner.variables])
    assert_close(actual, values([expected, *keras_own.variables]))
