"""Clipping relative to the weights, and clipping by unit."""

import itertools

import keras
import numpy as np
import pytest
from helpers import (
    KINDS,
    assert_close,
    assert_resumes,
    count,
    fit,
    make,
    once,
    problem,
    sgd,
    small_model,
    train,
)
from reference import MODES, squared_norms

from keras_clipada import RelativeClipLevel

pytestmark = pytest.mark.usefixtures("either_path")

DENSE_AND_CONV = [(5, 3), (3,), (3, 3, 2, 4), (4, 1), ()]
ALL_MODES = [*MODES, "unit"]


def norms(arrays, mode):
    arrays = [np.asarray(a, "float64") for a in arrays]
    if mode != "unit":
        return [np.sqrt(square) for square in squared_norms(arrays, mode)]
    columns = [a.reshape(-1, a.shape[-1] if a.ndim > 1 else 1) for a in arrays]
    return [np.linalg.norm(c, axis=0).squeeze() for c in columns]


def descend(weights, gradients, level, mode):
    """Return the weights after SGD at rate 1, at a fixed or a relative level."""
    for each in gradients:
        levels = [level] * len(weights)
        if isinstance(level, RelativeClipLevel):
            sizes = norms(weights, mode)
            levels = [level.ratio * np.maximum(n, level.floor) for n in sizes]
        parts = zip(weights, each, levels, norms(each, mode), strict=True)
        weights = [w - g * top / np.maximum(n, top) for w, g, top, n in parts]
    return weights


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow(unless=lambda kind: kind == "own")
def test_by_unit_it_is_optax_s_adaptive_grad_clip(kind):
    optax = pytest.importorskip("optax")
    weights, gradients = problem(3, DENSE_AND_CONV)
    weights[0][:, 1] = weights[1][:] = 0
    ours = sgd(kind, clip_level=RelativeClipLevel(0.3, 0.01), clip_mode="unit")
    trained = train(ours, weights, gradients, compiled=True)
    peer = optax.adaptive_grad_clip(0.3, eps=0.01)
    for each in gradients:
        clipped, _ = peer.update(each, peer.init(weights), weights)
        weights = [np.asarray(w - c) for w, c in zip(weights, clipped, strict=True)]
    assert_close(trained, weights)


@pytest.mark.parametrize(
    ("kind", "level", "mode"),
    [
        *itertools.product(KINDS, [RelativeClipLevel(0.3, 0.1)], ALL_MODES),
        *itertools.product(KINDS, [0.5], ["unit"]),
    ],
)
@pytest.mark.slow(unless=lambda kind, level: kind == "wrapped" and level != 0.5)
@pytest.mark.slow("tensorflow", unless=lambda mode: mode == "variable")
def test_each_mode_follows_the_formula(kind, level, mode):
    weights, gradients = problem(3, [(2, 3, 4), (1, 3), (3,), ()])
    optimizer = sgd(kind, clip_level=level, clip_mode=mode)
    trained = train(optimizer, weights, gradients, compiled=True)
    assert_close(trained, descend(weights, gradients, level, mode))


@once
@pytest.mark.parametrize("mode", ALL_MODES)
@pytest.mark.parametrize("name", ["ClipAdam", "ClipRAdaGradD", "ClipAdaGrad"])
def test_the_adaptive_classes_see_the_same_clipped_gradients(name, mode):
    class Unclipped(type(make(name))):
        def apply(self, gradients, variables):
            x, g = (
                keras.tree.map_structure(as_array, t) for t in (variables, gradients)
            )
            pairs = zip(x, descend(x, [g], level, mode), strict=True)
            super().apply(
                [keras.ops.array(a - b, "float32") for a, b in pairs], variables
            )

    def as_array(x):
        return keras.ops.convert_to_numpy(x).astype("float64")

    level = RelativeClipLevel(0.3)
    case = problem(2, [(1100, 1000), (3, 400_000), (4, 2), ()])
    ours = make(name, 0.1, clip_level=level, clip_mode=mode)
    peer = Unclipped(0.1, clip_level=None)
    assert_close(train(ours, *case), train(peer, *case), 1e-4)


@once
@pytest.mark.parametrize("mode", ALL_MODES)
def test_zeros_and_missing_gradients_do_no_harm(mode):
    weights = [np.zeros((2, 2)), np.ones((2, 2)), np.zeros(2)]
    gradients = [np.zeros((2, 2), "float32"), None, np.ones(2, "float32")]
    optimizer = sgd("own", clip_level=RelativeClipLevel(floor=0), clip_mode=mode)
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        assert_close(train(optimizer, weights, [gradients]), weights, 0)
    assert (count(optimizer.clipped_steps), count(optimizer.skipped_steps)) == (1, 0)


@pytest.mark.parametrize(("bad", "skips"), [(np.nan, 1), (np.inf, 1), (1e30, 0)])
def test_by_unit_a_huge_gradient_is_clipped_and_a_nonfinite_one_skipped(bad, skips):
    optimizer = sgd("own", clip_level=RelativeClipLevel(0.5), clip_mode="unit")
    (moved,) = train(optimizer, [[[2.0, 2.0], [0, 0]]], [[[[bad, 0.0], [0.0, 0.0]]]])
    assert_close(moved, [[1 + skips, 2], [0, 0]])
    assert count(optimizer.skipped_steps) == skips


@once
@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_model_keeps_its_relative_level(tmp_path, kind):
    level = RelativeClipLevel(0.2, 0.05)
    model = small_model(sgd(kind, 0.1, clip_level=level, clip_mode="unit"))
    fit(model)
    assert_resumes(model, tmp_path)


@pytest.mark.parametrize(
    ("argument", "value"), [("ratio", 0), ("ratio", np.inf), ("floor", -1)]
)
def test_a_wrong_argument_is_named(argument, value):
    with pytest.raises(ValueError, match=f"`{argument}`"):
        RelativeClipLevel(**{argument: value})
