"""Skipping finite spikes."""

import keras
import numpy as np
import pytest
from helpers import (
    KINDS,
    assert_close,
    count,
    fit,
    once,
    problem,
    reloaded,
    sgd,
    small_data,
    small_model,
    train,
    values,
)

from keras_clipada import (
    ClipAdam,
    ClipMonitor,
    Clipped,
    QuantileClipLevel,
    RelativeClipLevel,
)

pytestmark = pytest.mark.usefixtures("either_path")

ADAMS = {
    "own": lambda **options: ClipAdam(0.1, weight_decay=0.1, **options),
    "wrapped": lambda **options: Clipped(keras.optimizers.AdamW(0.1), **options),
}


def of_norms(norms):
    return [[np.float32(norm) * np.array([0.6, 0.8], "float32")] for norm in norms]


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_with_a_spike_is_the_run_without_that_batch(kind):
    weights, gradients = problem()
    spike = [1000 * g for g in gradients[1]]
    skipping, plain = ADAMS[kind](skip_above=50), ADAMS[kind]()
    with_spike = [*gradients[:3], spike, *gradients[3:]]
    assert_close(
        train(skipping, weights, with_spike, compiled=True),
        train(plain, weights, gradients),
    )
    assert count(skipping.skipped_steps) == 1


@pytest.mark.parametrize(
    ("level", "mode", "threshold"),
    [
        (2.0, "global", 6),
        (2.0, "variable", 6 * 2**0.5),
        (2.0, "unit", 6 * 4**0.5),
        (2.0, "coordinate", 6 * 9**0.5),
        (keras.optimizers.schedules.PolynomialDecay(2.0, 1, 2.0), "global", 6),
        # The weights have a norm of 3.
        *[(RelativeClipLevel(2), m, 18) for m in ("global", "unit", "coordinate")],
    ],
)
def test_the_threshold_is_on_the_largest_norm_that_clipping_leaves(
    level, mode, threshold
):
    weights = [np.ones((2, 3), "float32"), np.ones(3, "float32")]
    for share, skips in [(0.99, 0), (1.01, 1)]:
        optimizer = sgd("own", clip_level=level, clip_mode=mode, skip_above=3)
        gradient = np.array([0, 0, share * threshold], "float32")
        train(optimizer, weights, [[0 * weights[0], gradient]])
        assert count(optimizer.skipped_steps) == skips


@once
@pytest.mark.parametrize("kind", KINDS)
def test_under_accumulation_the_mean_of_a_window_is_judged(kind):
    optimizer = sgd(kind, skip_above=10, gradient_accumulation_steps=2)
    gradients = of_norms([15, 1, 30, 1, 0.5, 0.5])
    assert_close(train(optimizer, [[0.0, 0.0]], gradients), [[-0.9, -1.2]])
    assert count(optimizer.skipped_steps) == 1


@pytest.mark.parametrize(
    ("kind", "level"),
    [(kind, lv) for kind in KINDS for lv in ("auto", QuantileClipLevel(0.5))],
)
def test_a_tracked_level_skips_a_spike_but_learns_a_lasting_rise(kind, level):
    def skips(norms):
        optimizer = ADAMS[kind](clip_level=level, skip_above=5)
        train(optimizer, [[0.0, 0.0]], of_norms(norms), compiled=True)
        return count(optimizer.skipped_steps)

    assert skips([1e3] * 20 + [1e6] + [1e3] * 5) == 1
    assert 1 < skips([1] * 20 + [50] * 150) < 100


@once
def test_skipped_spikes_do_not_raise_an_automatic_level_until_they_get_in():
    gradients = np.random.default_rng(0).normal(size=(600, 1, 8)).astype("float32")
    gradients[9::10] = 20
    optimizer = ClipAdam(clip_level="auto", skip_above=5)
    train(optimizer, [np.zeros(8)], gradients)
    assert count(optimizer.skipped_steps) == 60


@once
def test_spikes_are_skipped_without_skip_nonfinite():
    optimizer = sgd("own", skip_above=2, skip_nonfinite=False)
    assert_close(train(optimizer, [[0.0, 0.0]], of_norms([3, 1])), [[-0.6, -0.8]])


@once
@pytest.mark.parametrize("kind", KINDS)
def test_fit_reports_the_spike_and_a_saved_model_goes_on_skipping(tmp_path, kind):
    x, y = small_data()
    y[20] = 1e6
    model, monitor = small_model(ADAMS[kind](skip_above=100)), ClipMonitor()
    with pytest.warns(RuntimeWarning, match="has skipped.*skip_above"):
        history = fit(model, (x, y), callbacks=[monitor]).history
    assert history["skipped_steps"] == [1]
    assert history["max_grad_norm"][0] > 1e4
    loaded = reloaded(model, tmp_path)
    before = values(loaded.weights)
    loaded.train_on_batch(x[16:32], y[16:32])
    assert_close(values(loaded.weights), before, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_it_needs_a_level(kind):
    with pytest.raises(ValueError, match=r"`skip_above`.*clip_level=None"):
        sgd(kind, clip_level=None, skip_above=10)
