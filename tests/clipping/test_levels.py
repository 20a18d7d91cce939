"""Levels that follow the gradient norm, against values worked out by hand."""

import math

import keras
import numpy as np
import pytest
from helpers import CLIP_CLASSES, assert_close, make, reference, stepper, train, values
from helpers.inner import Plain
from scipy import stats

from keras_clipada import Clipped, ClipSGD, QuantileClipLevel

LEVELS = {"quantile": QuantileClipLevel(0.7, 1.5), "auto": "auto"}
each_level = pytest.mark.parametrize("level", LEVELS.values(), ids=LEVELS)
each_mode = pytest.mark.parametrize("mode", ["global", "variable"])


def probe(level, mode):
    """Return an optimizer whose step is the clipped gradient, however long."""
    return Clipped(Plain(1.0), clip_level=level, clip_mode=mode)


def clipped(level, gradients, mode="global"):
    """Return what clipping makes of each gradient, for each variable."""
    return moves(probe(level, mode), gradients)


def moves(optimizer, gradients):
    variables = [keras.Variable(np.zeros_like(g, "float32")) for g in gradients[0]]
    step = stepper(optimizer, variables, True)
    path = [values(variables)]
    for gradient in gradients:
        step([np.asarray(g, "float32") for g in gradient])
        path.append(values(variables))
    return [-np.diff(each, axis=0) for each in zip(*path, strict=True)]


def of_one_number(level, numbers):
    return clipped(level, [[n] for n in numbers])[0]


def test_a_quantile_starts_from_the_smallest_of_three_and_moves_as_documented():
    fifth = 2 * math.exp(0.75 / math.sqrt(4))
    seventh = fifth * math.exp(0.75 / math.sqrt(5) - 0.25 / math.sqrt(6))
    actual = of_one_number(QuantileClipLevel(0.75, 3), [1e30, 2, 50, 50, 50, 1, 50])
    assert_close([actual], [[0, 0, 3 * 2, 3 * 2, 3 * fifth, 1, 3 * seventh]])


@pytest.mark.parametrize("quantile", [0.2, 0.9])
def test_the_level_settles_at_the_quantile(quantile):
    norms = np.random.default_rng(0).lognormal(size=800)
    steps = of_one_number(QuantileClipLevel(quantile), norms)
    levels = steps[200:][steps[200:] < 0.999 * norms[200:]]
    assert np.median(levels) == pytest.approx(stats.lognorm(1).ppf(quantile), rel=0.15)
    assert len(levels) / 600 == pytest.approx(1 - quantile, abs=0.03)


@each_level
def test_zero_norms_are_ignored(level):
    norms = [3.0, 1.0, 4.0, 1.5, 9.0, 2.0]
    with_zeros = of_one_number(level, [n for norm in norms for n in (0.0, norm)])
    assert_close([with_zeros[1::2], with_zeros[::2]], [of_one_number(level, norms), 0])


@each_level
def test_a_skipped_update_leaves_the_level_alone(level):
    norms = [3.0, 1.0, 4.0, 1.5, 9.0, 2.0]
    with_nan = of_one_number(level, [n for norm in norms for n in (np.nan, norm)])
    assert_close([with_nan[1::2]], [of_one_number(level, norms)])


@each_mode
def test_rescaling_the_loss_rescales_a_quantile(mode):
    rng = np.random.default_rng(0)
    gradients = [[rng.pareto(2, (7, 9)), rng.normal(size=3)] for _ in range(60)]
    level = LEVELS["quantile"]
    plain = clipped(level, gradients, mode)
    for scale in (2.0**-20, 2.0**80):
        optimizer = ClipSGD(2**-10 / scale, clip_level=level, clip_mode=mode)
        scaled = moves(optimizer, [[g * scale for g in gs] for gs in gradients])
        assert_close([c * 2**10 for c in scaled], plain, 1e-4)


@each_mode
def test_rescaling_a_loss_whose_norms_are_far_above_one_rescales_auto(mode):
    rng = np.random.default_rng(0)
    gradients = [[rng.pareto(2, (7, 9)), rng.normal(size=3)] for _ in range(60)]

    def steps(scale):
        optimizer = ClipSGD(2**-10 / scale, clip_level="auto", clip_mode=mode)
        scaled = moves(optimizer, [[g * scale for g in gs] for gs in gradients])
        return [c[2:] * 2**10 for c in scaled]  # The first two are at level 1.

    assert_close(steps(2.0**80), steps(2.0**10), 1e-4)


@each_level
def test_each_variable_has_a_level_of_its_own(level):
    rng = np.random.default_rng(0)
    gradients = [[rng.pareto(2, 5), 1e3 * rng.normal(size=40)] for _ in range(40)]
    alone = [clipped(level, [[gs[i]] for gs in gradients])[0] for i in range(2)]
    assert_close(clipped(level, gradients, "variable"), alone, 1e-3)


@pytest.mark.parametrize("name", CLIP_CLASSES)
def test_the_size_of_a_first_step_spike_leaves_no_trace(name):
    def after(spike):
        gradients = [[[spike, 0.0]], *[[[1.0, -2.0]]] * 4]
        return train(make(name, 0.1, clip_level="auto"), [[0.0, 0.0]], gradients)

    assert_close(after(1e30), after(10.0), 0)
    assert after(1e30)[0][1] > 0


def auto_levels(spikes, between=None):
    """Return the level at every tenth gradient, as a multiple of the usual norm.

    Those gradients are `spikes`, in turn, times a vector of ones. The others are random
    signs, or else `between` in turn times that vector.
    """
    gradients = np.random.default_rng(0).choice([-1.0, 1.0], size=(600, 2, 50))
    if between is not None:
        gradients[:] = np.resize(between, 600)[:, None, None]
    gradients[9::10] = np.resize(spikes, 60)[:, None, None]
    steps = clipped("auto", [list(g) for g in gradients])
    return np.abs(steps[0][9::10, 0])


def test_auto_stays_at_a_third_of_the_median_while_the_cut_off_parts_cancel():
    np.testing.assert_allclose(auto_levels([100, -100])[5:], 1 / 3, rtol=0.15)


def test_auto_rises_while_the_cut_off_parts_point_one_way():
    levels = auto_levels([3.9])
    assert levels[50] / levels[25] == pytest.approx(math.exp(0.004 * 250), rel=0.1)


def test_auto_stops_short_of_batches_that_lie_beyond_a_gap():
    assert auto_levels([100]).max() < 1.25 / 3


def test_auto_does_not_rise_while_each_step_undoes_the_last():
    assert auto_levels([3.9], between=[-1, 1]).max() < 1.25 / 3


@each_mode
def test_the_state_of_auto_does_not_grow_with_the_variables(mode):
    def numbers(size):
        optimizer = ClipSGD(clip_level="auto", clip_mode=mode)
        optimizer.build([keras.Variable(np.zeros(size, "float32")) for _ in range(2)])
        return sum(math.prod(v.shape) for v in optimizer.variables)

    assert numbers(100_000) == numbers(1) < 100


@each_mode
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_auto_takes_many_variables_and_missing_gradients(mode):
    weights = [np.zeros((i % 3, 2)) for i in range(39)] + [0.0]
    gradient = [
        None if i == 1 else np.ones_like(w, "float32") for i, w in enumerate(weights)
    ]
    after = train(probe("auto", mode), weights, [gradient] * 4)
    # Two steps are at level 1, and two at a third of the norm, if that is more.
    present = [g for g in gradient if g is not None]
    firsts = zip(present, reference.clip(present, 1, mode), strict=True)
    sums = iter(-2 * (first + np.maximum(first, g / 3)) for g, first in firsts)
    assert_close(after, [0 if g is None else next(sums) for g in gradient])
