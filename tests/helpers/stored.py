"""Optimizers whose state the tests save, and a description of that state."""

import keras
import numpy as np

from helpers import make
from keras_clipada import Clipped, QuantileClipLevel, WarmupLinearDecay

# An epoch is four batches, so a window of three is saved half full.
OPTIMIZERS = {
    "adam": lambda: make(
        "ClipAdam",
        WarmupLinearDecay(0.05, 20),
        clip_level="auto",
        gradient_accumulation_steps=3,
    ),
    "adagrad": lambda: make("ClipRAdaGradD", clip_level=QuantileClipLevel(0.4, 1.5)),
    "factored": lambda: make("ClipRAdaGradD", b0=0.1, accumulator_mode="factored"),
    "wrapped": lambda: Clipped(
        keras.optimizers.Nadam(
            WarmupLinearDecay(0.05, 20), gradient_accumulation_steps=3
        ),
        clip_level="auto",
    ),
}


def listing(optimizer):
    """Describe the state for a float32 kernel and a float16 bias."""
    optimizer.build(
        [
            keras.Variable(np.zeros((3, 2)), dtype="float32", name="kernel"),
            keras.Variable(np.zeros(2), dtype="float16", name="bias"),
        ]
    )
    # A count is as wide as the backend's integers.
    return ", ".join(
        f"{v.name} {'int' if 'int' in v.dtype else v.dtype} {list(v.shape)}"
        for v in optimizer.variables
    )
