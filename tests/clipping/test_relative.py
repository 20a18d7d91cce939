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
    only_on,
    problem,
    sgd,
    small_model,
    stepper,
    train,
    values,
)
from helpers.reference import MODES, squared_norms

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


def attention():
    layer = keras.layers.MultiHeadAttention(2, 3, use_bias=False)
    layer.build((1, 5, 4), (1, 5, 4))
    return layer


def on_images(name, *arguments, size=3, channels=4, **options):
    layer = getattr(keras.layers, name)(*arguments, size, use_bias=False, **options)
    layer.build((1, *[8] * (2 if "2D" in name else 1), channels))
    return layer


def holding(layer):
    model = keras.Model()
    model.layer = layer
    return model


# For each kernel of a layer, the axes over which one neuron or filter extends.
KERNELS = {
    "depthwise": (lambda: on_images("DepthwiseConv2D"), [(0, 1)]),
    "multiplied": (lambda: on_images("DepthwiseConv1D", depth_multiplier=2), [(0,)]),
    "separable": (lambda: on_images("SeparableConv2D", 5), [(0, 1), (0, 1, 2)]),
    "transposed": (lambda: on_images("Conv2DTranspose", 5), [(0, 1, 3)]),
    "one filter": (lambda: on_images("Conv1DTranspose", 1), [(0, 1, 2)]),
    "large": (lambda: on_images("Conv2DTranspose", 400, channels=400), [(0, 1, 3)]),
    "attention": (attention, [(0,), (0,), (0,), (0, 1)]),
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("level", [0.5, RelativeClipLevel(0.5)], ids=["0.5", "ratio"])
def test_a_loud_filter_leaves_the_others_alone_on_any_axis(name, level):
    make_layer, axes = KERNELS[name]
    layer = make_layer()
    weights = values(layer.weights)
    gradients = [np.float32(w / 10) for w in weights]
    expected = []
    for w, g, within in zip(weights, gradients, axes, strict=True):
        g.flat[0] = 1e5
        size, top = (np.sqrt((a * a).sum(within, keepdims=True)) for a in (g, w))
        top = 0.5 if level == 0.5 else 0.5 * top
        expected.append(w - g * top / np.maximum(size, top))
    optimizer = sgd("own", clip_level=level, clip_mode="unit")
    model = holding(layer)
    model.compile(optimizer)
    stepper(optimizer, layer.weights, compiled=True)(gradients)
    assert_close(values(layer.weights), expected)


@once
@pytest.mark.parametrize("name", ["transposed", "depthwise", "attention"])
def test_such_a_kernel_in_no_model_is_refused_until_one_is_compiled(name):
    layer, optimizer = KERNELS[name][0](), sgd("own", clip_mode="unit")
    step, before = stepper(optimizer, layer.weights), values(layer.weights)
    gradients = list(map(np.float32, before))
    with pytest.raises(ValueError, match=r"needs the model.*compile.*kernel"):
        step(gradients)
    assert_close(values(layer.weights), before, 0)
    model = holding(layer)
    model.compile(optimizer)
    step(gradients)
    assert count(optimizer.iterations) == 1


@once
def test_a_plain_convolution_needs_no_model():
    layer = on_images("Conv2D", 5)
    (before,), gradient = values(layer.weights), np.ones((3, 3, 4, 5), "float32")
    stepper(sgd("own", clip_level=1, clip_mode="unit"), layer.weights)([gradient])
    assert_close(values(layer.weights), [before - 1 / 6])


@only_on("tensorflow", "torch")
def test_an_optimizer_that_a_train_step_holds_knows_the_layers():
    layer, optimizer = KERNELS["transposed"][0](), sgd("own", clip_mode="unit")

    class Own(keras.Model):
        def train_step(self, data):
            optimizer.apply([keras.ops.ones((3, 3, 5, 4))], layer.weights)
            return {}

    (before,), model = values(layer.weights), Own()
    model.layer, model.held, model.built = layer, optimizer, True
    optimizer.build(layer.weights)
    model.compile(jit_compile=False)
    model.make_train_function()
    model.train_step(None)
    assert_close(values(layer.weights), [before - 1 / 6])


@once
@pytest.mark.parametrize("mode", ["coordinate", "factored"])
def test_adam_clips_such_filters_in_a_loop_of_one_s_own(mode):
    layers = [keras.layers.Conv2DTranspose(5, 3, use_bias=False), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((8, 8, 4)), *layers])
    options = {"accumulator_mode": mode, "clip_mode": "unit"}
    model.compile(make("ClipAdam", 0.1, clip_level=1, **options))
    weights = values(model.weights)
    _, gradients = problem(3, [w.shape for w in weights])
    step, clipped = stepper(model.optimizer, model.weights), []
    for each in gradients:
        step(each)
        pairs = zip(each, [(0, 1, 3), 0, 0], strict=True)
        clipped.append(
            [
                g / np.maximum(np.sqrt((g * g).sum(a, keepdims=True)), 1)
                for g, a in pairs
            ]
        )
    plain = make("ClipAdam", 0.1, clip_level=None, accumulator_mode=mode)
    assert_close(values(model.weights), train(plain, weights, clipped))
