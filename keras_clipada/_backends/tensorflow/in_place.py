"""Keeps XLA on a CPU from making temporaries as large as the weights.

Without oneDNN's allocator, TensorFlow gets such memory from the system anew at every
step. That doubles the step's time.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from keras_clipada._backends.tensorflow import branches
from keras_clipada._keras.patching import replaced
from keras_clipada._types import Tensor, Variable

# In TensorFlow 2.18, XLA drops a barrier before it fuses, and the order costs time.
_KEEPS_BARRIERS = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 22)


def opaque(x: Tensor) -> Tensor:
    """Return `x` as a tensor whose work XLA neither repeats nor shares with `x`."""
    return xla.optimization_barrier(x)[0] if _compiles_for_a_cpu() else x


def writing_in_order(
    optimizer: keras.optimizers.Optimizer,
) -> AbstractContextManager[None]:
    """Have Lion write its momentum only after the weights, whose step reads it.

    XLA does not find that order. It copies every momentum, and in a branch it holds
    all the copies at once.
    """
    cls, moved = type(optimizer), list[Variable]()
    is_lion = cls.update_step is keras.optimizers.Lion.update_step
    if not (is_lion and _KEEPS_BARRIERS and _compiles_for_a_cpu()):
        return nullcontext()

    def assign_sub(variable: Variable, value: Any) -> None:
        cls.assign_sub(optimizer, variable, value)
        moved.append(variable)

    def assign(variable: Variable, value: Any) -> None:
        cls.assign(optimizer, variable, _after(moved.pop(), value) if moved else value)

    return replaced(optimizer, assign_sub=assign_sub, assign=assign)


def _after(variable: Variable, value: Tensor) -> Tensor:
    """Return `value`, through a test of one entry of `variable` that never holds."""
    first = tf.reshape(opaque(branches.native(variable).read_value()), [-1])[:1]
    never = tf.reduce_any((first > 1) & (first < 0))
    return tf.where(never, tf.zeros_like(value), value)


def _compiles_for_a_cpu() -> bool:
    # An accelerator makes several results in one pass, which a barrier would prevent.
    accelerators = map(tf.config.list_logical_devices, ("GPU", "TPU"))
    return branches.is_under_xla() and not any(accelerators)
