"""Keras' moving average of the weights (EMA), inside our compiled step."""

from functools import partial

import keras

from keras_clipada._backends import ops
from keras_clipada._backends.protocols.runner import Runner
from keras_clipada._keras import internals
from keras_clipada._saving.variables import AverageMasters, iterations
from keras_clipada._step.weights import Weights, read_through
from keras_clipada._types import Tensor


def average_weights(
    optimizer: keras.optimizers.Optimizer,
    weights: Weights,
    masters: AverageMasters,
    runner: Runner,
) -> None:
    """Move the averages on by one batch, and set the weights to them when due."""
    if masters.variables:
        values = list(map(weights.read, range(len(weights.variables))))
        advance(optimizer, masters, values)
    else:
        internals.update_averages(optimizer)
    if frequency := optimizer.ema_overwrite_frequency:
        is_due = (iterations(optimizer) + 1) % frequency == 0
        runner.when(is_due, partial(_overwrite, optimizer, weights, masters))


def advance(
    optimizer: keras.optimizers.Optimizer, masters: AverageMasters, values: list[Tensor]
) -> None:
    """Move the averages towards `values`, in float32: half precision would stall."""
    has_begun = iterations(optimizer) != 0
    for x, average in zip(values, internals.averages(optimizer), strict=True):
        if average is None:
            continue
        master, dtype = masters.of(average), internals.wide_dtype([average])
        x, old = ops.cast(x, dtype), read_through(average, master, dtype)
        new = ops.where(has_begun, old + (x - old) * (1 - optimizer.ema_momentum), x)
        ops.assign(average, new)
        if master is not None:
            ops.assign(master, new)


def _overwrite(
    optimizer: keras.optimizers.Optimizer, weights: Weights, masters: AverageMasters
) -> None:
    for index, average in enumerate(internals.averages(optimizer)):
        if average is not None:
            dtype = internals.wide_dtype([average])
            weights.write(index, read_through(average, masters.of(average), dtype))
