"""The AdaGrad family: Algorithms 1 to 3 and the variants between them."""

from typing import Unpack

import keras

from keras_clipada._types import ClipMode, Mode
from keras_clipada.optimizers._arguments import (
    DEFAULT_GLOBAL,
    DEFAULT_LEVEL,
    ClipLevel,
    ClipOptions,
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
class AdaGrad(PaperOptimizer):
    """AdaGrad with one step size for the whole model: the paper's Algorithm 1.

        b^2 = b^2 + |g|^2
        x   = x - learning_rate * g / b

    It does not clip, so one large gradient slows every later step. Keras' `Adagrad`
    is `accumulator_mode="coordinate"`.

    Args:
        learning_rate: A number or a Keras schedule.
        b0: The first value of b, which divides each step.
        accumulator_mode: What one b covers: `"global"`, `"variable"` or `"coordinate"`.
        beta_1: Momentum: the decay of the gradients' average, in [0, 1). At 0 no slot
            is made.
        epsilon: Added to b. It may be 0, and 0 / 0 is then a zero step.
        learning_rate_multipliers: A dict from regular expressions to factors. The first
            that is found in a variable's `path` scales its step and its weight decay.
        skip_nonfinite: Whether a NaN or an infinity in a gradient skips the update.
        track_variables: Whether to keep each variable's norm, in `variable_norms`.
        jit_compile: On TensorFlow, whether XLA compiles the step. `"auto"` compiles it
            inside a `tf.function`, for at most 500 variables, where XLA can run it.
        **kwargs: Keras' options, such as `weight_decay` and
            `gradient_accumulation_steps`.
    """

    _variant = Variant("AdaGrad")

    def __init__(
        self,
        learning_rate: LearningRate = 1.0,
        *,
        b0: float = 1.0,
        accumulator_mode: Mode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[KerasOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))


@keras.saving.register_keras_serializable("keras_clipada")
class AdaGradD(PaperOptimizer):
    """AdaGrad with delay: the paper's Algorithm 2.

    Each step divides by the b from before its own gradient. It does not clip, so one
    large gradient makes one large step.

    Args:
        learning_rate: A number or a Keras schedule.
        b0: The first value of b, which divides each step. It must be positive.
        accumulator_mode: What one b covers: `"global"`, `"variable"` or `"coordinate"`.
        beta_1: Momentum: the decay of the gradients' average, in [0, 1). At 0 no slot
            is made.
        epsilon: Added to b. It may be 0, and 0 / 0 is then a zero step.
        learning_rate_multipliers: A dict from regular expressions to factors. The first
            that is found in a variable's `path` scales its step and its weight decay.
        skip_nonfinite: Whether a NaN or an infinity in a gradient skips the update.
        track_variables: Whether to keep each variable's norm, in `variable_norms`.
        jit_compile: On TensorFlow, whether XLA compiles the step. `"auto"` compiles it
            inside a `tf.function`, for at most 500 variables, where XLA can run it.
        **kwargs: Keras' options, such as `weight_decay` and
            `gradient_accumulation_steps`.
    """

    _variant = Variant("AdaGrad", delayed=True)

    def __init__(
        self,
        learning_rate: LearningRate = 1.0,
        *,
        b0: float = 1.0,
        accumulator_mode: Mode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[KerasOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))


@keras.saving.register_keras_serializable("keras_clipada")
class RAdaGrad(PaperOptimizer):
    """Reweighted AdaGrad: b^2 grows by `eta * |g|^2`.

    It neither clips nor delays.

    Args:
        learning_rate: A number or a Keras schedule.
        eta: The weight of each squared gradient in b^2: a number >= 0, or
            `"lr_squared"` for the square of that step's learning rate.
        b0: The first value of b, which divides each step.
        accumulator_mode: What one b covers: `"global"`, `"variable"` or `"coordinate"`.
        beta_1: Momentum: the decay of the gradients' average, in [0, 1). At 0 no slot
            is made.
        epsilon: Added to b. It may be 0, and 0 / 0 is then a zero step.
        learning_rate_multipliers: A dict from regular expressions to factors. The first
            that is found in a variable's `path` scales its step and its weight decay.
        skip_nonfinite: Whether a NaN or an infinity in a gradient skips the update.
        track_variables: Whether to keep each variable's norm, in `variable_norms`.
        jit_compile: On TensorFlow, whether XLA compiles the step. `"auto"` compiles it
            inside a `tf.function`, for at most 500 variables, where XLA can run it.
        **kwargs: Keras' options, such as `weight_decay` and
            `gradient_accumulation_steps`.
    """

    _variant = Variant("AdaGrad", reweights=True)

    def __init__(
        self,
        learning_rate: LearningRate = 0.1,
        *,
        eta: Eta = "lr_squared",
        b0: float = 1.0,
        accumulator_mode: Mode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[KerasOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))


@keras.saving.register_keras_serializable("keras_clipada")
class RAdaGradD(PaperOptimizer):
    """Reweighted AdaGrad with delay: `ClipRAdaGradD` without clipping.

    Args:
        learning_rate: A number or a Keras schedule.
        eta: The weight of each squared gradient in b^2: a number >= 0, or
            `"lr_squared"` for the square of that step's learning rate.
        b0: The first value of b, which divides each step. It must be positive.
        accumulator_mode: What one b covers: `"global"`, `"variable"` or `"coordinate"`.
        beta_1: Momentum: the decay of the gradients' average, in [0, 1). At 0 no slot
            is made.
        epsilon: Added to b. It may be 0, and 0 / 0 is then a zero step.
        learning_rate_multipliers: A dict from regular expressions to factors. The first
            that is found in a variable's `path` scales its step and its weight decay.
        skip_nonfinite: Whether a NaN or an infinity in a gradient skips the update.
        track_variables: Whether to keep each variable's norm, in `variable_norms`.
        jit_compile: On TensorFlow, whether XLA compiles the step. `"auto"` compiles it
            inside a `tf.function`, for at most 500 variables, where XLA can run it.
        **kwargs: Keras' options, such as `weight_decay` and
            `gradient_accumulation_steps`.
    """

    _variant = Variant("AdaGrad", reweights=True, delayed=True)

    def __init__(
        self,
        learning_rate: LearningRate = 0.1,
        *,
        eta: Eta = "lr_squared",
        b0: float = 1.0,
        accumulator_mode: Mode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[KerasOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))


@keras.saving.register_keras_serializable("keras_clipada")
class ClipAdaGrad(PaperOptimizer):
    """AdaGrad on clipped gradients.

        c   = min(1, clip_level / |g|) * g
        b^2 = b^2 + |c|^2
        x   = x - learning_rate * c / (b + epsilon)

    Args:
        learning_rate: A number or a Keras schedule.
        clip_level: The largest norm that is let through: a positive number, `"auto"` to
            raise 1 where that is too low, a `QuantileClipLevel`, a `RelativeClipLevel`,
            a Keras schedule, a `keras.Variable`, or `None` for no clipping. `"auto"`
            also scales gradients down while they are usually above both 1 and `b0`.
        clip_mode: What one norm covers: `"global"` (all variables), `"variable"`,
            `"unit"` (one index of a variable's last axis) or `"coordinate"`.
        skip_above: A factor of at least 1. An update is skipped if its global norm is
            above that many times the largest that clipping would leave.
        b0: The first value of b, which divides each step.
        accumulator_mode: What one b covers: `"global"`, `"variable"` or `"coordinate"`.
        beta_1: Momentum: the decay of the gradients' average, in [0, 1). At 0 no slot
            is made.
        epsilon: Added to b. It may be 0, and 0 / 0 is then a zero step.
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

    _variant = Variant("AdaGrad", clips=True)

    def __init__(
        self,
        learning_rate: LearningRate = 1.0,
        *,
        clip_level: ClipLevel = DEFAULT_LEVEL,
        clip_mode: ClipMode = DEFAULT_GLOBAL,
        skip_above: float | None = None,
        b0: float = 1.0,
        accumulator_mode: Mode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[ClipOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))


@keras.saving.register_keras_serializable("keras_clipada")
class ClipAdaGradD(PaperOptimizer):
    """AdaGrad with delay, on clipped gradients: `ClipRAdaGradD` with `eta=1`.

    Args:
        learning_rate: A number or a Keras schedule.
        clip_level: The largest norm that is let through: a positive number, `"auto"` to
            raise 1 where that is too low, a `QuantileClipLevel`, a `RelativeClipLevel`,
            a Keras schedule, a `keras.Variable`, or `None` for no clipping. `"auto"`
            also scales gradients down while they are usually above both 1 and `b0`.
        clip_mode: What one norm covers: `"global"` (all variables), `"variable"`,
            `"unit"` (one index of a variable's last axis) or `"coordinate"`.
        skip_above: A factor of at least 1. An update is skipped if its global norm is
            above that many times the largest that clipping would leave.
        b0: The first value of b, which divides each step. It must be positive.
        accumulator_mode: What one b covers: `"global"`, `"variable"` or `"coordinate"`.
        beta_1: Momentum: the decay of the gradients' average, in [0, 1). At 0 no slot
            is made.
        epsilon: Added to b. It may be 0, and 0 / 0 is then a zero step.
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

    _variant = Variant("AdaGrad", clips=True, delayed=True)

    def __init__(
        self,
        learning_rate: LearningRate = 1.0,
        *,
        clip_level: ClipLevel = DEFAULT_LEVEL,
        clip_mode: ClipMode = DEFAULT_GLOBAL,
        skip_above: float | None = None,
        b0: float = 1.0,
        accumulator_mode: Mode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[ClipOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))


@keras.saving.register_keras_serializable("keras_clipada")
class ClipRAdaGrad(PaperOptimizer):
    """Reweighted AdaGrad on clipped gradients: `ClipRAdaGradD` without delay.

    Args:
        learning_rate: A number or a Keras schedule.
        clip_level: The largest norm that is let through: a positive number, `"auto"` to
            raise 1 where that is too low, a `QuantileClipLevel`, a `RelativeClipLevel`,
            a Keras schedule, a `keras.Variable`, or `None` for no clipping. `"auto"`
            also scales gradients down while they are usually above both 1 and `b0`.
        clip_mode: What one norm covers: `"global"` (all variables), `"variable"`,
            `"unit"` (one index of a variable's last axis) or `"coordinate"`.
        skip_above: A factor of at least 1. An update is skipped if its global norm is
            above that many times the largest that clipping would leave.
        eta: The weight of each squared gradient in b^2: a number >= 0, or
            `"lr_squared"` for the square of that step's learning rate.
        b0: The first value of b, which divides each step.
        accumulator_mode: What one b covers: `"global"`, `"variable"` or `"coordinate"`.
        beta_1: Momentum: the decay of the gradients' average, in [0, 1). At 0 no slot
            is made.
        epsilon: Added to b. It may be 0, and 0 / 0 is then a zero step.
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

    _variant = Variant("AdaGrad", clips=True, reweights=True)

    def __init__(
        self,
        learning_rate: LearningRate = 0.1,
        *,
        clip_level: ClipLevel = DEFAULT_LEVEL,
        clip_mode: ClipMode = DEFAULT_GLOBAL,
        skip_above: float | None = None,
        eta: Eta = "lr_squared",
        b0: float = 1.0,
        accumulator_mode: Mode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[ClipOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))


@keras.saving.register_keras_serializable("keras_clipada")
class ClipRAdaGradD(PaperOptimizer):
    """Clipped, reweighted AdaGrad with delay: Algorithm 3 of arXiv:2406.04443.

        c   = min(1, clip_level / |g|) * g
        x   = x - learning_rate * c / (b + epsilon)
        b^2 = b^2 + eta * |c|^2

    By default its state is a few scalars, whatever the size of the model.

    Args:
        learning_rate: The paper's gamma: a number or a Keras schedule.
        clip_level: The paper's lambda, the largest norm that is let through: a positive
            number, `"auto"` to raise 1 where that is too low, a `QuantileClipLevel`, a
            `RelativeClipLevel`, a Keras schedule, a `keras.Variable`, or `None` for no
            clipping. `"auto"` also scales gradients down while they are usually above
            both 1 and `b0`.
        clip_mode: What one norm covers: `"global"` (all variables), `"variable"`,
            `"unit"` (one index of a variable's last axis) or `"coordinate"`.
        skip_above: A factor of at least 1. An update is skipped if its global norm is
            above that many times the largest that clipping would leave.
        eta: The weight of each squared gradient in b^2: a number >= 0, or
            `"lr_squared"` for the square of that step's learning rate.
        b0: The first value of b, which divides each step. It must be positive.
        accumulator_mode: What one b covers: `"global"`, `"variable"` or `"coordinate"`.
        beta_1: Momentum: the decay of the gradients' average, in [0, 1). At 0 no slot
            is made.
        epsilon: Added to b. It may be 0, and 0 / 0 is then a zero step.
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
        >>> from keras_clipada import ClipRAdaGradD
        >>> x = keras.Variable([0.0, 0.0])
        >>> optimizer = ClipRAdaGradD(1.0, clip_level=1.0, b0=2.0)
        >>> optimizer.apply([keras.ops.array([30.0, 40.0])], [x])
        >>> [round(float(value), 4) for value in x.numpy()]
        [-0.3, -0.4]
    """

    _variant = Variant("AdaGrad", clips=True, reweights=True, delayed=True)

    def __init__(
        self,
        learning_rate: LearningRate = 0.1,
        *,
        clip_level: ClipLevel = DEFAULT_LEVEL,
        clip_mode: ClipMode = DEFAULT_GLOBAL,
        skip_above: float | None = None,
        eta: Eta = "lr_squared",
        b0: float = 1.0,
        accumulator_mode: Mode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[ClipOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))
