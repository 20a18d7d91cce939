"""Spikes are clipped, and non-finite gradients are skipped."""

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    count,
    fit,
    make,
    problem,
    reference,
    small_data,
    small_model,
    stepper,
    train,
    values,
)
from helpers.reference import CLASSES, MODES

from keras_clipada import AdaGrad, ClipAdaGrad, ClipAdam, ClipSGD

pytestmark = pytest.mark.usefixtures("either_path")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_finite_gradient_of_any_size_is_clipped_in_its_direction(mode, compiled):
    variables = [keras.Variable(np.zeros(n, "float32")) for n in (64, 2, ())]
    optimizer = ClipSGD(1, clip_mode=mode)
    step = stepper(optimizer, variables, compiled)
    for size in (1e18, 2e19, 1e30, 3e38):
        gradient = [np.linspace(-size, size, 64, dtype="float32"), [3.0, 4.0], size]
        for variable in variables:
            variable.assign(np.zeros(tuple(variable.shape)))
        step(gradient)
        assert_close(values(variables), [-c for c in reference.clip(gradient, 1, mode)])
    assert (count(optimizer.clipped_steps), count(optimizer.skipped_steps)) == (4, 0)


@pytest.mark.parametrize("accumulator_mode", MODES)
def test_a_spike_enters_the_accumulator_at_its_clipped_size(accumulator_mode):
    weights, gradients = problem()
    gradients[1][0][0, 0] = 3e38
    chosen = {"learning_rate": 0.1, "clip_level": 1.0, "b0": 0.5}
    chosen["accumulator_mode"] = accumulator_mode
    actual = train(ClipAdaGrad(**chosen), weights, gradients, compiled=True)
    assert_close(actual, reference.run("ClipAdaGrad", weights, gradients, **chosen))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in CLASSES],
        ("ClipAdam", {"clip_mode": "coordinate"}),
        ("ClipAdam", {"clip_level": "auto"}),
        ("ClipRAdaGradD", {"clip_level": "auto"}),
    ],
)
def test_a_non_finite_gradient_is_as_if_it_never_came(name, options):
    weights, gradients = problem()
    spoiled = list(gradients)
    for position, bad in ((0, np.nan), (3, np.inf), (6, -np.inf)):
        spoiled.insert(position, [g.copy() for g in gradients[0]])
        spoiled[position][1][2] = bad
    optimizer = make(name, weight_decay=0.1, **options)
    actual = train(optimizer, weights, spoiled, compiled=True)
    assert_close(
        actual, train(make(name, weight_decay=0.1, **options), weights, gradients)
    )
    assert (count(optimizer.skipped_steps), count(optimizer.iterations)) == (3, 9)


@pytest.mark.parametrize(
    "build",
    [AdaGrad, lambda: ClipAdam(clip_level=None), lambda: ClipAdam(clip_level=1e30)],
)
def test_a_square_that_would_overflow_is_skipped(build):
    optimizer = build()
    assert train(optimizer, [[1.0]], [[[2e19]]])[0] == 1.0
    assert count(optimizer.skipped_steps) == 1


def test_without_skipping_a_nan_reaches_the_weights():
    optimizer = ClipAdam(skip_nonfinite=False)
    assert np.isnan(train(optimizer, [[1.0]], [[[np.nan]]])[0])
    assert count(optimizer.skipped_steps) == 0


@pytest.mark.parametrize("compiled", [False, True])
def test_bad_micro_batches_drop_their_window_and_count_once(compiled):
    optimizer = ClipSGD(1, gradient_accumulation_steps=3)
    gradients = [[[g]] for g in (np.nan, np.inf, 0.5, 0.1, 0.2, 0.3)]
    assert_close(train(optimizer, [[0.0]], gradients, compiled), [-0.2])
    assert count(optimizer.skipped_steps) == 1


def test_huge_micro_batches_do_not_overflow_their_sum():
    optimizer = ClipSGD(1, gradient_accumulation_steps=2)
    assert_close(train(optimizer, [[0.0]], [[[3e38]]] * 2, compiled=True), [-1])


def test_schedules_averages_and_constraints_go_on_over_a_skip():
    class AddTen(keras.constraints.Constraint):
        def __call__(self, value):
            return value + 10

    x = keras.Variable([0.0])
    x.constraint = AddTen()
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([0], [100.0, 1.0])
    optimizer = ClipSGD(schedule, use_ema=True, ema_momentum=0.5)
    step = stepper(optimizer, [x])
    step([[np.nan]])
    step([[0.5]])
    assert_close(values([x]), [19.5])
    with pytest.warns(RuntimeWarning):
        optimizer.finalize_variable_values([x])
    assert_close(values([x]), [(0 + 9.5) / 2])


@pytest.mark.parametrize(
    ("mode", "clipped"), [("global", 2), ("variable", 1), ("coordinate", 0)]
)
def test_state_reports_the_last_norm_and_the_clipped_updates(mode, clipped):
    optimizer = ClipSGD(clip_mode=mode)
    gradients = [[[0.9, 0.0], [0.9]], [[0.9, 0.9], [0.0]], [[0.3, 0.0], [0.4]]]
    train(optimizer, [[0.0, 0.0], [0.0]], gradients, compiled=True)
    assert count(optimizer.clipped_steps) == clipped
    assert_close(values([optimizer.grad_norm]), [0.5])


def test_fit_warns_of_skipped_updates_once():
    x, y = small_data()
    y[20] = np.nan
    model = small_model(ClipAdam())
    with pytest.warns(RuntimeWarning, match="skipped 2 update"):
        fit(model, (x, y), epochs=2)
    fit(model)  # A second warning would be an error.
    assert all(np.isfinite(w).all() for w in model.get_weights())
