"""Connects our step to Keras' optimizer, which has no public hook for it.

Keras' own clipping hook runs before the sum over replicas, so it cannot be used.
"""

from collections.abc import Sequence
from typing import Any

import keras

from keras_clipada._keras import internals
from keras_clipada._types import HALF_PRECISION, Tensor, Variable


class HookedOptimizer(keras.optimizers.Optimizer):
    """Routes the middle of Keras' `apply` to our step.

    Keras still builds, drops missing gradients, unscales, applies constraints and
    counts `iterations`. `ClipadaOptimizer` supplies `_step` and `_step_parts`.
    """

    def add_variable(
        self,
        shape: Sequence[int],
        initializer: Any = "zeros",
        dtype: Any = None,
        aggregation: str = "none",
        layout: Any = None,
        name: str | None = None,
    ) -> keras.Variable:
        """Add a variable to the optimizer's state, in at least float32."""
        # Keras swaps moving averages with the weights, so their types must agree.
        is_average = name is not None and name.endswith("_average")
        if keras.backend.standardize_dtype(dtype) in HALF_PRECISION and not is_average:
            dtype = "float32"
        return super().add_variable(
            shape, initializer, dtype, aggregation, layout, name
        )

    def _backend_apply_gradients(
        self, grads: Sequence[Tensor], trainable_variables: Sequence[Variable]
    ) -> None:
        batch = internals.in_build_order(self, grads, trainable_variables)
        self._step.take(batch, self._step_parts())
