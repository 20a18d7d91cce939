"""What a backend must supply for work on the rows of a batch: its first axis."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

import keras

from keras_clipada._types import Tensor

# A number of rows. On TensorFlow it is a tensor if the trace does not know it.
Count: TypeAlias = Any


class RowBackend(Protocol):
    """The names in each backend's `rows.py`. On a replica, a batch can be empty."""

    def dense(self, x: Any, /) -> Any:
        """Return an array, sparse or not, as a dense tensor, and others as they are."""

    def is_tensor(self, x: Any, /) -> bool: ...
    def count(self, x: Tensor, /) -> Count: ...
    def positions(self, count: Count, /) -> Tensor:
        """Return 0, 1, 2 and so on, as int32."""

    def fitted(self, x: Tensor, count: Count, otherwise: int = 0, /) -> Tensor:
        """Return `x` if it has `count` rows, or else `count` rows of `otherwise`."""

    def take(self, x: Tensor, positions: Tensor, /) -> Tensor: ...
    def order(self, x: Tensor, /) -> Tensor:
        """Return the positions that sort a vector. Equal entries keep their order."""

    def running_sum(self, x: Tensor, /) -> Tensor: ...
    def largest(self, x: Tensor, count: Count, /) -> Tensor:
        """Return the largest entries of each column, sorted, as the result's rows."""

    def beside(self, vectors: list[Tensor], /) -> Tensor:
        """Return a table with these columns."""

    def with_row(self, table: Tensor, value: float, /) -> Tensor:
        """Return the table with one more row, which is full of `value`."""

    # Reductions. With no axes, they return `x`.
    def mean(self, x: Tensor, axes: Sequence[int], /) -> Tensor: ...
    def mean_square(self, x: Tensor, axes: Sequence[int], /) -> Tensor:
        """Return the mean of the squares, worked out in float32."""

    def sum(self, x: Tensor, axes: Sequence[int], /) -> Tensor: ...
    def max(self, x: Tensor, axes: Sequence[int], /) -> Tensor: ...

    # Looking at a model.
    def trace(self) -> object:
        """Return an identifier of the loop body, branch or mapping being traced."""

    def eagerly(self) -> AbstractContextManager[Any]:
        """Return a scope in which constants are worked out now, even during a trace."""

    def mapped(self, function: Callable[[Tensor], Tensor], x: Tensor, /) -> Tensor:
        """Apply `function` to `x`, and to any logits that a loss takes instead."""

    def with_gradient_hook(
        self, hook: Callable[[Tensor], Tensor], x: Tensor, /
    ) -> Tensor:
        """Return `x`, such that the backward pass puts its gradient through `hook`."""

    @property
    def hooks_prevent_compiling(self) -> bool:
        """Whether a layer whose calls are intercepted cannot be compiled."""

    @property
    def ignores_bad_labels(self) -> bool:
        """Whether Keras gives a loss of 0 to a label that is not one of the classes."""

    def without_side_effects(
        self, layers: Sequence[keras.Layer], /
    ) -> AbstractContextManager[Any]:
        """Return a scope in which a call leaves the backend's own state as it was."""

    def lenient(self) -> AbstractContextManager[Any]:
        """Return a scope in which a loss gives NaN for a row that it would refuse."""

    def uncompiled(self, function: Callable[..., Any], /) -> Callable[..., Any]:
        """Keep a function that changes from step to step out of `torch.compile`."""
