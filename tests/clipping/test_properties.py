"""Seeded property tests of clipping."""

import functools

import keras
import numpy as np
from helpers import assert_close, only_on, reference, replicas, train, values
from helpers.reference import MODES, squared_norms
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_clipada import ClipAdaGrad, ClipSGD

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None
)
settings.load_profile("seeded")

SHAPES = [(5, 3), (2,)]
ZEROS = [np.zeros(shape) for shape in SHAPES]
SHARDED = {"learning_rate": 1.0, "clip_level": 1.0, "b0": 1.0}
modes = st.sampled_from(MODES)
levels = st.floats(-3, 3).map(lambda exponent: 10.0**exponent)


@st.composite
def gradients(draw, exponents=(-10, 37)):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    return [
        (rng.normal(size=shape) * 10.0 ** draw(st.integers(*exponents))).astype(
            "float32"
        )
        for shape in SHAPES
    ]


def clipped(gradient, level, mode):
    return [
        -x
        for x in train(ClipSGD(1, clip_level=level, clip_mode=mode), ZEROS, [gradient])
    ]


@given(gradients(), levels, modes)
def test_the_clipped_norm_is_the_smaller_of_the_norm_and_the_level(
    gradient, level, mode
):
    before = squared_norms([g.astype("float64") for g in gradient], mode)
    after = squared_norms(clipped(gradient, level, mode), mode)
    for b, a in zip(before, after, strict=True):
        np.testing.assert_allclose(np.sqrt(a), np.minimum(np.sqrt(b), level), rtol=1e-5)


@given(gradients(), levels)
def test_clipping_keeps_the_direction(gradient, level):
    def direction(arrays):
        flat = np.concatenate([np.ravel(a) for a in arrays]).astype("float64")
        return flat / np.linalg.norm(flat)

    assert_close([direction(clipped(gradient, level, "global"))], [direction(gradient)])


@given(st.lists(gradients((-1, 1)), min_size=2, max_size=4), modes)
def test_the_split_over_micro_steps_does_not_matter(parts, mode):
    mean = [np.mean(each, axis=0) for each in zip(*parts, strict=True)]
    split = ClipAdaGrad(clip_mode=mode, gradient_accumulation_steps=len(parts))
    assert_close(
        train(split, ZEROS, parts * 2),
        train(ClipAdaGrad(clip_mode=mode), ZEROS, [mean] * 2),
    )


@only_on("tensorflow")
@given(gradients((-1, 1)), gradients((-1, 1)), modes)
def test_the_split_over_replicas_does_not_matter(first, second, mode):
    import tensorflow as tf

    strategy = replicas.mirrored()
    with strategy.scope():
        variables = [keras.Variable(z, dtype="float32") for z in ZEROS]
        optimizer = ClipAdaGrad(clip_mode=mode)
        optimizer.build(variables)
    parts = strategy.experimental_distribute_values_from_function(
        lambda context: [
            tf.constant(g) for g in (first, second)[context.replica_id_in_sync_group]
        ]
    )
    strategy.run(optimizer.apply, (parts,))
    whole = [a + b for a, b in zip(first, second, strict=True)]
    assert_close(values(variables), train(ClipAdaGrad(clip_mode=mode), ZEROS, [whole]))


@functools.cache
def sharded_step(mode):
    """Return a step on the loss `sum(row . x)`, whose gradient is the sum of rows."""
    import jax

    variables = [keras.Variable(z, dtype="float32") for z in ZEROS]
    optimizer = ClipAdaGrad(**SHARDED, clip_mode=mode)
    optimizer.build(variables)
    x, state = ([v.value for v in each] for each in (variables, optimizer.variables))

    def loss(x, rows):
        return sum((r * part).sum() for r, part in zip(rows, x, strict=True))

    return jax.jit(
        lambda rows: optimizer.stateless_apply(state, jax.grad(loss)(x, rows), x)[0]
    )


@only_on("jax")
@given(st.lists(gradients((-1, 1)), min_size=8, max_size=8), modes)
def test_the_split_over_shards_does_not_matter(parts, mode):
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ["batch"])
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
    stacks = [np.stack(each) for each in zip(*parts, strict=True)]
    rows = jax.device_put(stacks, sharding)
    assert [shard.data.shape[0] for shard in rows[0].addressable_shards] == [1] * 8
    whole = [stack.sum(axis=0, dtype="float64") for stack in stacks]
    expected = reference.run("ClipAdaGrad", ZEROS, [whole], **SHARDED, clip_mode=mode)
    assert_close(sharded_step(mode)(rows), expected)
