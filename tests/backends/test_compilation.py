"""The step compiles under XLA, once, in a form that a TPU can take."""

import re

import keras
import pytest
from helpers import (
    assert_close,
    fit,
    only_on,
    problem,
    replicas,
    small_model,
    stepper,
    train,
    values,
)

from keras_clipada import ClipAdam, ClipSGD


class Watched(ClipAdam):
    """Notes each trace of `update_step`, and on TensorFlow whether it is for XLA."""

    def update_step(self, gradient, variable, learning_rate):
        under_xla = None
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            under_xla = tf.__internal__.get_enclosing_xla_context() is not None
        TRACES.append(under_xla)
        super().update_step(gradient, variable, learning_rate)


TRACES = []
DYNAMIC_AXIS = "<="


@pytest.fixture(autouse=True)
def _no_traces():
    TRACES.clear()


@only_on("tensorflow")
@pytest.mark.parametrize(
    ("jit_compile", "options", "expected"),
    [
        ("auto", {"jit_compile": False}, True),
        ("auto", {"jit_compile": True}, True),
        ("auto", {"run_eagerly": True}, False),
        (True, {"run_eagerly": True}, True),
        (False, {"jit_compile": False}, False),
    ],
)
def test_update_step_is_traced_for_xla_as_documented(jit_compile, options, expected):
    fit(small_model(Watched(jit_compile=jit_compile), **options))
    assert set(TRACES) == {expected}


@only_on("tensorflow")
def test_auto_stops_compiling_new_optimizers_since_no_code_is_freed(monkeypatch):
    runner = "keras_clipada._backends.tensorflow.runner"
    monkeypatch.setattr(f"{runner}._XLA_ALLOWANCE", 50)

    def compiles(optimizer):
        TRACES.clear()
        train(optimizer, [[0.0]], [[[1.0]]], compiled=True)
        return TRACES[0]

    monkeypatch.setattr(f"{runner}.TensorFlowRunner.has_warned", False)
    with pytest.warns(UserWarning, match="without XLA.*memory") as caught:
        assert [compiles(Watched()) for _ in range(4)] == [True, True, False, False]
    assert sum("without XLA" in str(each.message) for each in caught) == 1
    assert compiles(Watched(jit_compile=True))


def use_apples_gpu(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.processor", lambda: "arm")
    monkeypatch.setattr("tensorflow.config.list_physical_devices", lambda kind: [kind])


def use_op_determinism(monkeypatch):
    from tensorflow.python.framework import config

    monkeypatch.setattr(config, "is_op_determinism_enabled", lambda: True)


@only_on("tensorflow")
@pytest.mark.parametrize("use", [use_apples_gpu, use_op_determinism])
@pytest.mark.parametrize(("jit_compile", "expected"), [("auto", False), (True, True)])
def test_auto_leaves_xla_off_where_keras_does(monkeypatch, use, jit_compile, expected):
    use(monkeypatch)
    train(Watched(jit_compile=jit_compile), [[0.0]], [[[1.0]]], compiled=True)
    assert set(TRACES) == {expected}


@only_on("tensorflow")
def test_xla_really_compiles_the_step():
    import tensorflow as tf

    class Uncompilable(ClipSGD):
        def update_step(self, gradient, variable, learning_rate):
            variable.assign_sub(tf.strings.to_number(tf.strings.as_string(gradient)))

    fit(small_model(Uncompilable(jit_compile=False), jit_compile=False))
    with pytest.raises(tf.errors.InvalidArgumentError, match="XLA"):
        fit(small_model(Uncompilable(), jit_compile=False))


@only_on("tensorflow", "jax")
def test_nothing_is_retraced_from_step_to_step():
    weights, gradients = problem(steps=5)
    optimizer = Watched(clip_level="auto")
    step = stepper(optimizer, [keras.Variable(w) for w in weights], compiled=True)
    for rate, gradient in enumerate(gradients):
        optimizer.learning_rate = rate / 10
        step(gradient)
    assert len(TRACES) == len(weights)


@only_on("tensorflow")
def test_a_compiled_step_follows_a_new_weight_decay():
    x = keras.Variable([1.0])
    optimizer = ClipSGD(1, jit_compile=True)
    step = stepper(optimizer, [x])
    step([[0.0]])
    optimizer.weight_decay = 0.5
    step([[0.0]])
    assert_close(values([x]), [0.5])


@only_on("tensorflow")
@pytest.mark.parametrize("case", replicas.CASES, ids=str)
def test_the_whole_train_step_is_static_and_has_no_float64(case):
    import tensorflow as tf

    model, (x, y) = replicas.build(case)
    model.optimizer.build(model.trainable_variables)
    step = tf.function(model.train_step, jit_compile=True, autograph=False)
    batch = tf.constant(x[:8]), tf.constant(y[:8])
    step(batch)
    hlo = step.experimental_get_compiler_ir(batch)("hlo")
    assert "conditional(" in hlo
    assert "f64[" not in hlo
    assert DYNAMIC_AXIS not in hlo


@only_on("tensorflow")
def test_a_dynamic_axis_would_be_noticed():
    import tensorflow as tf

    unique = tf.function(lambda x: tf.unique(x).y, jit_compile=True, autograph=False)
    assert DYNAMIC_AXIS in unique.experimental_get_compiler_ir(tf.range(4))("hlo")


@only_on("jax")
@pytest.mark.parametrize("case", replicas.CASES, ids=str)
def test_the_whole_train_step_lowers_for_a_tpu(case):
    import jax
    import jax.export

    model, (x, y) = replicas.build(case)
    model.evaluate(x[:8], y[:8], verbose=0)
    model.optimizer.build(model.trainable_variables)
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    state = tuple([v.value for v in group] for group in groups)
    lower = jax.export.export(jax.jit(model.train_step), platforms=["tpu"])
    module = lower(state, (x[:8], y[:8])).mlir_module()
    assert "stablehlo.case" in module
    assert not re.search(r"f64>|tensor<[^>]*\?", module)


@only_on("torch")
def test_the_step_runs_inside_torch_compile():
    import torch

    x, optimizer = keras.Variable([0.0]), ClipSGD(1)
    optimizer.build([x])
    step = torch.compile(lambda g: optimizer.apply([g * 2]), backend="eager")
    for gradient in (0.25, float("nan"), 9.0):
        step(keras.ops.convert_to_tensor([gradient]))
    assert_close(values([x]), [-1.5])
