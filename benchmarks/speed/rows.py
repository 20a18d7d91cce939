"""The time and memory of a step with `ClipRows`, over those of one without.

    python -m benchmarks.speed.rows [--models ...]

`KERAS_BACKEND` picks the backend, and "albert" needs keras-hub. Weights and rows are
random. With the callback, one row of each batch has a weight of NaN, so no step takes a
short cut. The time is the median of pairs of epochs. The memory is what a fresh
process gains at its peak, from after its imports to the end of its third step.
"""

import argparse
import contextlib
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np

from benchmarks.speed.diagnostics import LOGITS, RNG, albert_task, dense_net
from benchmarks.speed.parts import (
    epoch_seconds,
    in_a_fresh_process,
    interleaved,
    peak_megabytes,
)
from keras_clipada import ClipAdam, ClipRows

ROUNDS = 7


def albert() -> tuple[Any, ...]:
    """One batch of 16 rows of 32 tokens."""
    return *albert_task(16, 32), 16


def resnet() -> tuple[Any, ...]:
    """One batch of 8 images of 224 x 224."""
    model = keras.applications.ResNet50(weights=None, classifier_activation=None)
    model.compile(ClipAdam(1e-4), LOGITS, metrics=["accuracy"])
    return model, RNG.random((8, 224, 224, 3), "float32"), RNG.integers(1000, size=8), 8


def dense() -> tuple[Any, ...]:
    """100 batches of 512 rows, for a net of 6,081 weights."""
    return *dense_net(51_200, normalizes=True), 512


MODELS = {"albert": albert, "resnet": resnet, "dense": dense}


def fits(name: str) -> dict[bool, Callable[..., Any]]:
    model, x, y, batch_size = MODELS[name]()

    def fit(clips_rows: bool, callbacks: Any = (), epochs: int = 1) -> None:
        weights = np.ones(len(y), "float32")
        weights[::batch_size] = np.nan if clips_rows else 1
        callbacks = [*callbacks, *[ClipRows()] * clips_rows]
        options = {"sample_weight": weights, "shuffle": False, "callbacks": callbacks}
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            model.fit(x, y, batch_size, epochs, verbose=0, **options)

    return {clips_rows: partial(fit, clips_rows) for clips_rows in (False, True)}


def times(name: str) -> str:
    each = interleaved(
        {str(k): fit for k, fit in fits(name).items()}, ROUNDS, epoch_seconds
    )
    ratio = np.median(np.divide(each["True"], each["False"]))
    return f"{ratio:.2f} times an epoch of {np.median(each['False']):.0f} ms"


def megabytes(name: str, clips_rows: bool) -> float:
    if name == "albert":
        import keras_hub  # noqa: F401

    before = peak_megabytes()
    fits(name)[clips_rows](epochs=3)
    return peak_megabytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    for name in parser.parse_args().models:
        plain, ours = (in_a_fresh_process(megabytes, name, c) for c in (False, True))
        print(
            f"{keras.backend.backend()}, {name}: {in_a_fresh_process(times, name)}, "
            f"and {ours / max(plain, 1):.2f} times {plain:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
