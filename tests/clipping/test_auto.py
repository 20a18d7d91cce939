"""What "auto" does to each kind of update rule, and how it takes a shock."""

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    make,
    once,
    reference,
    reference_auto,
    stepper,
    train,
    values,
)
from helpers.inner import Plain, groups, needs_groups

from keras_clipada import ClipAdam, Clipped, ClipSGD

pytestmark = pytest.mark.usefixtures("either_path")

Adam, SGD = keras.optimizers.Adam, keras.optimizers.SGD
each_mode = pytest.mark.parametrize("mode", ["global", "variable"])
START = [np.zeros((2, 3)), np.zeros(4)]


def eventful():
    """Return gradients with a phase for each part of the rule.

    They are skewed and sink, jump down and up, get corrupt batches, and then overshoot.
    """
    rng = np.random.default_rng(0)
    scales = [*np.geomspace(1e5, 1e4, 80), *[0.02] * 20, *[30.0] * 220]
    scales[0], scales[90], scales[120] = 1e-6, 1e12, 1e-9
    scales[140:200:4] = [1e4] * 15
    scales[200::2] = [-200.0] * 60
    return [
        [(scale * (rng.pareto(2, w.shape) - 0.1)).astype("float32") for w in START]
        for scale in scales
    ]


def path(optimizer, gradients, start=START):
    """Return the flattened weights before the first step, and after each."""
    variables = [keras.Variable(np.array(w, "float32")) for w in start]
    step, weights = stepper(optimizer, variables, compiled=True), [values(variables)]
    for gradient in gradients:
        step([np.asarray(g, "float32") for g in gradient])
        weights.append(values(variables))
    return np.array([np.concatenate([w.ravel() for w in each]) for each in weights])


def lengths(optimizer, numbers, start=0.0):
    """Return the length of each step, for gradients of one number."""
    return np.abs(np.diff(path(optimizer, [[[n]] for n in numbers], [[start]])[:, 0]))


def levels(norms):
    """Return the level of `ClipAdam` at each step, for random directions."""
    optimizer, rng = ClipAdam(clip_level="auto"), np.random.default_rng(0)
    step = stepper(optimizer, [keras.Variable(np.zeros(50, "float32"))], compiled=True)
    (level,) = [v for v in optimizer.variables if v.name == "clip_level"]
    found = []
    for norm in norms:
        step([(norm * rng.choice([-1, 1], 50) / 50**0.5).astype("float32")])
        found.append(float(level.numpy()))
    return np.array(found)


@pytest.mark.parametrize(
    ("name", "mode", "b0"),
    [
        ("ClipAdam", None, 0.0),
        ("ClipAdam", "variable", 0.0),
        ("ClipAdam", "global", 0.0),
        ("ClipRAdaGradD", None, 1.0),
        ("ClipAdaGrad", "variable", 50.0),
    ],
)
def test_our_classes_follow_the_transcription(name, mode, b0):
    modes = {"clip_mode": mode} if mode else {}
    optimizer = make(name, 0.01, clip_level="auto", b0=b0, epsilon=0.01, **modes)
    config = optimizer.get_config()
    names = "eta", "b0", "accumulator_mode", "beta_1", "beta_2", "bias_correction"
    rule = {key: config[key] for key in names if key in config}
    given, gains = reference_auto.handed_on(eventful(), mode or "global", max(b0, 1))
    rule["epsilon"] = 0.01 if b0 else lambda t: 0.01 * gains[t]
    assert_close(
        train(optimizer, START, eventful(), compiled=True),
        reference.run(name, START, given, learning_rate=0.01, **rule),
        1e-4,
    )


@each_mode
@pytest.mark.parametrize(
    ("inner", "ceiling"), [(Adam, 1), (keras.optimizers.Lion, 1), (Plain, None)]
)
def test_a_wrapped_optimizer_follows_the_transcription(inner, ceiling, mode):
    wrapped = Clipped(inner(0.01), clip_level="auto", clip_mode=mode)
    given, _ = reference_auto.handed_on(eventful(), mode, ceiling)
    np.testing.assert_allclose(
        path(wrapped, eventful()), path(inner(0.01), given), rtol=1e-3, atol=1e-4
    )


@once
@pytest.mark.parametrize("before", [1e4, 1e9])
@pytest.mark.parametrize("change", [1e-3, 1e3])
def test_the_level_follows_a_thousandfold_change_within_50_steps(before, change):
    noise = np.random.default_rng(1).lognormal(0, 0.5, 400)
    scales = before * np.repeat([1, change], [300, 100])
    ratios = (levels(scales * noise) / (scales / 3))[349:]
    assert ratios.min() > 0.5
    assert ratios.max() < 2


@once
@pytest.mark.parametrize("size", [1e-12, 1e-3, 0.1])
def test_the_level_is_never_below_one(size):
    norms = np.repeat([100, size], 40) * np.random.default_rng(1).lognormal(0, 0.5, 80)
    found = levels(norms)
    assert found.min() >= 1
    assert found[-30:] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("mode", [None, "variable"])
def test_it_is_keras_level_of_one_while_the_usual_norm_is_below_that(mode):
    rng = np.random.default_rng(0)
    gradients = [
        [rng.normal(size=w.shape) * (50 if t % 9 == 4 else 0.01) for w in START]
        for t in range(40)
    ]
    ours = ClipAdam(0.01, clip_level="auto", **({"clip_mode": mode} if mode else {}))
    theirs = Adam(0.01, **{"clipnorm" if mode else "global_clipnorm": 1})
    assert_close(path(ours, gradients), path(theirs, gradients))


@once
@pytest.mark.parametrize("given", [{}, {"clip_mode": "variable"}], ids=str)
def test_the_mode_is_global_unless_one_is_given_and_a_config_keeps_that(given):
    optimizer = ClipAdam(clip_level="auto", **given)
    copy = ClipAdam.from_config(optimizer.get_config())
    assert optimizer.clip_mode == copy.clip_mode == given.get("clip_mode", "global")
    for each in (optimizer, copy):
        each.build([keras.Variable(w) for w in START])
    assert [v.shape for v in copy.variables] == [v.shape for v in optimizer.variables]


@once
def test_a_variable_whose_square_underflows_gets_no_huge_step():
    moved = path(ClipAdam(0.01, clip_level="auto"), [[[1e22], [1]]] * 9, [[0], [0]])
    assert np.abs(np.diff(moved, axis=0)).max() < 0.0101


@once
@pytest.mark.parametrize("odd", [1e-15, 1e-6, 1e3, 3e38])
@pytest.mark.parametrize("step", [0, 1, 2, 3, 4, 5, 40])
def test_one_odd_norm_moves_the_level_by_less_than_a_factor_of_two(odd, step):
    norms = 5 * np.random.default_rng(1).lognormal(0, 0.2, 60)
    spoiled = np.where(np.arange(60) == step, odd, norms)
    ratios = levels(spoiled)[2:] / levels(norms)[2:]
    assert ratios.min() > 0.5
    assert ratios.max() < 2


@pytest.mark.parametrize("size", [1e6, 1e30])
@pytest.mark.parametrize("wrap", [False, True])
def test_adam_moves_on_after_a_phase_of_huge_gradients(wrap, size):
    optimizer = (
        Clipped(Adam(0.01), clip_level="auto")
        if wrap
        else ClipAdam(0.01, clip_level="auto")
    )
    # Under a steady gradient, Adam steps by its rate.
    steps = lengths(optimizer, [size] * 50 + [2.0] * 50)
    assert steps[-1] == pytest.approx(0.01, rel=0.2)


def test_an_optimizer_that_has_trained_keeps_its_pace_when_it_is_wrapped():
    inner, x = Adam(0.01), keras.Variable([0.0])
    for optimizer in (lambda: inner, lambda: Clipped(inner, clip_level="auto")):
        step = stepper(optimizer(), [x], compiled=True)
        for _ in range(60):
            (before,) = values([x])
            step([[500.0]])
    assert before - values([x])[0] == pytest.approx(0.01, rel=0.1)


SGDS = {
    "ours": lambda rate: ClipSGD(rate, clip_level="auto"),
    "wrapped": lambda rate: Clipped(SGD(rate), clip_level="auto"),
}
each_sgd = pytest.mark.parametrize("sgd", SGDS.values(), ids=SGDS)


@each_sgd
@pytest.mark.parametrize("size", [1e-4, 100.0])
def test_sgd_steps_by_its_rate_times_the_gradient(sgd, size):
    # The last two are below the level, which starts at a third of `size` or at 1.
    steps = lengths(sgd(1e-3), [size, size, size, size / 4, size / 8])
    assert steps[3:] / size == pytest.approx([1e-3 / 4, 1e-3 / 8], rel=1e-4)


@each_sgd
@pytest.mark.parametrize(
    ("rate", "weight", "longest"),
    [(0.1, 0.0, 0.15), (0.1, 200.0, 4.0), (3.0, 0.0, 3.0)],
)
def test_a_step_of_sgd_is_bounded(sgd, rate, weight, longest):
    # The first two steps, at level 1, cancel.
    steps = lengths(sgd(rate), [1e9, -1e9, 1e9], weight)
    assert steps[2] == pytest.approx(longest, rel=1e-5)


@once
def test_the_bound_of_each_variable_comes_from_its_own_weights():
    optimizer = ClipSGD(0.1, clip_level="auto", clip_mode="variable")
    after = train(optimizer, [[200.0], [0.0]], [[[g], [g]] for g in (1e9, -1e9, 1e9)])
    assert_close(after, [196, -0.15])


@once
@needs_groups
def test_the_bound_allows_for_momentum_and_for_sgd_in_one_group():
    inner = groups(Adam(), {"kernel": SGD(0.01, momentum=0.9)})
    variables = [keras.Variable([0.0], name=name) for name in ("kernel", "bias")]
    step = stepper(Clipped(inner, clip_level="auto"), variables)
    for gradient in (1e9, -0.9, 1e9):
        (before,) = values(variables[:1])
        step([[gradient], [0.0]])
    # The second step stops the first. Momentum will make ten times this of the third.
    assert_close(values(variables[:1]), [before - 0.015])
