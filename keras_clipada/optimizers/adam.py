"""The Adam family: Algorithm 4 and its special cases."""

from typing import Unpack

import keras

from keras_clipada._types import ClipMode, Mode
from keras_clipada.optimizers._arguments import (
    DEFAULT_LEVEL,
    DEFAULT_VARIABLE,
    ClipLevel,
    ClipOptions,
    ClipOptionsWithoutDecay,
    Eta,
    JitCompile,
    KerasOptions,
    LearningRate,
    Multipliers,
    Variant,
    own_arguments,
)
from keras_clipada.optimizers.paper import PaperOptimizer


@keras.saving.register_keras_serializable("keras_clipada")
class ClipAdam(PaperOptimizer):
    """Adam on clipped gradients: Algorithm 4 of arXiv:2406.04443 with eta = 1.

        c   = min(1, clip_level / |g|) * g
        m   = beta_1 * m + (1 - beta_1) * c
        b^2 = beta_2 * b^2 + (1 - beta_2) * c^2
        x   = x - learning_rate * m / (b + epsilon)

    This is the one to try first. With `clip_level=None` it is Keras' `Adam`.

    Args:
        learning_rate: A number or a Keras schedule.
        clip_level: The largest norm that is let through: a positive number, `"auto"` to
            raise 1 where that is too low, a `QuantileClipLevel`, a `RelativeClipLevel`,
            a Keras schedule, a `keras.Variable`, or `None` for no clipping. `"auto"`
            also scales gradients down while they are usually above both 1 and `b0`.
        clip_mode: What one norm covers: `"global"` (all variables), `"variable"`,
            `"unit"` (one index of a variable's last axis) or `"coordinate"`. If none is
            given, it is `"global"` for `clip_level="auto"`, and otherwise `"variable"`.
        skip_above: A factor of at least 1. An update is skipped if its global norm is
            above that many times the largest that clipping would leave.
        b0: The first value of b, which divides each step.
        accumulator_mode: What one b covers: `"global"`, `"variable"` or `"coordinate"`.
        beta_1: Momentum: the decay of the gradients' average, in [0, 1).
        beta_2: The decay of b^2, in [0, 1).
        epsilon: Added to b. It may be 0, and 0 / 0 is then a zero step.
        bias_correction: Whether to make up for the averages starting at zero.
        learning_rate_multipliers: A dict from regular expressions to factors. The first
            that is found in a variable's `path` scales its step and its weight decay.
        skip_nonfinite: Whether a NaN or an infinity in a gradient skips the update.
        track_variables: Whether to keep each variable's norm, in `variable_norms`.
        jit_compile: On TensorFlow, whether XLA compiles the step. `"auto"` compiles it
            inside a `tf.function`, for at most 500 variables, where XLA can run it.
        **kwargs: Keras' options, such as `weight_decay` and
            `gradient_accumulation_steps`. `clipnorm`, `global_clipnorm` and `clipvalue`
            are other ways to write `clip_level` and `clip_mode`.

    Examples:
        >>> import keras
        >>> from keras_clipada import ClipAdam
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        >>> model.compile(optimizer=ClipAdam(1e-3, clip_level="auto"), loss="mse")
    """

    _variant = Variant("Adam", clips=True)

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        *,
        clip_level: ClipLevel = DEFAULT_LEVEL,
        clip_mode: ClipMode = DEFAULT_VARIABLE,
        skip_above: float | None = None,
        b0: float = 0.0,
        accumulator_mode: Mode = "coordinate",
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        bias_correction: bool = True,
        learning_rate_multipliers: Multipliers = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[ClipOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))


@keras.saving.register_keras_serializable("keras_clipada")
class ClipAdamW(PaperOptimizer):
    """`ClipAdam` with the default weight decay of Keras' `AdamW`.

    The decay is apart from the gradient, so it is not clipped.

    Args:
        learning_rate: A number or a Keras schedule.
        clip_level: The largest norm that is let through: a positive number, `"auto"` to
            raise 1 where that is too low, a `QuantileClipLevel`, a `RelativeClipLevel`,
            a Keras schedule, a `keras.Variable`, or `None` for no clipping. `"auto"`
            also scales gradients down while they are usually above both 1 and `b0`.
        clip_mode: What one norm covers: `"global"` (all variables), `"variable"`,
            `"unit"` (one index of a variable's last axis) or `"coordinate"`. If none is
            given, it is `"global"` for `clip_level="auto"`, and otherwise `"variable"`.
        skip_above: A factor of at least 1. An update is skipped if its global norm is
            above that many times the largest that clipping would leave.
        b0: The first value of b, which divides each step.
        accumulator_mode: What one b covers: `"global"`, `"variable"` or `"coordinate"`.
        beta_1: Momentum: the decay of the gradients' average, in [0, 1).
        beta_2: The decay of b^2, in [0, 1).
        epsilon: Added to b. It may be 0, and 0 / 0 is then a zero step.
        bias_correction: Whether to make up for the averages starting at zero.
        weight_decay: Each step shrinks the weights by this times the learning rate.
        learning_rate_multipliers: A dict from regular expressions to factors. The first
            that is found in a variable's `path` scales its step and its weight decay.
        skip_nonfinite: Whether a NaN or an infinity in a gradient skips the update.
        track_variables: Whether to keep each variable's norm, in `variable_norms`.
        jit_compile: On TensorFlow, whether XLA compiles the step. `"auto"` compiles it
            inside a `tf.function`, for at most 500 variables, where XLA can run it.
        **kwargs: Keras' options, such as `use_ema` and `gradient_accumulation_steps`.
            `clipnorm`, `global_clipnorm` and `clipvalue` are other ways to write
            `clip_level` and `clip_mode`.
    """

    _variant = Variant("Adam", clips=True)

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        *,
        clip_level: ClipLevel = DEFAULT_LEVEL,
        clip_mode: ClipMode = DEFAULT_VARIABLE,
        skip_above: float | None = None,
        b0: float = 0.0,
        accumulator_mode: Mode = "coordinate",
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        bias_correction: bool = True,
        weight_decay: float | None = 0.004,
        learning_rate_multipliers: Multipliers = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[ClipOptionsWithoutDecay],
    ) -> None:
        super().__init__(**own_arguments(locals()))


@keras.saving.register_keras_serializable("keras_clipada")
class ClipRAdam(PaperOptimizer):
    """Clipped, reweighted Adam: the paper's Algorithm 4 without delay.

    "R" means reweighted, not Rectified Adam: `eta` multiplies each square that enters
    b^2. `eta="lr_squared"` makes b proportional to the learning rate, which then nearly
    cancels.

    Args:
        learning_rate: A number or a Keras schedule.
        clip_level: The largest norm that is let through: a positive number, `"auto"` to
            raise 1 where that is too low, a `QuantileClipLevel`, a `RelativeClipLevel`,
            a Keras schedule, a `keras.Variable`, or `None` for no clipping. `"auto"`
            also scales gradients down while they are usually above both 1 and `b0`.
        clip_mode: What one norm covers: `"global"` (all variables), `"variable"`,
            `"unit"` (one index of a variable's last axis) or `"coordinate"`. If none is
            given, it is `"global"` for `clip_level="auto"`, and otherwise `"variable"`.
        skip_above: A factor of at least 1. An update is skipped if its global norm is
            above that many times the largest that clipping would leave.
        eta: The weight of each squared gradient in b^2: a number >= 0, or
            `"lr_squared"` for the square of that step's learning rate.
        b0: The first value of b, which divides each step.
        accumulator_mode: What one b covers: `"global"`, `"variable"` or `"coordinate"`.
        beta_1: Momentum: the decay of the gradients' average, in [0, 1).
        beta_2: The decay of b^2, in [0, 1).
        epsilon: Added to b. It may be 0, and 0 / 0 is then a zero step.
        bias_correction: Whether to make up for the averages starting at zero.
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

    _variant = Variant("Adam", clips=True, reweights=True)

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        *,
        clip_level: ClipLevel = DEFAULT_LEVEL,
        clip_mode: ClipMode = DEFAULT_VARIABLE,
        skip_above: float | None = None,
        eta: Eta = 1.0,
        b0: float = 0.0,
        accumulator_mode: Mode = "coordinate",
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        bias_correction: bool = True,
        learning_rate_multipliers: Multipliers = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[ClipOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))


@keras.saving.register_keras_serializable("keras_clipada")
class ClipRAdamD(PaperOptimizer):
    """Clipped, reweighted Adam with delay: the paper's Algorithm 4.

    "R" means reweighted, not Rectified Adam. Each step divides by a b that has not
    seen its gradient, so a coordinate that has long been zero, such as a rare token's,
    takes a huge step once `b0` has decayed. Prefer `ClipAdam`.

    Args:
        learning_rate: A number or a Keras schedule.
        clip_level: The largest norm that is let through: a positive number, `"auto"` to
            raise 1 where that is too low, a `QuantileClipLevel`, a `RelativeClipLevel`,
            a Keras schedule, a `keras.Variable`, or `None` for no clipping. `"auto"`
            also scales gradients down while they are usually above both 1 and `b0`.
        clip_mode: What one norm covers: `"global"` (all variables), `"variable"`,
            `"unit"` (one index of a variable's last axis) or `"coordinate"`. If none is
            given, it is `"global"` for `clip_level="auto"`, and otherwise `"variable"`.
        skip_above: A factor of at least 1. An update is skipped if its global norm is
            above that many times the largest that clipping would leave.
        eta: The weight of each squared gradient in b^2: a number >= 0, or
            `"lr_squared"` for the square of that step's learning rate.
        b0: The first value of b, which divides each step. It must be positive.
        accumulator_mode: What one b covers: `"global"`, `"variable"` or `"coordinate"`.
        beta_1: Momentum: the decay of the gradients' average, in [0, 1).
        beta_2: The decay of b^2, in [0, 1).
        epsilon: Added to b. It may be 0, and 0 / 0 is then a zero step.
        bias_correction: Whether to make up for the averages starting at zero.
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

    _variant = Variant("Adam", clips=True, reweights=True, delayed=True)

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        *,
        clip_level: ClipLevel = DEFAULT_LEVEL,
        clip_mode: ClipMode = DEFAULT_VARIABLE,
        skip_above: float | None = None,
        eta: Eta = 1.0,
        b0: float = 0.01,
        accumulator_mode: Mode = "coordinate",
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        bias_correction: bool = False,
        learning_rate_multipliers: Multipliers = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[ClipOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))


@keras.saving.register_keras_serializable("keras_clipada")
class RAdamD(PaperOptimizer):
    """Reweighted Adam with delay: `ClipRAdamD` without clipping, and with its hazard.

    "R" means reweighted, not Rectified Adam.

    Args:
        learning_rate: A number or a Keras schedule.
        eta: The weight of each squared gradient in b^2: a number >= 0, or
            `"lr_squared"` for the square of that step's learning rate.
        b0: The first value of b, which divides each step. It must be positive.
        accumulator_mode: What one b covers: `"global"`, `"variable"` or `"coordinate"`.
        beta_1: Momentum: the decay of the gradients' average, in [0, 1).
        beta_2: The decay of b^2, in [0, 1).
        epsilon: Added to b. It may be 0, and 0 / 0 is then a zero step.
        bias_correction: Whether to make up for the averages starting at zero.
        learning_rate_multipliers: A dict from regular expressions to factors. The first
            that is found in a variable's `path` scales its step and its weight decay.
        skip_nonfinite: Whether a NaN or an infinity in a gradient skips the update.
        track_variables: Whether to keep each variable's norm, in `variable_norms`.
        jit_compile: On TensorFlow, whether XLA compiles the step. `"auto"` compiles it
            inside a `tf.function`, for at most 500 variables, where XLA can run it.
        **kwargs: Keras' options, such as `weight_decay` and
            `gradient_accumulation_steps`.
    """

    _variant = Variant("Adam", reweights=True, delayed=True)

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        *,
        eta: Eta = 1.0,
        b0: float = 0.01,
        accumulator_mode: Mode = "coordinate",
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        bias_correction: bool = False,
        learning_rate_multipliers: Multipliers = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[KerasOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))
