"""A model and data whose gradient norms are known in advance."""

import keras
import numpy as np

from helpers import fit

NORMS = [0.5, 0.25, 8.0, 0.75, 2.0, 0.5]


def linear_model(optimizer, name="linear", **options):
    """Return a model whose gradient is its input row: one entry for each variable."""
    inputs = keras.Input((2,))
    first = keras.layers.Dense(1, use_bias=False, name="first")(inputs[:, :1])
    second = keras.layers.Dense(1, use_bias=False, name=name)(inputs[:, 1:])
    model = keras.Model(inputs, first + second)
    model.compile(optimizer, lambda y, prediction: prediction[:, 0], **options)
    return model


def run(model, norms, *callbacks, **options):
    x = np.outer(norms, [0.6, 0.8]).astype("float32")
    return fit(model, (x, x[:, 0]), 1, callbacks=list(callbacks), **options).history
