"""Operations on one tensor for each variable, where None stands for no gradient.

These are plain loops. A backend overrides those that it can do in fewer kernels.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import keras

from keras_clipada._backends.protocols.ops import Backend
from keras_clipada._types import Condition, Gradients, Operand, Shape, Tensor, Variable

# Places in a flattened tensor.
Positions = tuple[int, ...]


class PerVariable(NamedTuple):
    """One scalar for all variables, or a vector that has an entry for each."""

    tensor: Tensor
    entry: Callable[[int], Tensor] | None

    def at(self, index: int) -> Tensor:
        return self.tensor if self.entry is None else self.entry(index)


class Lists:
    def __init__(self, ops: Backend) -> None:
        self.ops = ops

    def as_gradients(self, values: Sequence[object]) -> Gradients:
        """Return tensors of at least float32."""
        return [None if x is None else self.ops.as_gradient(x) for x in values]

    def cast(self, values: Gradients, dtypes: Sequence[str]) -> Gradients:
        pairs = zip(values, dtypes, strict=True)
        return [None if x is None else self.ops.cast(x, dtype) for x, dtype in pairs]

    def sums_of_squares(
        self, values: Gradients, dtype: str, factor: Tensor | None = None
    ) -> Tensor:
        """Return a vector of |factor * g|^2, with 0 where there is no gradient."""
        ops, zero = self.ops, self.ops.cast(0.0, dtype)
        if factor is not None:
            values = [None if g is None else g * factor for g in values]
        return ops.stack([zero if g is None else ops.sum_of_squares(g) for g in values])

    def exceeds(self, values: Gradients, bound: Operand) -> Tensor:
        """Say whether the size of any entry is above `bound`."""
        ops = self.ops
        each = [ops.any(abs(g) > bound) for g in values if g is not None]
        return ops.any(ops.stack(each))

    def clip(self, values: Gradients, bound: Operand) -> Gradients:
        return [None if g is None else self.ops.clip(g, -bound, bound) for g in values]

    def per_variable(self, x: Tensor) -> PerVariable:
        """Return a lookup by variable. Make it outside the branch that uses it."""
        return PerVariable(x, self.ops.indexer(x) if len(x.shape) else None)

    def operands(self, x: Tensor) -> Callable[[int], Operand]:
        """Return a lookup of a vector's entries: Python numbers, if they are known."""
        return self.ops.indexer(x)

    def multiply(self, values: Gradients, factors: PerVariable) -> Gradients:
        return [None if g is None else g * factors.at(i) for i, g in enumerate(values)]

    def needs_multiplying(self, factors: Tensor) -> bool:
        """Return False if all `factors` are 1, and skipping them saves a pass."""
        return True

    def pick(
        self, wanted: Sequence[tuple[Tensor, Shape, Positions]], dtype: str
    ) -> list[Tensor]:
        """Return the wanted entries of each gradient, in one or more vectors."""
        return [self.ops.cast(self.ops.pick(*each), dtype) for each in wanted]

    def for_branching(self, *conditions: Tensor) -> Sequence[Condition]:
        """Return Python's bools, in one read, if the step runs from Python anyway."""
        return conditions

    def assign_if(
        self, condition: Condition, pairs: Iterable[tuple[Variable, Tensor]]
    ) -> None:
        """Assign small values if `condition` holds, without a branch."""
        ops, answer = self.ops, self.ops.peek(condition)
        for variable, value in () if answer is False else pairs:
            if answer is None:
                value = ops.cast(value, variable.dtype)
                value = ops.where(condition, value, ops.read(variable))
            ops.assign(variable, value)

    def add_share(
        self, totals: Sequence[Variable], values: Gradients, count: int
    ) -> None:
        """Add `values / count`. Dividing first keeps a mean of finite values finite."""
        for total, value in zip(totals, values, strict=True):
            if value is not None:
                self.ops.add(total, value / count)

    def clear(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            self.ops.assign(variable, keras.ops.zeros_like(self.ops.read(variable)))
