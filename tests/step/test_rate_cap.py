"""`rate_cap` follows its rule, in our classes and around Keras' optimizers."""

from functools import partial

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    count,
    make,
    once,
    only_on,
    problem,
    reference,
    stepper,
    train,
    values,
)
from helpers.reference_cap import Cap
from keras import layers
from keras.optimizers.schedules import PiecewiseConstantDecay

from keras_clipada import ClipAdam, Clipped, ClipSGD, WarmupLinearDecay

OPTIMIZERS = keras.optimizers
STEPS = 64
ADAM = {"b0": 0.0, "beta_1": 0.9, "beta_2": 0.99, "epsilon": 1e-7}
ADAM |= {"accumulator_mode": "coordinate", "bias_correction": True}
SQUARED = {"eta": "lr_squared", "epsilon": 0.0}
RULES = {
    "Adam": ("ClipAdam", ADAM),
    "factored Adam": ("ClipAdam", ADAM | {"accumulator_mode": "factored", "beta_1": 0}),
    "shared Adam": ("ClipAdam", ADAM | {"accumulator_mode": "variable"}),
    "delayed Adam": ("ClipRAdamD", ADAM | {"b0": 0.1, "eta": 0.5}),
    "SGD": ("ClipSGD", {"beta_1": 0.5}),
    "AdaGrad": ("ClipAdaGrad", {"accumulator_mode": "coordinate", "epsilon": 0.0}),
    "RAdaGrad": ("ClipRAdaGrad", SQUARED | {"accumulator_mode": "variable"}),
    "RAdaGradD": ("ClipRAdaGradD", SQUARED),
    "factored RAdaGradD": ("ClipRAdaGradD", SQUARED | {"accumulator_mode": "factored"}),
}


def pulled(steps=STEPS):
    """Return weights, and gradients that keep pulling the first variable one way."""
    weights, gradients = problem(steps, shapes=[(5, 4), (4,), ()])
    return [weights[0] / 20, *weights[1:]], [[g[0] + 2, *g[1:]] for g in gradients]


def warm_then_decay(t):
    return 2.0 * min((t + 1) / 8, (STEPS - t) / (STEPS - 7))


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        t = keras.ops.cast(step, "float32")
        return 2.0 * keras.ops.minimum((t + 1) / 8, (STEPS - t) / (STEPS - 7))


def transcribed(rule, weights, gradients, rate=warm_then_decay, **options):
    name, constants = RULES[rule]
    caps = [Cap() for _ in weights]
    options = constants | {"clip_level": 1.0, "caps": caps} | options
    return reference.run(name, weights, gradients, learning_rate=rate, **options), caps


def capped(rule, rate=None, **options):
    name, constants = RULES[rule]
    options = constants | {"clip_mode": "global", "rate_cap": "auto"} | options
    return make(name, Schedule() if rate is None else rate, **options)


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_follows_the_transcription(rule, either_path):
    weights, gradients = pulled()
    expected, caps = transcribed(rule, weights, gradients, weight_decay=0.05)
    assert caps[0].size > 2 * reference.rms(weights[0]) or caps[0].boost > 1
    gradients.insert(10, [np.full_like(g, np.nan) for g in gradients[0]])

    class Unskipped(Schedule):
        def __call__(self, step):
            return super().__call__(step - keras.ops.cast(step > 10, step.dtype))

    optimizer = capped(rule, Unskipped(), weight_decay=0.05)
    assert_close(train(optimizer, weights, gradients, compiled=True), expected, 2e-4)
    assert count(optimizer.skipped_steps) == 1


@once
def test_a_gradient_that_fades_away_does_not_raise_the_cap():
    weights, gradients = pulled()
    fading = [[0.8**t * g for g in each] for t, each in enumerate(gradients)]
    expected, caps = transcribed("Adam", weights, fading, rate=2.0)
    assert caps[0].boost < 3 < 10 < transcribed("Adam", *pulled(), 2.0)[1][0].boost
    assert_close(train(capped("Adam", 2.0), weights, fading), expected, 1e-4)


@once
def test_a_number_replaces_the_constant():
    weights, gradients = pulled()
    caps = [Cap(constant=0.1) for _ in weights]
    expected, _ = transcribed("Adam", weights, gradients, caps=caps)
    assert_close(
        train(capped("Adam", rate_cap=0.1), weights, gradients), expected, 1e-4
    )


def test_half_precision_follows_the_transcription():
    weights, gradients = pulled(20)
    weights = [w.astype("float16") for w in weights]
    expected, _ = transcribed("Adam", weights, gradients)
    actual = train(capped("Adam"), weights, gradients, True, "float16")
    assert_close(actual, expected, 2e-3)


def test_accumulated_batches_count_as_one_update():
    weights, gradients = pulled(32)
    expected, _ = transcribed("SGD", weights, gradients, rate=2.0)
    twice = [g for g in gradients for _ in range(2)]
    optimizer = capped("SGD", 2.0, gradient_accumulation_steps=2)
    assert_close(train(optimizer, weights, twice, compiled=True), expected, 1e-4)


@once
def test_the_cap_applies_after_the_multiplier():
    variables = [keras.Variable(np.zeros(4, "float32"), name=name) for name in "abcd"]
    multipliers = {"a": 0, "b": 1e-4, "c": 0.5}
    optimizer = ClipAdam(1.0, learning_rate_multipliers=multipliers, rate_cap="auto")
    stepper(optimizer, variables)([np.ones(4, "float32")] * 4)
    # The cap of 1/64 is at a twentieth in the first step.
    steps = [-value[0] for value in values(variables)]
    np.testing.assert_allclose(steps, [0, 1e-4, 1 / 1280, 1 / 1280], rtol=1e-4)


@once
@pytest.mark.parametrize(("second", "step"), [(0.1, 2**-6 / 10), (0.001, 0.001)])
def test_a_fall_lowers_the_capped_rate_but_a_new_setting_starts_afresh(second, step):
    x = keras.Variable([0.0])
    rate = PiecewiseConstantDecay([19], [1.0, second])
    apply = stepper(ClipAdam(rate, beta_1=0, rate_cap="auto"), [x])
    for t in range(20):
        apply([[(-1.0) ** t]])
    (before,) = values([x])
    apply([[1.0]])
    np.testing.assert_allclose(before - values([x])[0], step, rtol=1e-3)


def inner(name, rate, **options):
    if not hasattr(OPTIMIZERS, name):
        pytest.skip(f"needs {name}")
    return getattr(OPTIMIZERS, name)(rate, **options)


@pytest.mark.parametrize(
    ("rule", "name", "rate", "options", "changes"),
    [
        ("Adam", "AdamW", Schedule, {"beta_2": 0.99}, {}),
        ("SGD", "SGD", Schedule, {}, {"beta_1": 0}),
        (
            "AdaGrad",
            "Adagrad",
            Schedule,
            {"initial_accumulator_value": 1.0, "epsilon": 0.0},
            {},
        ),
    ],
)
@pytest.mark.parametrize("window", [1, 2])
def test_keras_optimizers_follow_the_transcription(
    rule, name, rate, options, changes, window
):
    weights, gradients = pulled(STEPS // window)
    expected, _ = transcribed(
        rule,
        weights,
        gradients,
        rate=lambda t: warm_then_decay(window * (t + 1) - 1),
        weight_decay=0.05,
        **changes,
    )
    options = options | {"gradient_accumulation_steps": None if window == 1 else window}
    optimizer = Clipped(
        inner(name, rate(), weight_decay=0.05, **options), rate_cap="auto"
    )
    batches = [g for g in gradients for _ in range(window)]
    assert_close(train(optimizer, weights, batches, compiled=True), expected, 2e-4)


KNOWN = ["Adafactor", "Adagrad", "Adam", "Adamax", "Lamb", "Lion", "Muon", "Nadam"]
KNOWN += ["RMSprop", "ScheduleFreeAdamW", "SGD"]


@pytest.mark.parametrize("name", KNOWN)
def test_each_known_optimizer_is_held_to_about_the_cap(name):
    weights, gradients = problem(3, shapes=[(5, 4), (4,)])
    weights = [w / 6 for w in weights]
    options = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
    optimizer = Clipped(inner(name, 10.0, **options), rate_cap="auto")
    after = train(optimizer, weights, gradients, compiled=True)
    # The three caps add up to (1 + 2 + 3) / 20 of about 1/64.
    moved = max(reference.rms(a - w) for a, w in zip(after, weights, strict=True))
    assert 0.02 < moved / (0.3 / 64) < 2


@once
@pytest.mark.parametrize("name", ["Nadam", "AdamW", "Lion"])
def test_variables_with_other_caps_step_as_they_would_alone(name):
    weights, gradients = problem(12, shapes=[(3,), (4,)])
    weights[0] *= 10

    def run(part):
        optimizer = Clipped(inner(name, 1.0), clip_level=None, rate_cap="auto")
        return train(optimizer, weights[part], [g[part] for g in gradients])

    assert_close(run(slice(2)), run(slice(1)) + run(slice(1, 2)))


@pytest.mark.skipif(
    not hasattr(OPTIMIZERS, "MultiOptimizer"), reason="needs Keras 3.15"
)
def test_each_group_has_its_own_rate_and_length():
    weights, gradients = pulled(15)
    makers = partial(OPTIMIZERS.Adam, 1.0), partial(OPTIMIZERS.SGD, 3.0)
    first, second = (each() for each in makers)
    both = OPTIMIZERS.MultiOptimizer(lambda v: first if len(v.shape) == 2 else second)

    def run(optimizer, part):
        optimizer = Clipped(optimizer, clip_level=None, rate_cap="auto")
        return train(optimizer, weights[part], [g[part] for g in gradients], True)

    apart = run(makers[0](), slice(1)) + run(makers[1](), slice(1, 3))
    assert_close(run(both, slice(3)), apart)


@pytest.mark.parametrize("name", ["Adadelta", "Ftrl"])
def test_an_optimizer_whose_steps_are_unknown_is_refused(name):
    with pytest.raises(ValueError, match=f"It knows Adafactor, .* Received: {name} "):
        Clipped(inner(name, 1.0), rate_cap="auto")


@pytest.mark.parametrize("value", [0, -1.0, True, "on", float("inf")])
def test_a_bad_value_is_refused(value):
    with pytest.raises(ValueError, match=r'`rate_cap` must be .*"auto", or None'):
        ClipAdam(rate_cap=value)


@once
@pytest.mark.parametrize("name", [*reference.CLASSES, "Clipped"])
def test_a_rate_below_the_cap_changes_no_bit(name):
    def run(**options):
        rate = 0.01 if name in ("ClipAdam", "Clipped") else 1e-6
        first = OPTIMIZERS.AdamW(rate) if name == "Clipped" else rate
        return train(make(name, first, **options), *pulled(12))

    assert_close(run(rate_cap="auto"), run(), 0)


@only_on("tensorflow")
@pytest.mark.parametrize(
    "build",
    [
        partial(capped, "RAdaGradD"),
        partial(capped, "factored RAdaGradD"),
        lambda: Clipped(OPTIMIZERS.SGD(2.0), rate_cap="auto"),
    ],
)
def test_sparse_rows_give_the_dense_result(build):
    import tensorflow as tf

    rng = np.random.default_rng(0)
    rows = (tf.constant(rng.integers(8, size=3)) for _ in range(25))
    sparse = [
        [tf.IndexedSlices(tf.ones((3, 4)), each, tf.constant([100, 4]))]
        for each in rows
    ]
    dense = [[tf.convert_to_tensor(g)] for (g,) in sparse]
    table = [np.zeros((100, 4), "float32")]
    assert_close(train(build(), table, sparse, True), train(build(), table, dense))


def attention():
    x = keras.Input((2, 512))
    return keras.Model(x, layers.MultiHeadAttention(4, 32, name="layer")(x, x))


def alone(layer, *shape, rank=None):
    def build():
        model = keras.Sequential([keras.Input(shape), layer()])
        if rank:
            model.layers[0].enable_lora(rank)
        return model

    return build


@once
@pytest.mark.parametrize(
    ("build", "name", "fan_in", "fan_out"),
    [
        (attention, "query/kernel", 512, 128),
        (attention, "attention_output/kernel", 128, 512),
        (attention, "query/bias", 1, 128),
        (alone(lambda: layers.Conv2D(512, 4), 4, 4, 8), "kernel", 128, 512),
        (alone(lambda: layers.Conv2DTranspose(8, 4), 4, 4, 128), "kernel", 2048, 8),
        (alone(lambda: layers.DepthwiseConv2D(3), 4, 4, 512), "kernel", 9, 512),
        (alone(lambda: layers.SeparableConv1D(512, 3), 4, 128), "pointwise", 128, 512),
        (alone(lambda: layers.LSTM(128), 2, 8), "recurrent_kernel", 128, 512),
        (alone(lambda: layers.GRU(128), 2, 512), "/kernel", 512, 384),
        (alone(lambda: layers.EinsumDense("ab,cb->ac", 8), 512), "kernel", 512, 8),
        (alone(lambda: layers.Embedding(2048, 128), 2), "embeddings", 1, 1),
        (alone(lambda: layers.Dense(512), 512, rank=4), "lora_kernel_a", 512, 4),
        (alone(lambda: layers.Dense(512), 512, rank=4), "lora_kernel_b", 4, 512),
    ],
)
def test_the_first_step_shows_the_fans(build, name, fan_in, fan_out):
    model = build()
    model.compile(optimizer := ClipAdam(1.0, clip_level=None, rate_cap="auto"))
    variables = model.trainable_variables
    (variable,) = (v for v in variables if name in v.path)
    (before,) = values([variable])
    stepper(optimizer, variables)([np.ones(v.shape, "float32") for v in variables])
    expected = Cap(fan_in, fan_out).share(1.0, 1.0, before)
    np.testing.assert_allclose(before - values([variable])[0], expected, rtol=2e-3)


@once
def test_without_a_model_attention_is_still_capped_by_its_width():
    kernel = keras.Variable(np.zeros((128, 4, 32), "float32"), name="kernel")
    apply = stepper(ClipAdam(1.0, clip_level=None, rate_cap="auto"), [kernel])
    apply([np.ones(kernel.shape, "float32")])
    expected = Cap(128, 128).share(1.0, 1.0, 0.0)
    np.testing.assert_allclose(-values([kernel])[0], expected, rtol=1e-4)


@once
@pytest.mark.slow
def test_weights_that_must_grow_large_get_there():
    rng = np.random.default_rng(0)
    target, x = rng.normal(0, 100, (500, 1)), keras.Variable("zeros", (500, 1))
    apply = stepper(ClipAdam(WarmupLinearDecay(3.0, 600), rate_cap="auto"), [x])
    for _ in range(600):
        error = values([x])[0] - target
        apply([(error + rng.normal(size=(500, 1)) * 3 * error.std()).astype("float32")])
    assert reference.rms(values([x])[0] - target) < 10


@once
@pytest.mark.slow
def test_noise_that_inflates_the_weights_does_not_lift_the_cap():
    rng, x = np.random.default_rng(0), keras.Variable("zeros", (256,))
    apply = stepper(ClipSGD(1e4, rate_cap="auto"), [x])
    for _ in range(1500):
        apply([rng.normal(size=256).astype("float32")])
    # A random walk with steps of 1/64 ends near 0.6. A cap that followed the weights
    # would multiply that by more than 100.
    assert reference.rms(values([x])[0]) < 1.5
