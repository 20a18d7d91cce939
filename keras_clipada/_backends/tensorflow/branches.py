"""Choosing on TensorFlow: a branch, or under XLA on a GPU a selection of values.

A GPU runs a branch by copying its condition to the host, and waiting. Without XLA that
still costs less than selecting, which would take several more passes over memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_clipada._types import Tensor, Variable


def native(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def is_under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def selects() -> bool:
    return is_under_xla() and bool(tf.config.list_logical_devices("GPU"))


def compute_if(condition: Tensor, compute: Callable[[], Any], otherwise: Any) -> Any:
    if selects():
        return tf.nest.map_structure(partial(tf.where, condition), compute(), otherwise)
    return tf.cond(condition, compute, lambda: otherwise)
