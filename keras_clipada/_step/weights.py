"""Snapshot, moving and decaying the model's variables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from keras_clipada._backends import ops
from keras_clipada._keras.internals import dtype_of
from keras_clipada._saving.variables import RuleState
from keras_clipada._types import StepScalars, Tensor, Variable


class Decay(NamedTuple):
    """Keras' `weight_decay`, and for each variable whether it applies.

    Where it is a variable, `strength` is 0 and the step's `StepScalars` have its value.
    """

    strength: float
    applies: Sequence[bool]

    def shrinkage(self, scalars: StepScalars, rate: Tensor, dtype: str) -> Tensor:
        """Return the share of the weights that one update takes off."""
        is_fixed = scalars.decay is None
        return rate * (self.strength if is_fixed else ops.cast(scalars.decay, dtype))


@dataclass(frozen=True)
class Weights:
    """A half-precision variable moves through its float32 copy, so steps add up."""

    variables: list[Variable]
    state: RuleState

    def read(self, index: int) -> Tensor:
        variable, master = self.variables[index], self.state.slots[index].master
        x = ops.cast(ops.read(variable), self.state.dtype)
        if master is None:
            return x
        # The copy is stale where something else has written to the variable.
        copy = ops.read(master)
        is_current = ops.cast(copy, dtype_of(variable)) == ops.read(variable)
        return ops.where(is_current, ops.cast(copy, self.state.dtype), x)

    def move(self, index: int, step: Tensor, rows: Tensor | None = None) -> None:
        variable, master = self.variables[index], self.state.slots[index].master
        if master is None:
            ops.add(variable, step, rows)
        else:
            x = self.read(index) + step
            ops.assign(master, x)
            ops.assign(variable, x)

    def shrink(self, index: int, share: Tensor) -> None:
        self.move(index, self.read(index) * -share)
