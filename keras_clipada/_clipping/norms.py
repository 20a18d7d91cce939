"""Gradient norms that survive overflow."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from keras_clipada._backends import ops
from keras_clipada._types import Gradients, Mode, Tensor

# Times this, the squares of 2^31 of the largest finite numbers add up without
# overflow, and a sum that overflowed before is still far from underflow.
_SHRINK = {"float32": 2.0**-80, "float64": 2.0**-560}


@dataclass(frozen=True)
class Norms:
    """One norm for all variables, or one for each, multiplied by `unit`.

    `unit` is 1 unless the norm's square overflows. `parts` has the norm of every
    variable, in the same unit.
    """

    scaled: Tensor
    parts: Tensor
    unit: Tensor
    dtype: str

    @cached_property
    def value(self) -> Tensor:
        """The norm itself, or the largest float if it is larger than that."""
        return ops.minimum(self.scaled / self.unit, float(np.finfo(self.dtype).max))


class Measured:
    """The gradients of an update with their norms: the one pass that clipping costs.

    Attributes:
        given: The gradients as they came.
        gradients: The same, with None at the positions `left_out` of the norms.
        values: Their entries, without the row numbers of a sparse one, in `dtype`.
    """

    def __init__(
        self, given: Gradients, dtype: str, left_out: Container[int] = ()
    ) -> None:
        self.dtype = dtype
        self.given = given
        self.gradients = [None if i in left_out else g for i, g in enumerate(given)]
        self.values = [
            None if g is None else ops.cast(ops.split_rows(g)[0], dtype)
            for g in self.gradients
        ]
        self._plain = sums_of_squares(self.values, dtype)
        self._all_fit = ops.isfinite(ops.total(self._plain))
        # Not a constant, or XLA would square first and shrink afterwards.
        shrink = self._unit(self._all_fit)
        self._shrunk = ops.cond(
            self._all_fit,
            lambda: self._plain,
            lambda: sums_of_squares(
                [None if g is None else g * shrink for g in self.values], dtype
            ),
        )

    @cached_property
    def whole(self) -> Norms:
        """The global norm. It is finite exactly when every entry is."""
        squares, unit = self._choose(self._all_fit)
        return Norms(ops.sqrt(ops.total(squares)), ops.sqrt(squares), unit, self.dtype)

    @cached_property
    def each(self) -> Norms:
        """The norm of each variable."""
        squares, unit = self._choose(ops.isfinite(self._plain))
        norms = ops.sqrt(squares)
        return Norms(norms, norms, unit, self.dtype)

    def norms(self, mode: Mode) -> Norms:
        """Return the norms that `mode` clips by."""
        return self.each if mode == "variable" else self.whole

    def _choose(self, fits: Tensor) -> tuple[Tensor, Tensor]:
        return ops.where(fits, self._plain, self._shrunk), self._unit(fits)

    def _unit(self, fits: Tensor) -> Tensor:
        return ops.where(fits, ops.cast(1.0, self.dtype), _SHRINK[self.dtype])


def sums_of_squares(gradients: Gradients, dtype: str) -> Tensor:
    """Return a vector of |g|^2, with 0 for a variable that has no gradient."""
    zero = ops.cast(0.0, dtype)
    return ops.stack([zero if g is None else ops.sum_of_squares(g) for g in gradients])
