"""The time of an optimizer's step with `rate_cap`, over that of one without.

    python -m benchmarks.speed.rate_cap

`KERAS_BACKEND` picks the backend. The rate is above every cap. One timing covers ten
steps, since the cap is checked at every tenth. A ratio is the median over pairs.
"""

from functools import partial
from typing import Any

import keras
import numpy as np

from benchmarks.speed.cases import BACKEND, SHAPES, Step, draw, keras_step
from benchmarks.speed.parts import interleaved
from keras_clipada import ClipAdam, Clipped, ClipRAdaGradD

# The shapes, and the number of pairs.
MODELS = {
    "albert": (SHAPES["albert"], 9),
    "tiny": ([(20, 64), (64,), (64, 64), (64,), (64, 1), (1,)], 50),
}
OPTIMIZERS = {
    "ClipAdam": partial(ClipAdam, 1.0),
    "ClipRAdaGradD": partial(ClipRAdaGradD, 1e3),
    "Clipped(Adam)": lambda **options: Clipped(keras.optimizers.Adam(1.0), **options),
}


def _ten_steps(make: Any, rate_cap: str | None, shapes: Any, gradients: Any) -> Step:
    step = keras_step(make(clip_level="auto", rate_cap=rate_cap), shapes, gradients)
    return lambda: [step() for _ in range(10)]


def main() -> None:
    for model, (shapes, rounds) in MODELS.items():
        gradients = draw(shapes)
        for name, make in OPTIMIZERS.items():
            steps = {
                str(cap): _ten_steps(make, cap, shapes, gradients)
                for cap in (None, "auto")
            }
            plain, capped = interleaved(steps, rounds).values()
            ratio, step = np.median(np.divide(capped, plain)), np.median(plain) / 10
            print(f"{BACKEND}, {model}, {name}: {ratio:.2f} times {step:.3f} ms")


if __name__ == "__main__":
    main()
