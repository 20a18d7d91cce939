"""What a backend must supply. mypy holds each backend's module to `Backend`."""

from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import keras
import numpy as np

from keras_clipada._backends.fused import FusedUpdate
from keras_clipada._types import (
    Dials,
    Gradients,
    JitCompile,
    Operand,
    Shape,
    Tensor,
    Variable,
)

Action: TypeAlias = Callable[[], None]
# Takes the summed gradients.
DeviceStep: TypeAlias = Callable[[Gradients, Dials], None]
Function = TypeVar("Function", bound=Callable[..., Any])


class Decision(NamedTuple):
    """A step that has been worked out, and has written nothing yet.

    Attributes:
        holds: Whether what a hopeful decision assumes was true.
        for_host: The scalars and short vectors that a step run from Python must read.
    """

    holds: Tensor
    for_host: Sequence[Tensor]
    carry_out: Action


class Runner(Protocol):
    """Runs one optimizer's steps. The defaults suit a backend with one replica."""

    def reduce(self, gradients: Gradients, keeps_rows: Container[int]) -> Gradients:
        """Sum over replicas and duplicate rows.

        A sparse gradient stays sparse only if its position is in `keeps_rows`.
        """
        return gradients

    def run(
        self,
        step: DeviceStep,
        gradients: Gradients,
        dials: Dials,
        settings: Callable[[], Hashable],
    ) -> None:
        """Call `step` on each device, or a compiled copy with the same `settings`."""
        step(gradients, dials)

    def all_agree(self, condition: Tensor) -> Tensor:
        """Return a condition on which all replicas take the same branch."""
        return condition

    def settle(self, decide: Callable[[bool], Decision]) -> None:
        """Carry out `decide(is_hopeful)`.

        A hopeful decision assumes that no norm overflows, and that the clipper's state
        needs no converting. It may be carried out only if that `holds`.
        """
        decide(False).carry_out()

    def when(self, condition: Tensor, *actions: Action) -> None:
        """Run `actions`, which assign to variables, in order, if `condition` holds.

        Each may get a branch of its own, so none may use a tensor that another made.
        """

    def apply_inner(
        self,
        inner: keras.optimizers.Optimizer,
        gradients: Gradients,
        variables: Sequence[Variable],
    ) -> None:
        """Call another optimizer's `apply` from `step`, without a second sum."""
        inner.apply(gradients, variables)


class Backend(Protocol):
    """One module a backend has these names."""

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
    def where(self, condition: Tensor, x: Operand, y: Operand, /) -> Tensor: ...
    def needs_multiplying(self, factors: Tensor, /) -> bool:
        """Return False only where all are 1, and a product would cost its own pass."""

    def may_hold(self, condition: Tensor, /) -> bool:
        """Return False only where it is false, and finding that out costs nothing."""

    def is_concrete(self, x: Tensor, /) -> bool:
        """Say whether Python can read `x`, which it cannot during a trace."""

    def cond(
        self,
        condition: Tensor,
        then: Callable[[], Tensor],
        otherwise: Callable[[], Tensor],
        /,
    ) -> Tensor:
        """Choose a result. Where a branch would wait for the host, both are made."""

    # Reductions. Those on rows take the last axis, and the others all entries.
    def argmax(self, x: Tensor, /) -> Tensor: ...
    def column_squares(self, x: Tensor, /) -> Tensor:
        """Return the sum of squares for each index of the last axis."""

    def largest(self, x: Tensor, /) -> Tensor: ...
    def row_ranges(self, x: Tensor, /) -> tuple[Tensor, Tensor]: ...
    def row_totals(self, x: Tensor, /) -> Tensor: ...
    def some(self, x: Tensor, /) -> Tensor: ...
    def sum_of_squares(self, x: Tensor, /) -> Tensor: ...
    def total(self, x: Tensor, /) -> Tensor: ...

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
        """Return the value. It may be the variable's own memory, which writes reach."""

    def snapshot(self, variable: Variable, /) -> Tensor:
        """Return the value, which later writes leave as it is."""

    def fetcher(
        self, pack: Callable[..., Tensor], /, *groups: Sequence[Variable]
    ) -> Callable[[], np.ndarray]:
        """Return a function that fetches what `pack` makes of these lists of values."""

    def assign(self, variable: Variable, value: Operand, /) -> None: ...
    def add(
        self, variable: Variable, change: Operand, rows: Tensor | None = None, /
    ) -> None: ...
    def once_written(
        self, variable: Variable, value: Tensor, rows: Tensor | None, /
    ) -> Tensor:
        """Return `value`, which a compiler must not use before `variable` is set."""

    def unshare(self, variables: Sequence[Variable], /) -> None:
        """Give each variable memory of its own, after it was set from another."""

    def building(self) -> AbstractContextManager[Any]:
        """Return a scope in which an assignment happens now, even during a trace."""

    # Running a step.
    def entry_point(self, apply: Function, /) -> Function:
        """Decorate `apply`, to keep the backend's rewriting of Python out of it."""

    def make_runner(
        self, optimizer: keras.optimizers.Optimizer, jit_compile: JitCompile, /
    ) -> Runner: ...

    @property
    def fused_kernel(self) -> Callable[[FusedUpdate], bool] | None:
        """Applies an update in place, or changes nothing and returns False."""
