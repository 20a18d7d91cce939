"""What the diagnostics cost, and what it costs to keep the layers' state finite.

    python -m benchmarks.speed.diagnostics [--parts ...]

`KERAS_BACKEND` picks the backend. The models have random weights and rows, and the
part "albert" needs keras-hub.
"""

import argparse
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from benchmarks.speed.encoders import backbone, classifier, token_rows
from benchmarks.speed.parts import epoch_seconds, interleaved, seconds
from keras_clipada import ClipAdam, ClipMonitor, NonFiniteGuard, gradient_outliers
from keras_clipada._keras.model_link import another_train_function

RNG = np.random.default_rng(0)
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


class Reader(keras.callbacks.Callback):
    """Asks for each batch's logs as the progress bar does, and prints nothing."""

    async_safe = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.logs = logs


def dense_net(
    rows: int, normalizes: bool = False
) -> tuple[keras.Model, np.ndarray, np.ndarray]:
    hidden = []
    for _ in range(2):
        hidden.append(keras.layers.Dense(64, "relu"))
        hidden += [keras.layers.BatchNormalization()] if normalizes else []
    model = keras.Sequential([keras.Input((20,)), *hidden, keras.layers.Dense(1)])
    model.compile(ClipAdam(), "mse")
    return model, RNG.random((rows, 20), "float32"), RNG.random(rows, "float32")


def outliers_over_epoch(model: keras.Model, x: Any, y: Any, batch_size: int) -> str:
    """The epoch is timed after compiling, and `gradient_outliers` with its own."""
    opening = keras.tree.map_structure(lambda a: a[: 2 * batch_size], (x, y))
    model.fit(*opening, batch_size, verbose=0)
    epoch = seconds(lambda: model.fit(x, y, batch_size, verbose=0))
    search = seconds(lambda: gradient_outliers(model, x, y, batch_size, verbose=False))
    return f"gradient_outliers takes {search / epoch:.1f} epochs of {epoch:.1f} s"


def callback_costs(
    model: keras.Model, x: Any, y: Any, batch_size: int, rounds: int = 41
) -> str:
    def fit_with(*ours: keras.callbacks.Callback) -> Callable[..., Any]:
        return lambda callbacks: model.fit(
            x, y, batch_size, callbacks=[*ours, *callbacks], verbose=0
        )

    def fit_unprotected(callbacks: list[keras.callbacks.Callback]) -> None:
        protected, model.train_function = model.train_function, unprotected
        fit_with()(callbacks)
        model.train_function = protected

    fits = {
        "none": fit_with(),
        "guard": fit_with(NonFiniteGuard()),
        "monitor": fit_with(ClipMonitor()),
    }
    if not model.non_trainable_weights:
        fits["read"] = fit_with(Reader())
        fits["monitor and read"] = fit_with(ClipMonitor(), Reader())
    else:
        model.train_on_batch(x[:batch_size], y[:batch_size])
        unprotected = another_train_function(model, lambda m: m.train_function)
        fits["unprotected"] = fit_unprotected
    times = interleaved(fits, rounds, epoch_seconds)
    plain = times.pop("none")
    step = np.median(plain) * batch_size / len(y)
    ratios = [f"{k} {np.median(np.divide(ms, plain)):.3f}" for k, ms in times.items()]
    return f"over a step of {step:.2f} ms: {', '.join(ratios)}"


def albert_task(rows: int, tokens: int) -> tuple[keras.Model, Any, np.ndarray]:
    model = classifier(backbone("albert")())
    model.compile(ClipAdam(1e-5), LOGITS)
    return model, *token_rows(rows, tokens)


def resnet() -> str:
    rows, shape = 128, (64, 64, 3)
    model = keras.applications.ResNet50(
        weights=None, input_shape=shape, classes=10, classifier_activation=None
    )
    model.compile(ClipAdam(1e-4), LOGITS, metrics=["accuracy"])
    x = RNG.random((rows, *shape), "float32")
    return callback_costs(model, x, RNG.integers(10, size=rows), 16, rounds=7)


PARTS = {
    "dense": lambda: outliers_over_epoch(*dense_net(100_000), 32),
    "albert": lambda: outliers_over_epoch(*albert_task(512, 16), 16),
    "callbacks": lambda: callback_costs(*dense_net(8_000), 32),
    "normalized": lambda: callback_costs(*dense_net(8_000, normalizes=True), 32),
    "resnet": resnet,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    for part in parser.parse_args().parts:
        print(f"{keras.backend.backend()}, {part}: {PARTS[part]()}", flush=True)


if __name__ == "__main__":
    main()
