"""The AdaGrad family: Algorithms 1 to 3 and the variants between them."""

from typing import Unpack

import keras

from keras_clipada._clipping.clippers import ClipLevel
from keras_clipada._types import AccumulatorMode, ClipMode, JitCompile
from keras_clipada.optimizers._arguments import Variant, own_arguments
from keras_clipada.optimizers._signatures import (
    DEFAULT_GLOBAL,
    DEFAULT_LEVEL,
    ClipOptions,
    Eta,
    KerasOptions,
    LearningRate,
    Multipliers,
    RateCapArgument,
)
from keras_clipada.optimizers.paper import PaperOptimizer


@keras.saving.register_keras_serializable("keras_clipada")
class AdaGrad(PaperOptimizer):
    """AdaGrad with one step size for the whole model: the paper's Algorithm 1.

        b^2 = b^2 + |g|^2
        x   = x - learning_rate * g / b

    It does not clip, so one large gradient slows every later step. Keras' `Adagrad`
    is `accumulator_mode="coordinate"`.

    `help(keras_clipada.optimizers)` explains the arguments.
    """

    _variant = Variant("AdaGrad")

    def __init__(
        self,
        learning_rate: LearningRate = 1.0,
        *,
        b0: float = 1.0,
        accumulator_mode: AccumulatorMode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        rate_cap: RateCapArgument = None,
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

    `help(keras_clipada.optimizers)` explains the arguments.
    """

    _variant = Variant("AdaGrad", delayed=True)

    def __init__(
        self,
        learning_rate: LearningRate = 1.0,
        *,
        b0: float = 1.0,
        accumulator_mode: AccumulatorMode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        rate_cap: RateCapArgument = None,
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

    `help(keras_clipada.optimizers)` explains the arguments.
    """

    _variant = Variant("AdaGrad", reweights=True)

    def __init__(
        self,
        learning_rate: LearningRate = 0.1,
        *,
        eta: Eta = "lr_squared",
        b0: float = 1.0,
        accumulator_mode: AccumulatorMode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        rate_cap: RateCapArgument = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[KerasOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))


@keras.saving.register_keras_serializable("keras_clipada")
class RAdaGradD(PaperOptimizer):
    """Reweighted AdaGrad with delay: `ClipRAdaGradD` without clipping.

    `help(keras_clipada.optimizers)` explains the arguments.
    """

    _variant = Variant("AdaGrad", reweights=True, delayed=True)

    def __init__(
        self,
        learning_rate: LearningRate = 0.1,
        *,
        eta: Eta = "lr_squared",
        b0: float = 1.0,
        accumulator_mode: AccumulatorMode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        rate_cap: RateCapArgument = None,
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

    `help(keras_clipada.optimizers)` explains the arguments.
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
        accumulator_mode: AccumulatorMode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        rate_cap: RateCapArgument = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[ClipOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))


@keras.saving.register_keras_serializable("keras_clipada")
class ClipAdaGradD(PaperOptimizer):
    """AdaGrad with delay, on clipped gradients: `ClipRAdaGradD` with `eta=1`.

    `help(keras_clipada.optimizers)` explains the arguments.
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
        accumulator_mode: AccumulatorMode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        rate_cap: RateCapArgument = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[ClipOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))


@keras.saving.register_keras_serializable("keras_clipada")
class ClipRAdaGrad(PaperOptimizer):
    """Reweighted AdaGrad on clipped gradients: `ClipRAdaGradD` without delay.

    `help(keras_clipada.optimizers)` explains the arguments.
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
        accumulator_mode: AccumulatorMode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        rate_cap: RateCapArgument = None,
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

    By default its state is a few scalars, whatever the size of the model. With
    `accumulator_mode="factored"` it is still small, and a network trains far better.
    The paper's theorems cover only the default.

    `help(keras_clipada.optimizers)` explains the arguments.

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
        accumulator_mode: AccumulatorMode = "global",
        beta_1: float = 0.0,
        epsilon: float = 1e-7,
        learning_rate_multipliers: Multipliers = None,
        rate_cap: RateCapArgument = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[ClipOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))
