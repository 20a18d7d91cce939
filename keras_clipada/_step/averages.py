"""Keras' moving average of the weights (EMA), inside our compiled step."""

import warnings
from functools import partial

import keras

from keras_clipada._backends import ops
from keras_clipada._backends.protocols.runner import Runner
from keras_clipada._keras import internals
from keras_clipada._step.accumulation import iterations
from keras_clipada._types import HALF_PRECISION, Variable


def average_weights(optimizer: keras.optimizers.Optimizer, runner: Runner) -> None:
    """Move the averages on by one batch, and set the weights to them when due."""
    averages = internals.update_averages(optimizer)
    if frequency := optimizer.ema_overwrite_frequency:
        is_due = (iterations(optimizer) + 1) % frequency == 0
        variables = internals.model_variables(optimizer)
        runner.when(is_due, partial(_overwrite, variables, averages))


def _overwrite(variables: list[Variable], averages: list[Variable | None]) -> None:
    for variable, average in zip(variables, averages, strict=True):
        if average is not None:
            ops.assign(variable, ops.read(average))


def warn_of_coarse_averages(optimizer: keras.optimizers.Optimizer) -> None:
    """Keras swaps an average with its variable, so it cannot have a wider type."""
    coarse = [
        variable
        for member in internals.with_nested(optimizer)
        if member.use_ema
        for variable in internals.model_variables(member)
        if internals.dtype_of(variable) in HALF_PRECISION
    ]
    if coarse:
        warnings.warn(
            "With `use_ema=True`, a half-precision variable has an average of the same "
            "type, which rounds small changes away and can stall. `fit` ends by "
            "setting the weights to their averages. Use a mixed policy such as "
            "'mixed_bfloat16', whose variables are float32. Received: "
            f"{internals.path(coarse[0])!r} of type {internals.dtype_of(coarse[0])}",
            stacklevel=2,
        )
