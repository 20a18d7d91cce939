"""The Adam family: Algorithm 4 and its special cases."""

from typing import Unpack

import keras

from keras_clipada._clipping.clippers import ClipLevel
from keras_clipada._types import AccumulatorMode, ClipMode, JitCompile
from keras_clipada.optimizers._arguments import Variant, own_arguments
from keras_clipada.optimizers._signatures import (
    DEFAULT_LEVEL,
    DEFAULT_VARIABLE,
    ClipOptions,
    ClipOptionsWithoutDecay,
    Eta,
    KerasOptions,
    LearningRate,
    Multipliers,
    RateCapArgument,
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

    `help(keras_clipada.optimizers)` explains the arguments.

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
        accumulator_mode: AccumulatorMode = "coordinate",
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        bias_correction: bool = True,
        learning_rate_multipliers: Multipliers = None,
        rate_cap: RateCapArgument = None,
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

    `help(keras_clipada.optimizers)` explains the other arguments.

    Args:
        weight_decay: Each step shrinks the weights by this times the learning rate.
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
        accumulator_mode: AccumulatorMode = "coordinate",
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        bias_correction: bool = True,
        weight_decay: float | None = 0.004,
        learning_rate_multipliers: Multipliers = None,
        rate_cap: RateCapArgument = None,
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

    `help(keras_clipada.optimizers)` explains the arguments.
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
        accumulator_mode: AccumulatorMode = "coordinate",
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        bias_correction: bool = True,
        learning_rate_multipliers: Multipliers = None,
        rate_cap: RateCapArgument = None,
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

    `help(keras_clipada.optimizers)` explains the arguments.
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
        accumulator_mode: AccumulatorMode = "coordinate",
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        bias_correction: bool = False,
        learning_rate_multipliers: Multipliers = None,
        rate_cap: RateCapArgument = None,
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

    `help(keras_clipada.optimizers)` explains the arguments.
    """

    _variant = Variant("Adam", reweights=True, delayed=True)

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        *,
        eta: Eta = 1.0,
        b0: float = 0.01,
        accumulator_mode: AccumulatorMode = "coordinate",
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        bias_correction: bool = False,
        learning_rate_multipliers: Multipliers = None,
        rate_cap: RateCapArgument = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[KerasOptions],
    ) -> None:
        super().__init__(**own_arguments(locals()))
