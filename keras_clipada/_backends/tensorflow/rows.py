"""The rows of a batch on TensorFlow, whose number a trace may not know."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from keras_clipada._backends.protocols.rows import Count
from keras_clipada._backends.tensorflow.branches import is_under_xla
from keras_clipada._types import Tensor

lenient = nullcontext
positions = tf.range
running_sum = tf.cumsum
take = tf.gather
trace = tf.compat.v1.get_default_graph


def dense(x: Any) -> Any:
    if isinstance(x, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(x))
    return tf.constant(x) if isinstance(x, np.ndarray) else x


def is_tensor(x: Any) -> bool:
    return isinstance(x, tf.Tensor)


def count(x: Any) -> Count:
    return tf.shape(x)[0] if x.shape[0] is None else x.shape[0]


def shared_count(parts: list[Tensor], refusal: str) -> Count:
    first, *others = counts = list(map(count, parts))
    # XLA drops an assertion, with a warning.
    if all(isinstance(each, int) for each in counts) or not others or is_under_xla():
        return first
    check = tf.debugging.assert_equal(tf.stack(others), first, refusal)
    with tf.control_dependencies([check]):
        return tf.identity(first)


def fitted(vector: Any, wanted: Count, otherwise: int = 0) -> Tensor:
    if isinstance(wanted, int) and vector.shape[0] == wanted:
        return vector
    cut = tf.pad(vector, [[0, wanted]])[:wanted]
    fits = tf.equal(count(vector), wanted)
    return tf.where(fits, cut, tf.cast(otherwise, vector.dtype))


def with_zero_row(table: Tensor) -> Tensor:
    return tf.pad(table, [[0, 1], [0, 0]])


def order(x: Tensor) -> Tensor:
    return tf.argsort(x, stable=True)


def largest(x: Tensor, count: Count) -> Tensor:
    return tf.transpose(tf.math.top_k(tf.transpose(x), count).values)


def beside(vectors: list[Tensor]) -> Tensor:
    return tf.stack(vectors, 1)


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tf.reduce_mean(x, list(axes)) if axes else x


def mean_square(x: Tensor, axes: Sequence[int]) -> Tensor:
    return mean(tf.square(tf.cast(x, tf.float32)), axes)


def sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tf.reduce_sum(x, list(axes)) if axes else x


def max(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tf.reduce_max(x, list(axes)) if axes else x


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function
