"""A model on TensorFlow: its gradients."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import tensorflow as tf

from keras_clipada._backends.protocols.models import RowSquares, map_batch
from keras_clipada._backends.tensorflow.ops import as_gradient, cast, sum_of_squares
from keras_clipada._keras import internals
from keras_clipada._types import Tensor


def _gradient(
    model: keras.Model, batch: Any, scale: Any
) -> tuple[Tensor, list[Tensor]]:
    x, y, sample_weight = batch
    weights = [v.value for v in model.trainable_variables]
    with tf.GradientTape() as tape:
        loss = model.compute_loss(x, y, model(x, training=False), sample_weight)
        loss *= cast(scale, internals.dtype_of(loss))
    gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
    return loss, [as_gradient(tf.convert_to_tensor(g)) for g in gradients]


def gradients(function: Callable[[list[Any]], Any], values: list[Any]) -> list[Tensor]:
    values = list(map(tf.identity, values))
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(values)
        result = function(values)
    found = tape.gradient(result, values, unconnected_gradients="zero")
    return list(map(tf.convert_to_tensor, found))


def compiled(
    model: keras.Model, function: Callable[..., Any], as_in_step: bool = False
) -> Callable[..., Any]:
    if not model.run_eagerly:
        uses_xla = bool(as_in_step and model.jit_compile)
        function = tf.function(function, reduce_retracing=True, jit_compile=uses_xla)
    if not tf.distribute.has_strategy():
        return function

    def outside_the_scope(*args: Any) -> Any:
        # A strategy's scope holds for one thread, and TensorFlow has no call to leave
        # it. Outside, variables read as their first copy, and the loss is not divided.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *args).result()

    return outside_the_scope


def gradient_function(model: keras.Model) -> Callable[..., list[Tensor]]:
    traced = compiled(model, lambda batch, scale: _gradient(model, batch, scale)[1])
    return lambda *batch, scale=1.0: traced(batch, tf.constant(scale))


def row_squares(model: keras.Model) -> RowSquares:
    def of_rows(rows: Any, scale: tf.Tensor, factor: tf.Tensor) -> Tensor:
        def of_row(row: Tensor) -> Tensor:
            loss, gradients = _gradient(
                model, map_batch(lambda a: tf.gather(a, [row]), rows), scale
            )
            squares = [
                sum_of_squares(g * cast(factor, internals.dtype_of(g)))
                for g in gradients
            ]
            return tf.stack([cast(x, dtype) for x in (*squares, loss)])

        # `tf.vectorized_map` is no faster on a CPU, and fails on recurrent layers.
        count = tf.shape(keras.tree.flatten(rows)[0])[0]
        return tf.map_fn(of_row, tf.range(count), fn_output_signature=dtype)

    dtype = internals.wide_dtype(model.trainable_variables)
    traced = compiled(model, of_rows, as_in_step=True)
    return lambda rows, scale, factor: traced(
        map_batch(tf.constant, rows), tf.constant(scale), tf.constant(factor)
    )
