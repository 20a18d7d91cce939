"""Many one-dimensional runs of an optimizer at once, in a compiled loop.

A run is a coordinate of one variable. With `clip_mode` and `accumulator_mode` both
"coordinate", coordinates never meet, so each moves as it would alone.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import keras_clipada
from keras_clipada._extras import require
from keras_clipada._types import Tensor, Variable

Gradient = Callable[[Tensor, Tensor], Tensor]


def make_optimizer(name: str, rate: float, level: float, **arguments: Any) -> Any:
    """Return the paper's form of an AdaGrad class, with one run in each coordinate."""
    if name.startswith("Clip"):
        arguments |= {"clip_level": level, "clip_mode": "coordinate"}
    cls = getattr(keras_clipada, name)
    return cls(rate, accumulator_mode="coordinate", epsilon=0, **arguments)


def descend(
    optimizer: Any, start: np.ndarray, gradient: Gradient, inputs: np.ndarray
) -> np.ndarray:
    """Step along `gradient(x, item)` for each item of `inputs[0]`, `inputs[1]`, ...

    Return the start, and then x after each `inputs[i]`.
    """
    x = keras.Variable(start.astype("float32"))
    optimizer.build([x])
    loop = _LOOPS[keras.backend.backend()](optimizer, x, gradient)
    path = [start]
    for items in inputs.astype("float32", copy=False):
        loop(keras.ops.convert_to_tensor(items))
        path.append(np.array(x.numpy()))
    return np.stack(path)


def _plain_loop(optimizer: Any, x: Variable, gradient: Gradient) -> Any:
    def loop(items: Tensor) -> None:
        for t in range(items.shape[0]):
            optimizer.apply([gradient(keras.ops.stop_gradient(x), items[t])], [x])

    return loop


def _tensorflow_loop(optimizer: Any, x: Variable, gradient: Gradient) -> Any:
    def loop(items: Tensor) -> None:
        def step(t: Tensor, unused: Tensor) -> Tensor:
            optimizer.apply([gradient(x.value, items[t])], [x])
            return unused

        keras.ops.fori_loop(0, items.shape[0], step, 0)

    tf = require("tensorflow", "tensorflow")
    return tf.function(loop, jit_compile=True, autograph=False)


def _jax_loop(optimizer: Any, x: Variable, gradient: Gradient) -> Any:
    jax = require("jax", "jax")
    variables = [x, *optimizer.variables]

    def step(values: list[Tensor], item: Tensor) -> tuple[list[Tensor], None]:
        g = gradient(values[0], item)
        weights, state = optimizer.stateless_apply(values[1:], [g], values[:1])
        return weights + state, None

    scan = jax.jit(lambda values, items: jax.lax.scan(step, values, items)[0])

    def loop(items: Tensor) -> None:
        values = scan([v.value for v in variables], items)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    return loop


_LOOPS = {"tensorflow": _tensorflow_loop, "jax": _jax_loop, "torch": _plain_loop}
