"""On TensorFlow, a step for a GPU has no branch, and variables can be anywhere."""

import keras
import numpy as np
import pytest
from helpers import assert_close, module_needs, problem, train, values
from helpers.accelerators import OPTIMIZERS, eventful, pretend

from keras_clipada import ClipAdam, ClipRAdaGradD

tf = module_needs("tensorflow")


def branches(optimizer, gradients, variables):
    optimizer.build(variables)
    step = tf.function(
        lambda g: optimizer.apply(g, variables), jit_compile=True, autograph=False
    )
    return step.experimental_get_compiler_ir(gradients)("hlo").count(" conditional(")


EACH = OPTIMIZERS | {"window": lambda: ClipAdam(gradient_accumulation_steps=2)}


@pytest.mark.parametrize("name", EACH)
def test_a_step_for_a_gpu_has_no_branch(monkeypatch, name):
    pretend(monkeypatch)
    variables = [keras.Variable(w) for w in problem()[0]]
    assert branches(EACH[name](), [tf.ones(v.shape) for v in variables], variables) == 0


def test_a_nan_and_a_spike_follow_the_reference(monkeypatch):
    pretend(monkeypatch)
    optimizer, weights, gradients, expected = eventful()
    assert_close(train(optimizer, weights, gradients, compiled=True), expected)


def test_sparse_rows_keep_one_branch_so_that_their_table_is_not_passed_over(
    monkeypatch,
):
    pretend(monkeypatch)
    table, optimizer = keras.Variable(np.zeros((100, 2), "float32")), ClipRAdaGradD()
    rows = tf.IndexedSlices(tf.ones((2, 2)), tf.constant([3, 7]))
    assert branches(optimizer, [rows], [table]) == 1


@pytest.mark.parametrize("build", [ClipAdam, OPTIMIZERS["Clipped"]])
def test_a_variable_on_a_second_device_trains_as_on_the_first(build):
    weights, gradients = problem()
    with tf.device("CPU:1"):
        variables = [keras.Variable(weights[0])]
    variables += [keras.Variable(w) for w in weights[1:]]
    optimizer = build()
    optimizer.build(variables)
    step = tf.function(lambda g: optimizer.apply(g, variables), autograph=False)
    for gradient in gradients:
        step(list(map(tf.constant, gradient)))
    assert variables[0].value.device.endswith("CPU:1")
    assert_close(values(variables), train(build(), weights, gradients))
