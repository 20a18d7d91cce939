"""Tensors and variables. mypy holds each backend's `ops.py` to `Backend`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import numpy as np

from keras_clipada._backends.protocols.fused import FusedUpdate
from keras_clipada._types import Condition, Operand, Shape, Tensor, Variable

Function = TypeVar("Function", bound=Callable[..., Any])
# A tensor, or several in tuples and dicts.
Tree = TypeVar("Tree")


class Backend(Protocol):
    """The names in each backend's `ops.py`."""

    # Arithmetic. `cast` also makes a tensor of numbers.
    def cast(self, x: Any, dtype: str, /) -> Tensor: ...
    def clip(self, x: Tensor, low: Operand, high: Operand, /) -> Tensor: ...
    def exp(self, x: Tensor, /) -> Tensor: ...
    def expm1(self, x: Tensor, /) -> Tensor: ...
    def isfinite(self, x: Tensor, /) -> Tensor: ...
    def log(self, x: Tensor, /) -> Tensor: ...
    def maximum(self, x: Tensor, y: Operand, /) -> Tensor: ...
    def minimum(self, x: Tensor, y: Operand, /) -> Tensor: ...
    def sqrt(self, x: Tensor, /) -> Tensor: ...
    def where(self, condition: Condition, x: Operand, y: Operand, /) -> Tensor: ...
    def peek(self, condition: Condition, /) -> bool | None:
        """Return the condition's value if reading it costs nothing, or else None."""

    def is_concrete(self, x: Tensor, /) -> bool:
        """Say whether Python can read `x`, which it cannot during a trace."""

    def compute_if(
        self, condition: Tensor, compute: Callable[[], Tree], otherwise: Tree, /
    ) -> Tree:
        """Return `compute()` or `otherwise`. On a GPU, `compute` always runs."""

    # Reductions. Those on rows take the last axis, and the others all entries.
    def argmax(self, x: Tensor, /) -> Tensor: ...
    def column_squares(self, x: Tensor, axes: int, /) -> Tensor:
        """Sum the squares over all axes but the last `axes`."""

    def margin_squares(
        self, x: Tensor, scale: Tensor | None, axes: int, /
    ) -> tuple[Tensor, Tensor]:
        """Sum x^2, or (scale * x)^2, over the last `axes` axes, and over the rest."""

    def max(self, x: Tensor, /) -> Tensor: ...
    def row_ranges(self, x: Tensor, /) -> tuple[Tensor, Tensor]: ...
    def row_sums(self, x: Tensor, /) -> Tensor: ...
    def any(self, x: Tensor, /) -> Tensor: ...
    def sum_of_squares(self, x: Tensor, /) -> Tensor: ...
    def sum(self, x: Tensor, /) -> Tensor: ...

    # Shapes. `concatenate` joins along the last axis, and `split` cuts a vector.
    def concatenate(self, parts: list[Tensor], /) -> Tensor: ...
    def reshape(self, x: Tensor, shape: Shape, /) -> Tensor: ...
    def split(self, x: Tensor, sizes: list[int], /) -> Sequence[Tensor]: ...
    def stack(self, parts: list[Tensor], /) -> Tensor: ...
    def indexer(self, x: Tensor, /) -> Callable[[int], Tensor]:
        """Return a function that gives an entry of a vector, for use in a branch."""

    # Gradients. Only TensorFlow's can be sparse: elsewhere `rows` is None.
    def as_gradient(self, value: Any, /) -> Tensor:
        """Return `value` as a tensor of at least float32."""

    def split_rows(self, gradient: Tensor, /) -> tuple[Tensor, Tensor | None]:
        """Return a gradient's values, and the rows that they belong to."""

    def with_values(self, gradient: Tensor, values: Tensor, /) -> Tensor:
        """Return `values` as a gradient for the same rows as `gradient`."""

    def pick(self, gradient: Tensor, shape: Shape, at: tuple[int, ...], /) -> Tensor:
        """Return the entries at these positions of the flattened, dense gradient."""

    # Variables.
    def read(self, variable: Variable, rows: Tensor | None = None, /) -> Tensor:
        """Return the variable's value. A later write may change the result."""

    def read_copy(self, variable: Variable, /) -> Tensor:
        """Return the value, which later writes leave as it is."""

    def copy(self, x: Tensor, /) -> Tensor:
        """Return a copy to `fetch` after the next step, without waiting for `x`."""

    def fetch(self, x: Tensor, /) -> np.ndarray:
        """Return `x` as an array, at less cost than Keras' `convert_to_numpy`."""

    def assign(self, variable: Variable, value: Operand, /) -> None: ...
    def add(
        self, variable: Variable, change: Operand, rows: Tensor | None = None, /
    ) -> None: ...
    def once_written(
        self, variable: Variable, value: Tensor, rows: Tensor | None, /
    ) -> Tensor:
        """Return `value`, made to depend on `variable`, which XLA then sets first."""

    def building(self) -> AbstractContextManager[Any]:
        """Return a scope in which an assignment happens now, even during a trace."""

    # Running a step.
    def entry_point(self, apply: Function, /) -> Function:
        """Decorate `apply`, to keep the backend's rewriting of Python out of it."""

    @property
    def fused_kernel(self) -> Callable[[FusedUpdate], bool] | None:
        """Applies an update in place, or changes nothing and returns False."""
