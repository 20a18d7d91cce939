"""Theorems 4 and 5: the steps that AdaGrad needs grow as a power of 1 / delta.

The loss is Huber's. As in the paper's appendix B, one step has noise: +-sigma * A, each
with probability 1 / (2 A^2), so its variance is sigma^2. Running all three outcomes
gives the probability of failure exactly.
"""

from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_clipada._extras import require
from keras_clipada._types import Tensor
from keras_clipada.experiments.toy._descent import descend, make_optimizer

# A run fails if it ends at |x| >= NU, where the loss is at least epsilon = NU^2 / 2.
NU, SIGMA, START, B0, RATE, LEVEL = 0.1, 1.0, 1.3, 0.1, 0.1, 0.5
DELTAS = np.logspace(-1, -5, 9)
_BUDGETS = np.unique(np.geomspace(10, 30_000, 200).round())
_RATES = np.geomspace(0.004, RATE, 36)[:, None]


def _run(name: str, rate: Any, steps: Any, at: Any, noise: Any) -> tuple[Any, Any]:
    """Return x and b after `steps` steps. The arguments broadcast to many runs."""
    runs = np.broadcast_arrays(rate, steps, at, noise)
    rates, stop, noisy, size = (keras.ops.array(a.ravel(), "float32") for a in runs)

    # A rate of gamma for x is a rate of 1 for x / gamma, so each run can have its own.
    def gradient(scaled: Tensor, t: Tensor) -> Tensor:
        exact = keras.ops.clip(scaled * rates, -NU, NU)
        g = keras.ops.where(t == noisy, exact + size, exact)
        return keras.ops.where(t < stop, g, 0.0)

    optimizer = make_optimizer(name, 1.0, LEVEL, b0=B0)
    clock = np.arange(np.max(steps))[None]
    scaled = descend(optimizer, START / runs[0].ravel(), gradient, clock)[-1]
    (accumulator,) = (v for v in optimizer.variables if v.name.endswith("accumulator"))
    b = np.sqrt(B0**2 + accumulator.numpy())
    return scaled.reshape(runs[0].shape) * runs[0], b.reshape(runs[0].shape)


def _failure(name: str, rate: Any, steps: Any, at: Any, a: np.ndarray) -> np.ndarray:
    x, _ = _run(name, rate, steps, at, SIGMA * np.stack([0 * a, a, -a]))
    chances = np.stack([1 - a**-2.0, a**-2.0 / 2, a**-2.0 / 2])
    return np.sum(chances * (np.abs(x) >= NU), axis=0)


def _fewest(budgets: np.ndarray, is_enough: np.ndarray) -> np.ndarray:
    return np.where(is_enough, budgets, np.inf).min(axis=-1)


def steps_after_a_first_spike(
    name: str, deltas: np.ndarray = DELTAS, budgets: np.ndarray = _BUDGETS
) -> np.ndarray:
    """Theorem 4: a spike in the first gradient stays in b, and slows later steps."""
    # Each sign is just more likely than delta, so neither may fail.
    a = 0.99 / np.sqrt(2 * deltas[:, None])
    return _fewest(budgets, _failure(name, RATE, budgets, 0, a) <= deltas[:, None])


def steps_before_a_last_spike(
    name: str, deltas: np.ndarray = DELTAS, budgets: np.ndarray = _BUDGETS
) -> np.ndarray:
    """Theorem 5: with delay, only a small rate withstands a spike in the last step.

    The result is for the best rate on a grid.
    """
    _, b = _run(name, _RATES, budgets - 1, 0, 0.0)
    a = np.maximum(1, 2 * NU * b / (_RATES * SIGMA))
    failure = _failure(name, _RATES, budgets, budgets - 1, a).min(axis=0)
    return _fewest(budgets, failure <= deltas[:, None])


def counterexample(out: Path) -> None:
    """Print the steps needed for each delta, and save their plot in `out`."""
    figure = require("matplotlib.figure").Figure(figsize=(9, 3.6), layout="constrained")
    out.mkdir(parents=True, exist_ok=True)
    cases = [
        ("Theorem 4: a spike in the first step", "AdaGrad", steps_after_a_first_spike),
        ("Theorem 5: a spike in the last step", "AdaGradD", steps_before_a_last_spike),
    ]
    print("Steps needed to fail with a probability of at most delta\n")
    print(f"{'delta':<14}" + "".join(f"{d:>8.0e}" for d in DELTAS[::2]) + "   power")
    for ax, (title, plain, needed) in zip(
        figure.subplots(1, 2, sharey=True), cases, strict=True
    ):
        for name, color in ((plain, "C1"), ("Clip" + plain, "C0")):
            steps = needed(name)
            power = round(np.polyfit(-np.log(DELTAS), np.log(steps), 1)[0], 2) + 0
            cells = "".join(f"{k:>8,.0f}" for k in steps[::2])
            print(f"{name:<14}{cells}{power:>8.2f}", flush=True)
            label = f"{name}: power {power:.2f}"
            ax.loglog(1 / DELTAS, steps, "o-", color=color, label=label)
        ax.set(title=title, xlabel="1 / delta", ylabel="steps needed")
        ax.label_outer()
        ax.legend()
    figure.savefig(out / "counterexample.png", dpi=100)
    print(f"\nSaved {out / 'counterexample.png'}")
