"""The measurements of `step.py`. Each runs in a process of its own, on one backend."""

import json
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np

from benchmarks.speed.cases import (
    BACKEND,
    CONTENDERS,
    SHAPES,
    Step,
    draw,
    option_contenders,
    wrapped_contenders,
)
from benchmarks.speed.encoders import backbone, classifier, token_rows
from keras_clipada import ClipAdaGrad, ClipAdam, ClipRAdaGradD, ClipSGD

PAIRS = ["ClipAdam", "Keras Adam", "ClipRAdaGradD", "Keras Adagrad"]
Results = dict[str, list[float]]


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def epoch_seconds(fit: Callable[..., Any]) -> float:
    """Leave out the set-up of `fit`, and TensorFlow's wait for its input threads."""
    marks = []

    def mark(*_: Any) -> None:
        marks.append(time.perf_counter())

    callback = keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
    fit(callbacks=[callback])
    return marks[1] - marks[0]


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_a_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def interleaved(
    steps: dict[str, Step], rounds: int, timer: Callable[[Step], float] = seconds
) -> Results:
    """Return the milliseconds of each call. Each round has an order of its own."""
    times: Results = {name: [] for name in steps}
    rng = np.random.default_rng(0)
    for _ in range(3 + rounds):
        for name in rng.permutation(list(steps)):
            times[name].append(1000 * timer(steps[name]))
    return {name: each[3:] for name, each in times.items()}


def steps_on(model: str, names: list[str]) -> dict[str, Step]:
    gradients = draw(SHAPES[model])
    return {name: CONTENDERS[name](SHAPES[model], gradients) for name in names}


def albert(*names: str) -> Results:
    return interleaved(steps_on("albert", list(names or CONTENDERS)), 60)


def large() -> Results:
    return interleaved(steps_on("bert", list(CONTENDERS)), 15)


def wrapped(name: str, model: str = "albert") -> Results:
    shapes = SHAPES[model]
    gradients = draw(shapes)
    contenders = wrapped_contenders(name).items()
    steps = {f"{each}, {model}": of(shapes, gradients) for each, of in contenders}
    return interleaved(steps, 60 if model == "albert" else 15)


def options(name: str) -> Results:
    """Return each step's time over that of the plain step in the same round."""
    shapes = SHAPES["albert"]
    gradients = draw(shapes)
    contenders = option_contenders(name).items()
    times = interleaved({each: of(shapes, gradients) for each, of in contenders}, 60)
    plain = times.pop(name)
    return {each: list(np.divide(ms, plain)) for each, ms in times.items()}


def bert() -> Results:
    steps = {
        f"{name}, {model}": step
        for model in ("albert", "bert")
        for name, step in steps_on(model, ["x -= a * g", *PAIRS[::2]]).items()
    }
    return interleaved(steps, 15)


def many(*names: str) -> Results:
    steps = steps_on("small", list(names or PAIRS))
    first = {f"{name}, first step": [1000 * seconds(s)] for name, s in steps.items()}
    return interleaved(steps, 20) | first


def compiling(name: str, count: str) -> Results:
    """Time the step that compiles, in a process that has compiled no other."""
    shapes = SHAPES["small"][:2] * (int(count) // 2)
    return {f"{name}, {count}": [seconds(CONTENDERS[name](shapes, draw(shapes)))]}


def memory(name: str) -> Results:
    """Return the peak megabytes of the process, with BERT's weights and gradients."""
    step = steps_on("bert", [name])[name]
    for _ in range(3):
        step()
    return {name: [peak_megabytes()]}


def sparse() -> Results:
    import tensorflow as tf

    def step_on(cls: Any, rows: int) -> Step:
        table, optimizer = keras.Variable("zeros", (rows, 32), "float32"), cls()
        optimizer.build([table])
        rng = np.random.default_rng(0)
        gradient = tf.IndexedSlices(
            tf.ones((256, 32)), tf.constant(rng.integers(rows, size=256)), (rows, 32)
        )
        return tf.function(lambda: optimizer.apply([gradient], [table]))

    classes = {
        "ClipRAdaGradD": ClipRAdaGradD,
        "ClipRAdaGradD, coordinate": partial(
            ClipRAdaGradD, accumulator_mode="coordinate"
        ),
        "ClipRAdaGradD, factored": partial(ClipRAdaGradD, accumulator_mode="factored"),
        "ClipAdaGrad, coordinate": partial(ClipAdaGrad, accumulator_mode="coordinate"),
        "ClipSGD": ClipSGD,
    }
    steps = {
        f"{name}, {rows} rows": step_on(cls, rows)
        for name, cls in classes.items()
        for rows in (10_000, 5_000_000)
    }
    return interleaved(steps, 60)


def _small_model() -> tuple[keras.Model, Any]:
    hidden = [keras.layers.Dense(256, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(2)])
    return model, np.random.default_rng(0).random((32 * 100, 784), "float32")


def _albert_model() -> tuple[keras.Model, Any]:
    return classifier(backbone("albert")()), token_rows(16, 12)[0]


def fit(model: str) -> Results:
    """Time an epoch: 100 batches of 32 for the small model, one for ALBERT."""
    build, batch_size = {"small": (_small_model, 32), "albert": (_albert_model, 16)}[
        model
    ]
    steps = {}
    for name, optimizer in {
        "ClipAdam": ClipAdam(1e-5),
        "Keras Adam": keras.optimizers.Adam(1e-5, clipnorm=1.0),
    }.items():
        network, x = build()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        network.compile(optimizer, loss)
        y = np.arange(len(keras.tree.flatten(x)[0])) % 2
        steps[f"{name}, {model}"] = partial(network.fit, x, y, batch_size, verbose=0)
    return interleaved(steps, 7, epoch_seconds)


if __name__ == "__main__":
    part, *arguments = sys.argv[1:]
    applies = {"sparse": "tensorflow", "compiling": "jax"}.get(part, BACKEND) == BACKEND
    print(json.dumps(globals()[part](*arguments) if applies else {}))
