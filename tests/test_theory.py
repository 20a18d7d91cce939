"""Theorems 6 and 7: their equations, and their bounds in simulation."""

import math

import keras
import numpy as np
import pytest
from helpers import only_on

from keras_clipada import ClipRAdaGradD, theory

# L, R or Delta, sigma, alpha, K + 1, delta, b0. Each term of each minimum wins once.
SETTINGS = [
    (3.0, 2.0, 1e-3, 1.5, 100, 0.05, 2.0),
    (3.0, 2.0, 5.0, 2.0, 10_000, 0.1, 0.5),
    (0.5, 0.1, 1e4, 1.2, 1000, 0.01, 1.0),
]


def keywords(smoothness, size, *rest):
    names = ["smoothness", "sigma", "alpha", "steps", "delta", "b0"]
    return dict(zip(names, (smoothness, *rest), strict=True))


@pytest.mark.parametrize("setting", SETTINGS)
def test_convex_is_equations_22_and_23(setting):
    L, R, sigma, a, K1, delta, b0 = setting
    A = math.log(4 * K1 / delta)
    gamma = min(
        b0 / (160 * L * A),
        R * b0 / (40 * 9 ** (1 / a) * sigma * K1 ** (1 / a) * A ** ((a - 1) / a)),
    )
    expected = {"learning_rate": gamma, "eta": gamma**2 / R**2, "b0": b0, "epsilon": 0}
    expected["clip_level"] = b0 * R / (40 * gamma * A)
    assert theory.convex(radius=R, **keywords(*setting)) == pytest.approx(
        expected, rel=1e-9, abs=0
    )


@pytest.mark.parametrize("setting", SETTINGS)
def test_nonconvex_is_equations_34_and_35(setting):
    L, D, sigma, a, K1, delta, b0 = setting
    A, q, horizon = math.log(4 * K1 / delta), 2 * a - 1, K1 ** (a / (3 * a - 2))
    second = 432 ** (1 / a) * 20 * L**0.5 * sigma * horizon * A ** ((a - 1) / a)
    third = 4 ** ((a + 1) / q) * 20 ** ((2 * a - 2) / q) * sigma ** (2 * a / q)
    third *= L ** ((a - 1) / q) * horizon * A ** ((2 * a - 2) / q)
    gamma = b0 * min(
        1 / (80 * L * A), 35 ** (1 / a) * D**0.5 / second, D ** (a / q) / third
    )
    expected = {"learning_rate": gamma, "eta": L * gamma**2 / D, "b0": b0, "epsilon": 0}
    expected["clip_level"] = (
        b0 * D**0.5 * K1 ** ((1 - a) / (3 * a - 2)) / (20 * L**0.5 * gamma * A)
    )
    assert theory.nonconvex(gap=D, **keywords(*setting)) == pytest.approx(
        expected, rel=1e-9, abs=0
    )


# So many steps that a run which stood still would break each bound.
RUNS, STEPS, DELTA = 200, 20_000, 0.05
EARLY = 1500
# Symmetric noise with P(|xi| > s) = (1 + s / SCALE)^-1.5, so E |xi|^1.25 is this.
SCALE, ALPHA = 1e-3, 1.25
MOMENT = math.gamma(ALPHA + 1) * math.gamma(1.5 - ALPHA) / math.gamma(1.5)
NOISE = {
    "sigma": SCALE * MOMENT ** (1 / ALPHA),
    "alpha": ALPHA,
    "steps": STEPS,
    "delta": DELTA,
}


def simulate(arguments, gradient, start):
    """Return x and gamma / b before each step of each run. A run is a coordinate."""
    import jax

    x = keras.Variable(np.full(RUNS, start, "float32"))
    optimizer = ClipRAdaGradD(
        **arguments, clip_mode="coordinate", accumulator_mode="coordinate"
    )
    optimizer.build([x])

    def step(state, noise):
        (position,), slots = state
        after = optimizer.stateless_apply(
            slots, [gradient(position) + noise], [position]
        )
        return after, (position, slots[-1])

    rng, shape = np.random.default_rng(0), (STEPS, RUNS)
    noise = SCALE * rng.pareto(1.5, shape) * rng.choice([-1, 1], shape)
    state = [x.value], [v.value for v in optimizer.variables]
    path, s = map(np.array, jax.lax.scan(step, state, noise.astype("float32"))[1])
    return path, arguments["learning_rate"] / np.sqrt(arguments["b0"] ** 2 + s)


def share_within(bound, weights, measure, path):
    """Return the share of runs whose weighted sum of `measure` keeps to `bound`."""
    standing_still = np.sum(weights * measure(path[0]), axis=0)
    assert (standing_still > bound).all()
    return np.mean(np.sum(weights * measure(path), axis=0) <= bound)


@only_on("jax")  # Its compiled loop takes a second.
def test_the_convex_bound_holds_and_the_runs_make_progress():
    arguments = theory.convex(smoothness=1, radius=2, **NOISE)
    x, weights = simulate(arguments, lambda x: x, start=2)
    assert share_within(2 * 2**2, weights, lambda x: x**2 / 2, x) >= 1 - DELTA
    flow = 2 * math.exp(-EARLY * arguments["learning_rate"])
    assert np.median(x[EARLY]) == pytest.approx(flow, rel=0.01)


@only_on("jax")
def test_the_nonconvex_bound_holds_and_the_runs_make_progress():
    # f(x) = 1 - cos(x), from a point where it is concave.
    gap = 1 - math.cos(2)
    arguments = theory.nonconvex(smoothness=1, gap=gap, **NOISE)
    x, weights = simulate(arguments, keras.ops.sin, start=2)
    assert share_within(2 * gap, weights, lambda x: np.sin(x) ** 2 / 2, x) >= 1 - DELTA
    flow = 2 * math.atan(math.tan(1) * math.exp(-EARLY * arguments["learning_rate"]))
    assert np.median(x[EARLY]) == pytest.approx(flow, rel=0.01)


@pytest.mark.parametrize(
    "wrong", [{"alpha": 1}, {"delta": 0}, {"steps": 1.5}, {"radius": -1}]
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(ValueError, match=f"`{next(iter(wrong))}`"):
        theory.convex(**{"smoothness": 1, "radius": 1} | NOISE | wrong)
