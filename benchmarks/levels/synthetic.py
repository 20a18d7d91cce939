"""Automatic clip levels against the best fixed one.

    python -m benchmarks.levels.synthetic

Every run is norm AdaGrad from this package, with b0 = 0 and epsilon = 0, on JAX. A
score is the 90th percentile of the error over the seeds, at the learning rate that
suits the contender best. All contenders see the same noise.
"""

import argparse
import os
from functools import partial
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import keras
import numpy as np

from benchmarks.levels import rules
from benchmarks.levels.problems import PROBLEMS, STEPS, Array, Problem
from keras_clipada import ClipAdaGrad, QuantileClipLevel

RATES = 2.0 ** np.arange(-3, 2.5, 0.5)
LEVELS = 2.0 ** np.arange(-4, 9)

# A contender is the optimizer's own `clip_level`, or a rule that clips before it.
CONTENDERS = {
    "no clipping": None,
    "`clip_level=1`": 1.0,
    "AutoClip": rules.AUTOCLIP,
    "ZClip": rules.ZCLIP,
    "3 x median": QuantileClipLevel(0.5, 3),
    "growing": rules.growing(0.5, 0.25),
    "clipped mean": rules.clipped_mean(3),
    '`"auto"`': "auto",
}


def final_error(problem: Problem, contender: Any, rate: Array, noise: Array) -> Array:
    """Return the error after one run."""
    is_rule = isinstance(contender, rules.Rule)
    rule = contender if is_rule else rules.UNCLIPPED
    with jax.ensure_compile_time_eval():
        optimizer = ClipAdaGrad(
            lambda: rate, clip_level=None if is_rule else contender, b0=0, epsilon=0
        )
        optimizer.build([keras.Variable(problem.start)])

    def step(carry: Any, inputs: Any) -> tuple[Any, None]:
        (x, state, memory), (t, xi) = carry, inputs
        gradients, memory = rule.clip(memory, [problem.gradient(x, xi, t)], t)
        (x,), state = optimizer.stateless_apply(state, gradients, [x])
        return (x, state, memory), None

    start = (
        problem.start,
        [v.value for v in optimizer.variables],
        rule.start(1),
    )
    (x, _, _), _ = jax.lax.scan(step, start, (jnp.arange(1.0, STEPS + 1), noise))
    return problem.error(x)


def score(problem: Problem, contender: Any, rate: Array, noise: Array) -> Array:
    """Return the 90th percentile of the error over the seeds."""
    errors = jax.vmap(partial(final_error, problem, contender, rate), in_axes=1)(noise)
    return jnp.percentile(jnp.nan_to_num(errors, nan=jnp.inf), 90)


def rates(problem: Problem) -> Array:
    return RATES if problem.rate is None else [problem.rate]


def best_fixed(problem: Problem, noise: Array) -> tuple[float, float, float]:
    """Return the lowest score on the grid, with its rate and level."""
    run = jax.jit(
        lambda rate, level, noise: score(problem, rules.fixed(level), rate, noise)
    )
    levels = LEVELS * problem.scale
    return min((float(run(r, x, noise)), r, x) for r in rates(problem) for x in levels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    seeds = parser.parse_args().seeds
    print("| Problem | Best rate, level |", " | ".join(CONTENDERS), "|")
    print("|---" * (2 + len(CONTENDERS)) + "|")
    for name, problem in PROBLEMS.items():
        noise = jnp.asarray(problem.draw(np.random.default_rng(1), seeds), "float32")
        best, rate, level = best_fixed(problem, noise)
        scores = [
            min(float(run(r, noise)) for r in rates(problem))
            for run in (
                jax.jit(partial(score, problem, c)) for c in CONTENDERS.values()
            )
        ]
        cells = " | ".join(
            f"{s / best:.2f}" if s < 10 * best else f"{s / best:.0f}" for s in scores
        )
        print(f"| {name} | {rate:.2g}, {level:.3g} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
