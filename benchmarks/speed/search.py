"""How a process grows as it trains one small model after another, as a search does.

    python -m benchmarks.speed.search [--models 100]

`KERAS_BACKEND` picks the backend. Each set-up has a fresh process. The models are dense
nets with `BatchNormalization`, of a new width each time. After each, the process calls
`clear_session`. The last column times the steps of the second model and of the last.
"""

import argparse
import gc
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from benchmarks.speed.parts import epoch_seconds, in_a_fresh_process, peak_megabytes
from keras_clipada import ClipAdam, ClipMonitor, NonFiniteGuard

SET_UPS: dict[str, Callable[[], tuple[Any, list[Any]]]] = {
    "Keras' clipped Adam": lambda: (keras.optimizers.Adam(global_clipnorm=1), []),
    '"auto", guard and monitor': lambda: (
        ClipAdam(clip_level="auto"),
        [NonFiniteGuard(), ClipMonitor()],
    ),
}
_X = np.random.default_rng(0).random((6400, 20), "float32")


def train(set_up: str, width: int, is_timed: bool) -> float:
    """Return the milliseconds of a step, if it is timed."""
    layers = keras.layers
    hidden = [layers.Dense(width, "relu"), layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((20,)), *hidden, layers.Dense(1)])
    optimizer, ours = SET_UPS[set_up]()
    model.compile(optimizer, "mse")

    def fit(callbacks: list[Any], rows: int = len(_X)) -> None:
        x = _X[:rows]
        model.fit(x, x[:, 0], 32, verbose=0, callbacks=[*ours, *callbacks])

    fit([], rows=64)
    seconds = min(epoch_seconds(fit) for _ in range(5)) if is_timed else 0.0
    return 1000 * seconds * 32 / len(_X)


def measure(set_up: str, models: int) -> str:
    peaks, steps = [], []
    for number in range(models):
        steps.append(train(set_up, 32 + number, is_timed=number in (1, models - 1)))
        keras.utils.clear_session()
        gc.collect()
        peaks.append(peak_megabytes())
    start, middle, end = peaks[models // 10], peaks[models // 2], peaks[-1]
    growth = f"{middle - start:,.0f} | {end - middle:,.0f}"
    return f"| {set_up} | {growth} | {steps[1]:.2f}, {steps[-1]:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=100)
    models = parser.parse_args().models
    growth = "MB gained from a tenth to half | in the second half"
    print(f"| {keras.backend.backend()} | {growth} | ms a step |\n|---|---|---|---|")
    for set_up in SET_UPS:
        print(in_a_fresh_process(measure, set_up, models), flush=True)


if __name__ == "__main__":
    main()
