"""Any Keras optimizer behind our clipping, skipping and monitor."""

from collections.abc import Sequence
from typing import Any, Unpack

import keras

from keras_clipada._clipping.clippers import ClipLevel
from keras_clipada._keras import internals
from keras_clipada._keras.wrapper import WrappingOptimizer
from keras_clipada._saving.layout import Layout, inner_layout
from keras_clipada._step.accumulation import InnerAccumulation
from keras_clipada._step.inner import Inner, InnerUpdater
from keras_clipada._step.parts import StepParts
from keras_clipada._step.step_lengths import FixedLengths, fixed_length
from keras_clipada._types import ClipMode, JitCompile, StepScalars
from keras_clipada.optimizers._arguments import check_wrapper_arguments, own_arguments
from keras_clipada.optimizers._signatures import (
    DEFAULT_GLOBAL,
    DEFAULT_LEVEL,
    RateCapArgument,
    WrapperOptions,
)
from keras_clipada.optimizers._wrappable import check_wrappable
from keras_clipada.optimizers.base import ClipadaOptimizer


@keras.saving.register_keras_serializable("keras_clipada")
class Clipped(ClipadaOptimizer, WrappingOptimizer):
    """Any Keras optimizer, fed with clipped gradients and kept from non-finite ones.

        c = min(1, clip_level / |g|) * g
        inner_optimizer.apply(c)

    It clips once, after the sums over replicas, sparse rows and accumulated batches.
    The rate, weight decay, EMA and accumulation are the inner optimizer's: set them
    there. `learning_rate` and `iterations` are the inner optimizer's too. A skipped
    update leaves its weights, slots and `iterations` as they were. `"auto"` treats
    Keras' adaptive optimizers as it treats Adam, and Keras' `SGD` as it treats SGD.

    `help(keras_clipada.optimizers)` explains the other arguments.

    Args:
        inner_optimizer: A Keras optimizer, or a subclass of your own, that does not
            clip. If it has trained, it keeps its state. The groups of a
            `MultiOptimizer` share one norm and one decision to skip.
        **kwargs: `name`. `clipnorm`, `global_clipnorm` and `clipvalue` are other ways
            to write `clip_level` and `clip_mode`.

    Examples:
        >>> import keras
        >>> from keras_clipada import Clipped
        >>> x = keras.Variable([0.0, 0.0])
        >>> optimizer = Clipped(keras.optimizers.SGD(1.0), clip_level=1.0)
        >>> optimizer.apply([keras.ops.array([30.0, 40.0])], [x])
        >>> [round(float(value), 4) for value in x.numpy()]
        [-0.6, -0.8]
    """

    def __init__(
        self,
        inner_optimizer: keras.optimizers.Optimizer,
        *,
        clip_level: ClipLevel = DEFAULT_LEVEL,
        clip_mode: ClipMode = DEFAULT_GLOBAL,
        skip_above: float | None = None,
        rate_cap: RateCapArgument = None,
        skip_nonfinite: bool = True,
        track_variables: bool = False,
        jit_compile: JitCompile = "auto",
        **kwargs: Unpack[WrapperOptions],
    ) -> None:
        ours, options = check_wrapper_arguments(own_arguments(locals()))
        check_wrappable(inner_optimizer, ours["rate_cap"])
        # Given a function, Keras makes no variable for the rate.
        super().__init__(
            ours, learning_rate=lambda: inner_optimizer.learning_rate, **options
        )
        self.inner_optimizer = inner_optimizer
        if inner_optimizer.built:
            self.build(internals.model_variables(inner_optimizer))
            self._copy_inner_count()

    def build(self, variables: Sequence[Any]) -> None:
        """Create the state for `variables`, unless the inner optimizer has its own."""
        if self.built:
            return
        super().build(variables)
        # A `MultiOptimizer` that is given a function finds its groups only now.
        check_wrappable(self.inner_optimizer, self.rate_cap)
        self._end_build()

    def _layout(self) -> Layout:
        return inner_layout(self.inner_optimizer)

    def _fixed_lengths(self) -> FixedLengths:
        return [
            (group, [length * x for x in internals.membership(group, self)])
            for group in internals.groups(self.inner_optimizer)
            if (length := fixed_length(group))
        ]

    def _step_parts(self) -> StepParts:
        inner = Inner(
            self.inner_optimizer,
            self._runner,
            self._step.overwritten,
            self._average_masters,
        )
        return StepParts(
            StepScalars(level=self._clip_config.level_at(inner.batch_count())),
            InnerAccumulation(inner) if inner.steps > 1 else None,
            InnerUpdater(inner, self._statistics.counters.updates, self._cap),
        )
