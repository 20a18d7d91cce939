"""How a step is run: on which devices, compiled or not, and with what branches."""

from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import keras

from keras_clipada._types import (
    Condition,
    Gradients,
    JitCompile,
    StepScalars,
    Tensor,
    Variable,
)

Action: TypeAlias = Callable[[], None]
# Takes the summed gradients.
DeviceStep: TypeAlias = Callable[[Gradients, StepScalars], None]


class Runner:
    """Runs one optimizer's steps. The defaults suit a backend with one replica.

    Attributes:
        assumes_no_overflow: Whether a first try at each update may take for granted
            that no norm overflows, and that the clipper's state needs no converting.
            Python must then be able to read whether that held.
    """

    assumes_no_overflow = False

    def __init__(
        self, optimizer: keras.optimizers.Optimizer, jit_compile: JitCompile
    ) -> None:
        self._optimizer = optimizer
        self._jit_compile = jit_compile

    def reduce(self, gradients: Gradients, keeps_rows: Container[int]) -> Gradients:
        """Sum over replicas and duplicate rows.

        A sparse gradient stays sparse only if its position is in `keeps_rows`.
        """
        return gradients

    def for_devices(
        self, step: DeviceStep, compile_key: Callable[[], Hashable]
    ) -> DeviceStep:
        """Return a function that calls `step` on each device.

        It may call a compiled copy of an earlier `step` with the same `compile_key`.
        """
        return step

    def on_each_device(self, action: Callable[..., None], *tensors: Any) -> None:
        """Call `action`, whose reads and writes go to one device's variables."""
        action(*tensors)

    def all_agree(self, condition: Tensor) -> Tensor:
        """Return a condition on which all replicas take the same branch."""
        return condition

    def read_ahead(self, tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
        """Fetch these tensors at once. Inside the scope, reading them is free."""
        return nullcontext()

    def when(self, condition: Condition, *actions: Action) -> None:
        """Run `actions`, which assign to variables, in order, if `condition` holds.

        Each may get a branch of its own, so none may use a tensor that another made.
        """
        raise NotImplementedError

    def unshare(self, variables: Sequence[Variable]) -> None:
        """Give each variable memory of its own, if an assignment did not copy."""

    def apply_inner(
        self,
        inner: keras.optimizers.Optimizer,
        gradients: Gradients,
        variables: Sequence[Variable],
    ) -> None:
        """Call another optimizer's `apply` from `step`, without a second sum."""
        inner.apply(gradients, variables)
