"""`Clipped(X)` is plain `X`, fed with clipped gradients and without the bad steps."""

import keras
import numpy as np
import pytest
from helpers import assert_close, count, problem, reference, stepper, train, values
from helpers.inner import INNER, OF_KERAS, groups, needs_groups
from helpers.reference import MODES

from keras_clipada import ClipAdam, Clipped, ClipSGD, QuantileClipLevel

SGD, Adam = keras.optimizers.SGD, keras.optimizers.Adam
NAMES = ["kernel", "bias", "scale"]


def variables_of(weights):
    return [keras.Variable(w, name=n) for w, n in zip(weights, NAMES, strict=False)]


def state_after(optimizer, inner, weights, gradients, compiled=False):
    variables = variables_of(weights)
    step = stepper(optimizer, variables, compiled)
    for gradient in gradients:
        step([np.asarray(g, "float32") for g in gradient])
    return values(variables + inner.variables)


def spoil(gradient, bad):
    spoiled = [g.copy() for g in gradient]
    spoiled[1][2] = bad
    return spoiled


def test_no_optimizer_of_keras_is_missed():
    assert set(OF_KERAS) >= {"SGD", "Adam", "Nadam", "Lion", "Lamb", "Muon", "Ftrl"}


@pytest.mark.parametrize(
    ("name", "mode"), [(name, mode) for name in INNER for mode in MODES]
)
def test_equals_the_plain_optimizer_on_gradients_clipped_in_numpy(name, mode):
    weights, good = problem()
    good[4][0][0, 0] = 2e19
    given = [spoil(good[0], np.nan), *good[:3], spoil(good[1], np.inf), *good[3:]]
    inner, plain = (INNER[name](0.05, weight_decay=0.1) for _ in range(2))
    optimizer = Clipped(inner, clip_level=0.8, clip_mode=mode)
    clipped = [reference.clip(g, 0.8, mode) for g in good]
    assert_close(
        state_after(optimizer, inner, weights, given, compiled=True),
        state_after(plain, plain, weights, clipped, compiled=True),
    )
    assert (count(optimizer.skipped_steps), count(optimizer.iterations)) == (2, 6)


@pytest.mark.parametrize("name", INNER)
def test_the_mean_of_a_window_is_clipped_once_and_a_bad_window_is_dropped(name):
    weights, good = problem(steps=9)
    given = [*good[:3], good[0], spoil(good[1], np.nan), good[2], *good[3:]]
    inner, plain = INNER[name](0.05, gradient_accumulation_steps=3), INNER[name](0.05)
    optimizer = Clipped(inner, clip_level=0.8)
    means = [
        [np.mean(each, axis=0) for each in zip(*good[i : i + 3], strict=True)]
        for i in (0, 3, 6)
    ]
    clipped = [reference.clip(g, 0.8, "global") for g in means]
    assert_close(
        state_after(optimizer, inner, weights, given, compiled=True)[:3],
        state_after(plain, plain, weights, clipped)[:3],
    )
    assert (count(optimizer.skipped_steps), count(optimizer.clipped_steps)) == (1, 3)


def test_huge_micro_batches_are_clipped_unless_keras_sum_of_them_overflows():
    optimizer = Clipped(SGD(1.0, gradient_accumulation_steps=3))
    gradients = [[[3e38]]] * 3 + [[[1e38]]] * 3
    assert_close(train(optimizer, [[0.0]], gradients, compiled=True), [-1])
    assert count(optimizer.skipped_steps) == 1


@needs_groups
@pytest.mark.parametrize("compiled", [False, True])
def test_groups_share_one_norm_and_one_decision_to_skip(compiled):
    inner = groups(SGD(1.0), {"kernel": SGD(1.0)})
    gradients = [[[30.0], [40.0]], [[np.nan], [0.5]], [[0.5], [np.nan]]]
    state = state_after(Clipped(inner), inner, [[0.0], [0.0]], gradients, compiled)
    assert_close(state[:2], [-0.6, -0.8])
    assert [count(group.iterations) for group in inner.optimizers] == [1, 1]


@pytest.mark.parametrize("level", ["auto", QuantileClipLevel(0.7, 1.5)], ids=str)
def test_an_automatic_level_clips_as_it_does_in_our_own_classes(level):
    weights, gradients = problem(steps=12)
    assert_close(
        train(Clipped(SGD(0.1), clip_level=level), weights, gradients, compiled=True),
        train(ClipSGD(0.1, clip_level=level), weights, gradients),
    )


@pytest.mark.parametrize("batches", [4, 5])
def test_a_trained_optimizer_keeps_its_state_even_inside_a_window(batches):
    weights, gradients = problem(steps=8)
    inner, variables = Adam(0.05, gradient_accumulation_steps=2), variables_of(weights)
    step = stepper(inner, variables)
    for gradient in gradients[:batches]:
        step(gradient)
    step = stepper(Clipped(inner, clip_level=0.8), variables, compiled=True)
    for gradient in gradients[batches:]:
        step(gradient)
    means = [
        [(a + b) / 2 for a, b in zip(*gradients[i : i + 2], strict=True)]
        for i in (0, 2, 4, 6)
    ]
    means[2:] = [reference.clip(g, 0.8, "global") for g in means[2:]]
    plain = Adam(0.05)
    assert_close(values(variables), state_after(plain, plain, weights, means)[:3])


def test_a_skipped_update_leaves_all_of_the_inner_optimizer_as_it_was():
    weights, gradients = problem()
    schedule = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.8)
    inner = Adam(schedule, weight_decay=0.1, use_ema=True)
    variables = variables_of(weights)
    step = stepper(Clipped(inner), variables, compiled=True)
    step(gradients[0])
    before = values(variables + inner.variables)
    step(spoil(gradients[1], np.nan))
    assert_close(values(variables + inner.variables), before, 0)


def test_without_a_level_only_what_would_overflow_is_skipped():
    optimizer = Clipped(SGD(1.0), clip_level=None)
    assert_close(train(optimizer, [[0.0]], [[[50.0]], [[2e19]]]), [-50])
    assert (count(optimizer.clipped_steps), count(optimizer.skipped_steps)) == (0, 1)


def test_without_skipping_a_nan_reaches_the_weights():
    optimizer = Clipped(SGD(), skip_nonfinite=False)
    assert np.isnan(train(optimizer, [[1.0]], [[[np.nan]]])[0])


@pytest.mark.parametrize("compiled", [False, True])
def test_one_global_norm_covers_float16_and_float32(compiled):
    gradient = [np.array([300], "float16"), np.array([400], "float32")]
    optimizer, dtypes = Clipped(SGD(5.0)), ["float16", "float32"]
    actual = train(optimizer, [[0.0], [0.0]], [gradient], compiled, dtypes)
    assert_close(actual, [-3, -4])


@pytest.mark.parametrize("window", [None, 2])
def test_a_variable_that_its_gradient_overwrites_is_neither_clipped_nor_counted(window):
    scale, x = keras.Variable([0.0]), keras.Variable([0.0])
    scale.overwrite_with_gradient = True
    inner = SGD(1.0, loss_scale_factor=4.0, gradient_accumulation_steps=window)
    step = stepper(Clipped(inner), [scale, x], compiled=True)
    step([[99.0], [2.0]])
    step([[7.0], [2.0]])
    assert_close(values([scale, x]), [99, -0.5] if window else [7, -1])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_some_of_the_variables_can_be_updated_alone():
    variables, optimizer = variables_of([[0.0], [0.0]]), Clipped(SGD(1.0))
    stepper(optimizer, variables)([None, [5.0]])
    optimizer.apply_gradients([(keras.ops.array([0.5]), variables[0])])
    assert_close(values(variables), [-0.5, -1])


def test_a_step_follows_a_changed_option_of_the_inner_optimizer():
    x, inner = keras.Variable([1.0]), SGD(1.0)
    optimizer = Clipped(inner, jit_compile=True)
    step = stepper(optimizer, [x])
    step([[0.0]])
    inner.weight_decay = 0.5
    step([[0.0]])
    optimizer.learning_rate = 0.5
    step([[0.0]])
    assert_close(values([x]), [0.5 * 0.75])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_subclass_that_overrides_apply_is_given_the_clipped_gradients(compiled):
    class Cubing(SGD):
        def apply(self, grads, trainable_variables=None):
            super().apply([g * g * g for g in grads], trainable_variables)

    actual = train(Clipped(Cubing(1.0)), [[0.0, 0.0]], [[[30.0, 40.0]]], compiled)
    assert_close(actual, [[-(0.6**3), -(0.8**3)]])


def test_gradients_are_left_as_they_were():
    gradient = keras.ops.convert_to_tensor([30.0, 40.0])
    for optimizer in (Clipped(Adam()), Clipped(Adam(), clipvalue=1)):
        train(optimizer, [[0.0, 0.0]], [[gradient]])
    assert_close(values([gradient]), [[30, 40]])


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Clipped("adam"), "an instance of a Keras 3 optimizer"),
        (lambda: Clipped(Adam), "an instance of a Keras 3 optimizer"),
        (lambda: Clipped(Adam(clipnorm=1.0)), "Give `clipnorm` to `Clipped`"),
        (lambda: Clipped(Adam(clipvalue=1.0)), "clipped twice"),
        (lambda: Clipped(Adam(global_clipnorm=1.0)), "global_clipnorm=1.0"),
        (lambda: Clipped(ClipAdam()), "Received: ClipAdam"),
        (lambda: Clipped(Clipped(Adam())), "Received: Clipped"),
        (
            lambda: Clipped(keras.optimizers.LossScaleOptimizer(Adam())),
            "never see an overflow",
        ),
        (lambda: Clipped(Adam(), weight_decay=0.1), "set on `inner_optimizer`"),
        (lambda: Clipped(Adam(), clip_level=1.0, clipnorm=2.0), "either with"),
        *[
            (lambda level=level: Clipped(Adam(), clip_level=level), "`clip_level`")
            for level in (-1, 0, np.nan)
        ],
        pytest.param(
            lambda: Clipped(groups(Adam(), {"a": SGD(clipnorm=1.0)})),
            "SGD with clipnorm",
            marks=needs_groups,
        ),
        pytest.param(
            lambda: Clipped(groups(Adam(), {"a": SGD(gradient_accumulation_steps=2)})),
            "Received: 2 and None",
            marks=needs_groups,
        ),
    ],
)
def test_what_cannot_be_wrapped_is_refused_with_the_reason(build, reason):
    with pytest.raises(ValueError, match=reason):
        build()


def test_a_wrong_call_of_apply_is_named():
    x, gradient, optimizer = keras.Variable(0.0), keras.ops.array(1.0), Clipped(SGD())
    with pytest.raises(ValueError, match="until the optimizer is built"):
        optimizer.apply([gradient])
    with pytest.raises(ValueError, match="Received: 2 gradients"):
        optimizer.apply([gradient, gradient], [x])
    with pytest.raises(ValueError, match="No gradients"):
        optimizer.apply([None], [x])
    optimizer.apply([gradient], [x])
    with pytest.raises(ValueError, match="Unknown variable"):
        optimizer.apply([gradient], [keras.Variable(0.0)])
