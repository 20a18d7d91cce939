"""The rows of a batch on TensorFlow, whose number a trace may not know."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from keras_clipada._backends.protocols.rows import Count
from keras_clipada._types import Tensor

eagerly = tf.init_scope
hooks_prevent_compiling = False
ignores_bad_labels = False
lenient = without_side_effects = nullcontext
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


def fitted(x: Any, wanted: Count, otherwise: int = 0) -> Tensor:
    if isinstance(wanted, int) and x.shape[0] == wanted:
        return x
    cut = tf.pad(x, [[0, wanted], *[[0, 0]] * (len(x.shape) - 1)])[:wanted]
    return tf.where(tf.equal(count(x), wanted), cut, tf.cast(otherwise, x.dtype))


def with_row(table: Tensor, value: float) -> Tensor:
    return tf.pad(table, [[0, 1], [0, 0]], constant_values=value)


def order(x: Tensor) -> Tensor:
    return tf.argsort(x, stable=True)


def largest(x: Tensor, count: Count) -> Tensor:
    return tf.transpose(tf.math.top_k(tf.transpose(x), count).values)


def beside(vectors: list[Tensor]) -> Tensor:
    return tf.stack(vectors, 1)


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    if not axes:
        return x
    means = tf.reduce_mean(x, list(axes))
    # An axis whose length the trace does not know can turn out to be empty.
    return tf.where(tf.size(x) > 0, means, tf.zeros_like(means))


def mean_square(x: Tensor, axes: Sequence[int]) -> Tensor:
    return mean(tf.square(tf.cast(x, tf.float32)), axes)


def sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tf.reduce_sum(x, list(axes)) if axes else x


def max(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tf.reduce_max(x, list(axes)) if axes else x


def mapped(function: Callable[[Tensor], Tensor], x: Any) -> Tensor:
    # Keras' cross-entropies look in these two places for the logits.
    logits = getattr(x, "_keras_logits", None)
    is_traced = logits is None and tf.is_symbolic_tensor(x)
    if is_traced and x.op.type in ("Sigmoid", "Softmax"):
        return getattr(tf.nn, x.op.type.lower())(function(x.op.inputs[0]))
    result: Any = function(x)
    if logits is not None:
        result._keras_logits = function(logits)
    return result


def with_gradient_hook(hook: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    @tf.custom_gradient
    def identity(x: Tensor) -> Any:
        return tf.identity(x), lambda gradient: hook(tf.convert_to_tensor(gradient))

    return identity(x)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function
