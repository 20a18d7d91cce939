"""Reading, moving and decaying the model's variables."""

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
    """The model's variables. One in half precision is updated through a copy."""

    variables: list[Variable]
    state: RuleState

    def read(self, index: int) -> Tensor:
        variable, master = self.variables[index], self.state.slots[index].master
        return read_through(variable, master, self.state.dtype)

    def write(self, index: int, x: Tensor) -> None:
        if (master := self.state.slots[index].master) is not None:
            ops.assign(master, x)
        ops.assign(self.variables[index], x)

    def move(self, index: int, step: Tensor, rows: Tensor | None = None) -> None:
        if self.state.slots[index].master is None:
            ops.add(self.variables[index], step, rows)
        else:
            self.write(index, self.read(index) + step)

    def shrink(self, index: int, share: Tensor) -> None:
        self.move(index, self.read(index) * -share)


def read_through(variable: Variable, master: Variable | None, dtype: str) -> Tensor:
    """Return a variable's value, from its float32 `master` where that is current."""
    x = ops.cast(ops.read(variable), dtype)
    if master is None:
        return x
    # The copy is stale where something else has written to the variable.
    copy = ops.read(master)
    is_current = ops.cast(copy, dtype_of(variable)) == ops.read(variable)
    return ops.where(is_current, ops.cast(copy, dtype), x)
