"""The joint between our step and Keras' optimizer, which has no public hook for it.

Keras' own clipping hook runs before the sum over replicas, so it cannot be used.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from keras_clipada._backends import lists, ops
from keras_clipada._keras import internals
from keras_clipada._types import Gradients, Tensor, Variable

HALF_PRECISION = ("float16", "bfloat16")


def finite_overwrites(gradients: Gradients, variables: Sequence[Variable]) -> Gradients:
    """Where a "gradient" is its variable's next value, keep non-finite entries out.

    A float8 layer's `amax_history` is such a variable. Keras writes it before our step.
    """
    return [
        ops.where(ops.isfinite(g), g, ops.as_gradient(ops.read(v)))
        if g is not None and internals.is_overwritten(v)
        else g
        for g, v in zip(gradients, variables, strict=True)
    ]


@dataclass
class StoreView(Mapping[str, Any]):
    """Some entries of a file. Each is read when it is needed, to save memory."""

    store: Any
    shown: list[str]

    def __getitem__(self, key: str) -> Any:
        return self.store[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.shown)

    def __len__(self) -> int:
        return len(self.shown)


class HookedOptimizer(keras.optimizers.Optimizer):
    """Routes `apply` to `_take_step`.

    Keras' `apply` still builds, drops missing gradients, unscales, applies
    constraints and counts `iterations`. All that lies between is `_take_step`.
    """

    @ops.entry_point
    def apply(
        self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None
    ) -> None:
        """Update `trainable_variables` from their gradients."""
        grads = lists.as_gradients(grads)
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
        variables = trainable_variables or self._trainable_variables
        if self.skip_nonfinite and len(variables) == len(grads):
            grads = finite_overwrites(grads, variables)
        super().apply(grads, trainable_variables)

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
        self._take_step(internals.in_build_order(self, grads, trainable_variables))

    def _take_step(self, gradients: Gradients) -> None:
        """Take this replica's unscaled gradients for one batch."""
        raise NotImplementedError
