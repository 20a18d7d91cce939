"""Keras' moving average of the weights (EMA), inside our compiled step."""

import keras

from keras_clipada._backends import internals, ops
from keras_clipada._backends.protocol import Runner


def average_weights(optimizer: keras.optimizers.Optimizer, runner: Runner) -> None:
    """Move the averages on by one batch, and set the weights to them when due."""
    averages = internals.update_averages(optimizer)

    def overwrite() -> None:
        variables = internals.model_variables(optimizer)
        for variable, average in zip(variables, averages, strict=True):
            if average is not None:
                ops.assign(variable, ops.read(average))

    if optimizer.ema_overwrite_frequency:
        batches = ops.read(internals.batch_count(optimizer))
        windows = batches // (optimizer.gradient_accumulation_steps or 1)
        runner.when((windows + 1) % optimizer.ema_overwrite_frequency == 0, overwrite)
