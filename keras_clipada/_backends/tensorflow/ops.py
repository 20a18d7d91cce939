"""Tensors and variables on TensorFlow."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_clipada._backends.protocols.ops import Function
from keras_clipada._backends.tensorflow import branches
from keras_clipada._backends.tensorflow.branches import is_under_xla, native
from keras_clipada._backends.tensorflow.in_place import opaque
from keras_clipada._backends.tensorflow.sparse import DivisibleSlices
from keras_clipada._types import Condition, Operand, Shape, Tensor, Variable

argmax = tf.argmax
clip = tf.clip_by_value
concatenate = partial(tf.concat, axis=-1)
compute_if = branches.compute_if
exp = tf.exp
expm1 = tf.math.expm1
fused_kernel = None
isfinite = tf.math.is_finite
max = tf.reduce_max
log = tf.math.log
maximum = tf.maximum
minimum = tf.minimum
reshape = tf.reshape
row_sums = partial(tf.reduce_sum, axis=-1)
any = tf.reduce_any
split = tf.split
sqrt = tf.sqrt
stack = tf.stack
sum = tf.reduce_sum


def cast(x: Any, dtype: str) -> Tensor:
    return tf.cast(x, dtype) if tf.is_tensor(x) else tf.constant(x, dtype)


def where(condition: Condition, x: Any, y: Any) -> Tensor:
    dtype = x.dtype if tf.is_tensor(x) else y.dtype
    return tf.where(condition, cast(x, dtype), cast(y, dtype))


def peek(condition: Condition) -> bool | None:
    return condition if isinstance(condition, bool) else None


def is_concrete(x: Tensor) -> bool:
    return tf.executing_eagerly()


def indexer(x: Tensor) -> Callable[[int], Tensor]:
    entries = cache(lambda: tf.unstack(x))
    return lambda index: entries()[index]


def sum_of_squares(x: Tensor) -> Tensor:
    # One kernel, and no array of squares, where the step is not compiled.
    return 2 * tf.nn.l2_loss(x)


def column_squares(x: Tensor, axes: int) -> Tensor:
    return tf.reduce_sum(x * x, axis=list(range(len(x.shape) - axes)))


def margin_squares(x: Tensor, scale: Tensor | None, axes: int) -> tuple[Tensor, Tensor]:
    def squares(x: Tensor, scale: Tensor | None) -> Tensor:
        return tf.square(x if scale is None else x * scale)

    # A CPU would write to memory any product that two results share.
    x = opaque(x)
    of_rows = tf.reduce_sum(squares(x, scale), list(range(-axes, 0)), keepdims=True)
    x, scale = opaque(x), None if scale is None else opaque(scale)
    return of_rows, tf.reduce_sum(squares(x, scale), list(range(len(x.shape) - axes)))


def row_ranges(x: Tensor) -> tuple[Tensor, Tensor]:
    return tf.reduce_min(x, axis=-1), tf.reduce_max(x, axis=-1)


def pick(gradient: Tensor, shape: Shape, at: tuple[int, ...]) -> Tensor:
    if not isinstance(gradient, tf.IndexedSlices):
        return tf.gather(tf.reshape(gradient, [-1]), tf.constant(at))
    width = math.prod(shape[1:])
    table = tf.reshape(gradient.values, [-1, width])
    columns = tf.gather(table, [i % width for i in at], axis=1)
    is_its_row = tf.equal(gradient.indices[:, None], [i // width for i in at])
    return tf.reduce_sum(where(is_its_row, columns, 0.0), axis=0)


def split_rows(gradient: Tensor) -> tuple[Tensor, Tensor | None]:
    if isinstance(gradient, tf.IndexedSlices):
        return gradient.values, gradient.indices
    return gradient, None


def with_values(gradient: Tensor, values: Tensor) -> Tensor:
    rows = split_rows(gradient)[1]
    return values if rows is None else tf.IndexedSlices(values, rows)


def read(variable: Variable, rows: Tensor | None = None) -> Tensor:
    if rows is None:
        return native(variable).read_value()
    return tf.gather(native(variable), rows)


read_copy = read


def copy(x: Tensor) -> Tensor:
    return x  # A variable that is written gets new memory, if a tensor shares its own.


def fetch(x: tf.Tensor) -> np.ndarray:
    return x.numpy()


def assign(variable: Variable, value: Operand) -> None:
    native(variable).assign(cast(value, variable.dtype))


def add(variable: Variable, change: Operand, rows: Tensor | None = None) -> None:
    change = cast(change, variable.dtype)
    if rows is None:
        native(variable).assign_add(change)
    else:
        native(variable).scatter_add(tf.IndexedSlices(change, rows))


def once_written(variable: Variable, value: Tensor, rows: Tensor | None) -> Tensor:
    # Under XLA the result depends on `variable`: it is NaN where that is.
    if not is_under_xla():
        return value
    return where(tf.math.is_nan(read(variable, rows)), math.nan, value)


def as_gradient(value: Any) -> Tensor:
    if isinstance(value, tf.IndexedSlices):
        values = as_gradient(value.values)
        return DivisibleSlices(values, value.indices, value.dense_shape)
    x = tf.convert_to_tensor(keras.ops.convert_to_tensor(value, sparse=False))
    return x if x.dtype == tf.float64 else tf.cast(x, tf.float32)


def building() -> AbstractContextManager[Any]:
    # `fit` builds in a trace that it then drops, with what `build` has assigned there:
    # ScheduleFreeAdamW would start from zeros. Under a strategy, it builds beforehand.
    return nullcontext() if tf.distribute.has_strategy() else tf.init_scope()


def entry_point(apply: Function) -> Function:
    # AutoGraph has nothing to convert here, and would take seconds to find out.
    return tf.autograph.experimental.do_not_convert(apply)
