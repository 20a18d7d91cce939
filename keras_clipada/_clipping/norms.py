"""Gradient norms that survive overflow."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from keras_clipada._backends import ops
from keras_clipada._clipping import units
from keras_clipada._types import ClipMode, Gradients, Tensor

# Times this, the squares of 2^31 of the largest finite numbers add up without
# overflow, and a sum that overflowed before is still far from underflow.
SHRINK = {"float32": 2.0**-80, "float64": 2.0**-560}


@dataclass(frozen=True)
class Norms:
    """One norm for all variables, or a vector of norms, multiplied by `unit`.

    `unit` is 1 unless the norm's square overflows. `parts` has the norm of every
    variable, or else that vector, in the same unit.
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

    `by_unit` says that `each_unit` will be read, so that one pass serves it too.
    """

    def __init__(
        self,
        given: Gradients,
        dtype: str,
        left_out: Container[int] = (),
        by_unit: bool = False,
    ) -> None:
        self.dtype = dtype
        self.given = given
        self.gradients = [None if i in left_out else g for i, g in enumerate(given)]
        self.values = [
            None if g is None else ops.cast(ops.split_rows(g)[0], dtype)
            for g in self.gradients
        ]
        if by_unit:
            self._plain = units.totals(self._unit_squares, dtype)
        else:
            self._plain = sums_of_squares(self.values, dtype)
        self._all_fit = ops.isfinite(ops.total(self._plain))
        # Not a constant, or XLA would square first and shrink afterwards.
        self._shrink = self._unit(self._all_fit)
        self._shrunk = self._after_overflow(
            self._plain, lambda values: sums_of_squares(values, dtype)
        )

    @property
    def is_finite(self) -> Tensor:
        return ops.isfinite(self.whole.scaled)

    @cached_property
    def whole(self) -> Norms:
        """The global norm. It is finite exactly when every entry is."""
        squares = ops.where(self._all_fit, self._plain, self._shrunk)
        norm = ops.sqrt(ops.total(squares))
        return Norms(norm, ops.sqrt(squares), self._shrink, self.dtype)

    @cached_property
    def each(self) -> Norms:
        """The norm of each variable."""
        return self._vector(self._plain, self._shrunk)

    @cached_property
    def each_unit(self) -> Norms:
        """The norm of each unit of each variable that has a gradient."""
        plain = units.join(self._unit_squares)
        shrunk = self._after_overflow(plain, lambda x: units.join(units.squares(x)))
        return self._vector(plain, shrunk)

    def norms(self, mode: ClipMode) -> Norms:
        """Return the norms that `mode` clips by."""
        if mode == "unit":
            return self.each_unit
        return self.each if mode == "variable" else self.whole

    @cached_property
    def _unit_squares(self) -> Gradients:
        return units.squares(self.values)

    def _after_overflow(
        self, plain: Tensor, squares: Callable[[Gradients], Tensor]
    ) -> Tensor:
        """Return `squares` of the shrunk gradients, or `plain` if that is enough."""
        shrink = self._shrink
        return ops.cond(
            self._all_fit,
            lambda: plain,
            lambda: squares([None if g is None else g * shrink for g in self.values]),
        )

    def _vector(self, plain: Tensor, shrunk: Tensor) -> Norms:
        fits = ops.isfinite(plain)
        norms = ops.sqrt(ops.where(fits, plain, shrunk))
        return Norms(norms, norms, self._unit(fits), self.dtype)

    def _unit(self, fits: Tensor) -> Tensor:
        return ops.where(fits, ops.cast(1.0, self.dtype), SHRINK[self.dtype])


def sums_of_squares(gradients: Gradients, dtype: str) -> Tensor:
    """Return a vector of |g|^2, with 0 for a variable that has no gradient."""
    zero = ops.cast(0.0, dtype)
    return ops.stack([zero if g is None else ops.sum_of_squares(g) for g in gradients])
