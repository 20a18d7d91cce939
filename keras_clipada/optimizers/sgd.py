"""Clipped SGD."""

from typing import Unpack

import keras

from keras_clipada._types import ClipMode
from keras_clipada.optimizers._arguments import (
    DEFAULT_GLOBAL,
    DEFAULT_LEVEL,
    ClipLevel,
    ClipOptions,
    JitCompile,
    LearningRate,
    Multipliers,
    Variant,
    own_arguments,
)
from keras_clipada.optimizers.paper import PaperOptimizer


@keras.saving.register_keras_serializable("keras_clipada")
class ClipSGD(PaperOptimizer):
    """SGD on clipped gradients: the paper's Algorithm 3 with eta = 0 and b0 = 1.

        x = x - learning_rate * min(1, clip_level / |g|) * g

    Momentum is an average, as in Adam: Keras' `SGD(rate, momentum)` corresponds to
    `ClipSGD(rate / (1 - momentum), beta_1=momentum)`.

    Args:
        learning_rate: A number or a Keras schedule.
        clip_level: The largest norm that is let through: a positive number, `"auto"` to
            raise 1 where that is too low, a `QuantileClipLevel`, a `RelativeClipLevel`,
            a Keras schedule, a `keras.Variable`, or `None` for no clipping. `"auto"`
            also bounds the step.
        clip_mode: What one norm covers: `"global"` (all variables), `"variable"`,
            `"unit"` (one index of a variable's last axis) or `"coordinate"`.
        skip_above: A factor of at least 1. An update is skipped if its global norm is
            above that many times the largest that clipping would leave.
        beta_1: Momentum: the decay of the gradients' average, in [0, 1). At 0 no slot
            is made.
        learning_rate_multipliers: A dict from regular expressions to factors. The first
            that is found in a variable's `path` scales its step and its weight decay.
        skip_nonfinite: Whether a NaN or an infinity in a gradient skips the update.
        track_variables: Whether to keep each variable's norm, in `variable_norms`.
        jit_compile: On TensorFlow, whether XLA compiles the step. `"auto"` compiles it
            inside a `tf.function`, for at most 500 variables, where XLA can run it.
        **kwargs: Keras' options, such as `weight_decay` and
            `gradient_accumulation_steps`. `clipnorm`, `global_clipnorm` and `clipvalue`
            are other ways to write `clip_level` and `clip_mode`.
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
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[ClipOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))
