"""Clipped SGD."""

from typing import Unpack

import keras

from keras_clipada._clipping.clippers import ClipLevel
from keras_clipada._types import ClipMode, JitCompile
from keras_clipada.optimizers._arguments import Variant, own_arguments
from keras_clipada.optimizers._signatures import (
    DEFAULT_GLOBAL,
    DEFAULT_LEVEL,
    ClipOptions,
    LearningRate,
    Multipliers,
    RateCapArgument,
)
from keras_clipada.optimizers.paper import PaperOptimizer


@keras.saving.register_keras_serializable("keras_clipada")
class ClipSGD(PaperOptimizer):
    """SGD on clipped gradients: the paper's Algorithm 3 with eta = 0 and b0 = 1.

        x = x - learning_rate * min(1, clip_level / |g|) * g

    Momentum is an average, as in Adam: Keras' `SGD(rate, momentum)` corresponds to
    `ClipSGD(rate / (1 - momentum), beta_1=momentum)`.

    `help(keras_clipada.optimizers)` explains the arguments.
    """

    _variant = Variant("SGD", clips=True)

    def __init__(
        self,
        learning_rate: LearningRate = 0.1,
        *,
        clip_level: ClipLevel = DEFAULT_LEVEL,
        clip_mode: ClipMode = DEFAULT_GLOBAL,
        skip_above: float | None = None,
        beta_1: float = 0.0,
        learning_rate_multipliers: Multipliers = None,
        rate_cap: RateCapArgument = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[ClipOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))
