"""How a step is run: on which devices, compiled or not, and with what branches."""

from collections.abc import Callable, Container, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import keras

from keras_clipada._types import Gradients, JitCompile, StepScalars, Tensor, Variable

Action: TypeAlias = Callable[[], None]
# Takes the summed gradients.
DeviceStep: TypeAlias = Callable[[Gradients, StepScalars], None]


class Decision(NamedTuple):
    """A step that has been worked out, and has written nothing yet.

    Attributes:
        holds: Whether what a first try assumes was true.
        for_host: The scalars and short vectors that a step run from Python must read.
    """

    holds: Tensor
    for_host: Sequence[Tensor]
    carry_out: Action


class Runner:
    """Runs one optimizer's steps. The defaults suit a backend with one replica."""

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

    def run(
        self,
        step: DeviceStep,
        gradients: Gradients,
        scalars: StepScalars,
        compile_key: Callable[[], Hashable],
    ) -> None:
        """Call `step` on each device, or a compiled copy with the same `compile_key`."""
        step(gradients, scalars)

    def all_agree(self, condition: Tensor) -> Tensor:
        """Return a condition on which all replicas take the same branch."""
        return condition

    def settle(self, decide: Callable[[bool], Decision]) -> None:
        """Carry out `decide(assume_no_overflow)`.

        A first try assumes that no norm overflows, and that the clipper's
        state needs no converting. It may be carried out only if that `holds`.
        """
        decide(False).carry_out()

    def when(self, condition: Tensor, *actions: Action) -> None:
        """Run `actions`, which assign to variables, in order, if `condition` holds.

        Each may get a branch of its own, so none may use a tensor that another made.
        """
        raise NotImplementedError

    def apply_inner(
        self,
        inner: keras.optimizers.Optimizer,
        gradients: Gradients,
        variables: Sequence[Variable],
    ) -> None:
        """Call another optimizer's `apply` from `step`, without a second sum."""
        inner.apply(gradients, variables)
