"""How "auto" takes a shock, beside a level of 1.

    python -m benchmarks.levels.shocks

A cell is the geometric mean over the seeds, with their range. It needs
`pip install ".[benchmarks]"`.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from scipy.stats import gmean

import keras_clipada
from benchmarks.networks.runs import Contender, Trainer
from benchmarks.networks.tasks import CROSS_ENTROPY, adding
from keras_clipada import ClipAdaGrad, ClipAdam, Clipped, ClipSGD

# The recurrent net is chaotic: with few seeds, a ratio can be ten times off.
SEEDS, STABLE_SEEDS, UNSTABLE_SEEDS = 5, 16, 64
# Takes the rate and the level.
Make = Callable[..., keras.optimizers.Optimizer]


def wrapped(inner: Make) -> Make:
    return lambda rate, clip_level: Clipped(inner(rate), clip_level=clip_level)


ADAMS = {
    "ClipAdam": partial(ClipAdam, clip_mode="global"),
    "Clipped(Adam)": wrapped(keras.optimizers.Adam),
}


def adding_loss(trainer: Trainer, make: Make, rate: float, level: Any) -> np.ndarray:
    contender = Contender(partial(make, clip_level=level))
    return trainer.losses(contender, [rate], decays=[False]).ravel()


def steps_to_relearn(make: Make, rate: float, level: Any) -> Iterator[float]:
    """Train for 500 steps, flip the labels, and count the steps to 95% accuracy."""
    for seed in range(SEEDS):
        keras.utils.set_random_seed(seed)
        rng = np.random.default_rng(seed)
        y = rng.integers(2, size=(1000, 32))
        x = rng.normal(size=(*y.shape, 10)) + (2 * y[..., None] - 1)
        layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(2)]
        model = keras.Sequential([keras.Input((10,)), *layers])
        model.compile(make(rate, clip_level=level), CROSS_ENTROPY)
        model.fit(x[:500].reshape(-1, 10), y[:500].ravel(), 32, verbose=0)
        test_x, test_y = x[:20].reshape(-1, 10), 1 - y[:20].ravel()
        for step in range(500, 1000):
            model.train_on_batch(x[step], 1 - y[step])
            if np.mean(model.predict_on_batch(test_x).argmax(1) == test_y) >= 0.95:
                yield step - 499
                break
        else:
            yield np.inf


def steps_after_tiny_start(level: Any) -> Iterator[float]:
    """Count the steps to halve |x|^2, when the first gradient is a millionth."""
    for seed in range(SEEDS):
        rng, x = np.random.default_rng(seed), keras.Variable(np.ones(10, "float32"))
        optimizer, steps = ClipAdaGrad(0.3, clip_level=level), 0
        while np.mean(x.numpy() ** 2) > 0.5:
            gradient = x.value + rng.normal(size=10) / 3
            optimizer.apply([gradient * (1 if steps else 1e-6)], [x])
            steps += 1
        yield steps


def cases() -> Iterator[tuple[str, Callable[[Any], Any]]]:
    # The rule was adjusted on this case, with other seeds.
    unstable = Trainer(
        adding(1.3)._replace(seeds=UNSTABLE_SEEDS, batch=32), first_seed=200
    )
    for name, make in ADAMS.items():
        yield (
            f"Unstable start, {name}: loss",
            partial(adding_loss, unstable, make, 2e-3),
        )
    edgy = Trainer(adding(1.0)._replace(seeds=STABLE_SEEDS, batch=32))
    for name in keras_clipada.__all__:
        make = getattr(keras_clipada, name)
        if name.startswith("Clip") and hasattr(make, "b0"):
            rate = float(make().learning_rate.numpy())
            make = partial(make, clip_mode="global")
            yield f"Stable start, {name}: loss", partial(adding_loss, edgy, make, rate)
    sgd = wrapped(partial(keras.optimizers.SGD, momentum=0.9))
    yield "Stable start, Clipped(SGD): loss", partial(adding_loss, edgy, sgd, 0.01)
    flips = [(name, make, 0.01) for name, make in ADAMS.items()]
    flips += [("ClipAdaGrad", ClipAdaGrad, 1.0), ("ClipSGD", ClipSGD, 0.1)]
    for name, make, rate in flips:
        yield f"Flipped labels, {name}: steps", partial(steps_to_relearn, make, rate)
    yield "Tiny first gradient, ClipAdaGrad: steps", steps_after_tiny_start


def _cell(values: list[float]) -> str:
    return f"{gmean(values):.3g} ({min(values):.2g} to {max(values):.4g})"


def main() -> None:
    print('| Case | Level 1 | `"auto"` | Ratio |\n|---|---|---|---|')
    for title, run in cases():
        fixed, auto = (list(run(level)) for level in (1.0, "auto"))
        ratio = gmean(auto) / gmean(fixed)
        print(f"| {title} | {_cell(fixed)} | {_cell(auto)} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
