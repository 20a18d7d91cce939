"""The optimizer's state, and the peak memory of `fit`, on a large model.

    python -m benchmarks.speed.memory [--model albert]

It needs keras-hub, and `KERAS_BACKEND` picks the backend. The model is keras-hub's BERT
Base, or ALBERT Base, as a classifier with random weights. Each optimizer takes three
steps in a fresh process, on 8 rows of 64 tokens. The peak is what that process gains
after its imports.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras

from benchmarks.speed.diagnostics import LOGITS
from benchmarks.speed.encoders import backbone, classifier, token_rows
from benchmarks.speed.parts import in_a_fresh_process, peak_megabytes
from keras_clipada import ClipAdam, ClipRAdaGradD

_FACTORED: dict[str, Any] = {"clip_level": "auto", "accumulator_mode": "factored"}
OPTIMIZERS: dict[str, Callable[[float], keras.optimizers.Optimizer]] = {
    "Keras Adam": partial(keras.optimizers.Adam, global_clipnorm=1),
    "Keras Adafactor": keras.optimizers.Adafactor,
    "ClipAdam": partial(ClipAdam, clip_level="auto"),
    "ClipAdam, factored": partial(ClipAdam, beta_1=0, **_FACTORED),
    "ClipRAdaGradD, factored": partial(ClipRAdaGradD, **_FACTORED),
}


def _size(variables: Sequence[keras.Variable]) -> int:
    return sum(math.prod(v.shape) for v in variables)


def measure(name: str, optimizer: str) -> str:
    build = backbone(name)
    before = peak_megabytes()
    model = classifier(build())
    model.compile(OPTIMIZERS[optimizer](1e-5), LOGITS)
    model.fit(*token_rows(24, 64), batch_size=8, verbose=0)
    peak = peak_megabytes() - before
    share = _size(model.optimizer.variables) / _size(model.trainable_variables)
    return f"| {optimizer} | {share:.2%} | {peak:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["bert", "albert"], default="bert")
    name = parser.parse_args().model
    print(
        f"| {keras.backend.backend()} | State over weights | Peak MB |\n|---|---|---|"
    )
    for optimizer in OPTIMIZERS:
        print(in_a_fresh_process(measure, name, optimizer), flush=True)


if __name__ == "__main__":
    main()
