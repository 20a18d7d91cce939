"""On JAX, a step for a GPU has no branch, and a step runs however it is sharded."""

import keras
import numpy as np
import pytest
from helpers import assert_close, module_needs, problem, train
from helpers.accelerators import OPTIMIZERS, eventful

from keras_clipada import ClipAdam, ClipRAdaGradD, ClipSGD

jax = module_needs("jax")
Spec = jax.sharding.PartitionSpec


def state_of(optimizer, weights):
    variables = [keras.Variable(w) for w in weights]
    optimizer.build(variables)
    return [v.value for v in variables], [v.value for v in optimizer.variables]


def step_of(optimizer):
    return lambda state, g: optimizer.stateless_apply(state[1], g, state[0])


def compiled_for(platform, optimizer, state):
    """Return the step as lowered for `platform`, and then compiled for this CPU."""
    traced = jax.jit(step_of(optimizer)).trace(state, state[0])
    return traced.lower(lowering_platforms=(platform,)).compile()


def branches(compiled):
    return compiled.as_text().count(" conditional(")


EACH = OPTIMIZERS | {
    "unit": lambda: ClipAdam(clip_mode="unit"),
    "window": lambda: ClipAdam(
        gradient_accumulation_steps=2, use_ema=True, ema_overwrite_frequency=3
    ),
}
ALWAYS = "ClipSGD-auto", "Clipped", "window"


@pytest.mark.parametrize("name", EACH)
def test_a_step_for_cuda_has_no_branch(name):
    optimizer = EACH[name]()
    state = state_of(optimizer, problem()[0])
    assert branches(compiled_for("cuda", optimizer, state)) == 0


def test_the_cpu_keeps_a_branch_for_overflow_and_one_for_each_part_of_the_update():
    optimizer = ClipSGD()
    state = state_of(optimizer, [np.ones(2, "float32")] * 60)
    # Two parts move the weights, and a third keeps the statistics.
    assert branches(compiled_for("cpu", optimizer, state)) == 1 + 3


def test_the_step_for_cuda_follows_the_reference():
    optimizer, weights, gradients, expected = eventful()
    state = state_of(optimizer, weights)
    step = compiled_for("cuda", optimizer, state)
    for gradient in gradients:
        state = step(state, gradient)
    assert_close(state[0], expected)


SHARDED = {
    "auto": lambda: ClipAdam(0.1, clip_level="auto"),
    "global": lambda: ClipRAdaGradD(0.1, clip_level="auto"),
    "factored": lambda: ClipRAdaGradD(0.1, b0=0.1, accumulator_mode="factored"),
    "sgd": lambda: ClipSGD(0.1, clip_level="auto", skip_above=100),
    "unit": lambda: ClipAdam(0.1, clip_mode="unit"),
    "coordinate": lambda: ClipSGD(0.1, clip_mode="coordinate"),
    "window": lambda: ClipAdam(0.1, gradient_accumulation_steps=2),
    "wrapped": OPTIMIZERS["Clipped"],
}
each_sharded = pytest.mark.parametrize("name", SHARDED)


@each_sharded
def test_a_step_inside_shard_map_equals_one_device(name):
    if hasattr(jax, "shard_map"):
        shard_map = jax.shard_map
    else:
        from jax.experimental.shard_map import shard_map

    def step(state, shares):
        gradients = [jax.lax.psum(share[0], "batch") for share in shares]
        return step_of(optimizer)(state, gradients)

    optimizer, (weights, gradients) = SHARDED[name](), problem()
    state = state_of(optimizer, weights)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ["batch"])
    specs = {"in_specs": (Spec(), Spec("batch")), "out_specs": Spec()}
    sharded = jax.jit(shard_map(step, mesh=mesh, **specs))
    for gradient in gradients:
        state = sharded(state, [np.stack([2 * g, -g]) for g in gradient])
    assert_close(state[0], train(SHARDED[name](), weights, gradients))


@pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="needs explicit sharding")
@each_sharded
def test_a_step_under_explicit_sharding_equals_one_device(name):
    specs = {(4, 6): Spec("model"), (6, 4): Spec(None, "model"), (8,): Spec("model")}
    weights, gradients = problem(shapes=[*specs, (4, 6), (5,), ()])
    optimizer = SHARDED[name]()
    state = state_of(optimizer, weights)
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))

    def placed(arrays):
        return jax.tree.map(
            lambda x: jax.device_put(x, specs.get(x.shape, Spec())), arrays
        )

    with jax.set_mesh(mesh):
        state, step = placed(state), jax.jit(step_of(optimizer))
        for gradient in gradients:
            state = step(state, placed(gradient))
    assert state[0][1].sharding.shard_shape((6, 4)) == (6, 2)
    assert_close(state[0], train(SHARDED[name](), weights, gradients))


def test_a_subclass_can_carry_a_tensor_through_all_calls_of_update_step():
    class FirstForAll(ClipSGD):
        def update_step(self, gradient, variable, learning_rate):
            shared.append(gradient)
            super().update_step(shared[0], variable, learning_rate)

    shared, gradients = [], [[float(i + 1)] for i in range(60)]
    optimizer = FirstForAll(1, clip_level=None)
    assert_close(train(optimizer, [[0.0]] * 60, [gradients], compiled=True), [-1] * 60)


@pytest.mark.parametrize("skips", [True, False])
def test_a_factored_step_on_a_cpu_makes_no_large_temporary(skips):
    kernel = keras.Variable(np.ones((300, 200), "float32"))
    optimizer = ClipAdam(accumulator_mode="factored", beta_1=0, skip_nonfinite=skips)
    optimizer.build([kernel])
    step = jax.jit(
        lambda s, x, g: optimizer.stateless_apply(s, [g], [x])[::-1], donate_argnums=1
    )
    state = [v.value for v in optimizer.variables]
    compiled = step.lower(state, kernel.value, kernel.value + 1).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < kernel.value.nbytes / 4
