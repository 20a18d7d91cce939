"""Gradient norms that survive overflow."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from keras_clipada._backends import lists, ops
from keras_clipada._backends.protocols.ops import Tree
from keras_clipada._clipping.units import Units, join, sums
from keras_clipada._types import ClipMode, Gradients, Tensor

# Times this, the squares of 2^31 of the largest finite numbers add up without
# overflow, and a sum that overflowed before is still far from underflow.
SHRINK = {"float32": 2.0**-80, "float64": 2.0**-560}


@dataclass(frozen=True)
class Norms:
    """One norm for all variables, or a vector of norms, multiplied by `scale`.

    `scale` is 1 unless the norm's square overflows. `parts` has the norm of every
    variable, or else that vector, at the same scale.
    """

    scaled: Tensor
    parts: Tensor
    scale: Tensor
    dtype: str

    @cached_property
    def value(self) -> Tensor:
        """The norm itself, or the largest float if it is larger than that."""
        return ops.minimum(self.scaled / self.scale, float(np.finfo(self.dtype).max))


class GradientNorms:
    """The gradients of an update with their norms: the one pass that clipping costs.

    Attributes:
        given: The gradients as they came.
        gradients: The same, with None at the positions that are `overwritten`.
        values: Their entries, without the row numbers of a sparse one, in `dtype`.
        has_finite_squares: Whether the sum of all squares is finite.
        only_if: For some positions, a condition that says whether there is a gradient.
            A compiled step cannot pass None for a missing one, and passes zeros.

    With `units`, `each_unit` can be read, and one pass serves it too.
    `shrink` comes from `shrink_factor`. Without it, a norm whose square overflows is
    infinite, so the result is exact only if `has_finite_squares`.
    """

    def __init__(
        self,
        given: Gradients,
        dtype: str,
        overwritten: Container[int] = (),
        units: Units | None = None,
        shrink: Tensor | None = None,
        only_if: Mapping[int, Tensor] | None = None,
    ) -> None:
        self.only_if = only_if or {}
        self.dtype = dtype
        self.given, self._units = given, units
        self.gradients = [None if i in overwritten else g for i, g in enumerate(given)]
        entries = [None if g is None else ops.split_rows(g)[0] for g in self.gradients]
        self.values = lists.cast(entries, [dtype] * len(entries))
        if units:
            self._plain = sums(self._unit_squares, dtype)
        else:
            self._plain = lists.sums_of_squares(self.values, dtype)
        self.has_finite_squares = ops.isfinite(ops.sum(self._plain))
        self._shrink = shrink
        squares = partial(lists.sums_of_squares, self.values, dtype, shrink)
        self._shrunk = self.if_overflowed(squares, self._plain)

    @property
    def assume_no_overflow(self) -> bool:
        """Whether this is a first try, which takes the squares to be finite."""
        return self._shrink is None

    @property
    def units(self) -> Units:
        assert self._units is not None
        return self._units

    @property
    def is_finite(self) -> Tensor:
        if self.assume_no_overflow:
            return self.has_finite_squares
        return ops.isfinite(self.whole.scaled)

    @cached_property
    def whole(self) -> Norms:
        """The global norm. It is finite exactly when every entry is."""
        squares, scale = self._plain, self._one
        if self._shrink is not None:
            squares = ops.where(self.has_finite_squares, squares, self._shrunk)
            scale = ops.where(self.has_finite_squares, scale, self._shrink)
        return Norms(ops.sqrt(ops.sum(squares)), ops.sqrt(squares), scale, self.dtype)

    @cached_property
    def each(self) -> Norms:
        """The norm of each variable."""
        return self._vector(self._plain, self._shrunk)

    @cached_property
    def each_unit(self) -> Norms:
        """The norm of each unit of each variable that has a gradient."""
        plain = join(self._unit_squares)
        return self._vector(plain, self.if_overflowed(self._shrunk_units, plain))

    def presence(self) -> Tensor:
        """Return a vector with 1 for each variable that has a gradient, or else 0."""
        known = [float(g is not None) for g in self.values]
        if not self.only_if:
            return ops.cast(known, self.dtype)
        each = [self.only_if.get(index, x) for index, x in enumerate(known)]
        return ops.stack([ops.cast(x, self.dtype) for x in each])

    def norms(self, mode: ClipMode) -> Norms:
        """Return the norms that `mode` clips by."""
        if mode == "unit":
            return self.each_unit
        return self.each if mode == "variable" else self.whole

    def if_overflowed(self, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
        """Return what `compute` gives if the sum of all squares has overflowed."""
        if self.assume_no_overflow:
            return otherwise
        return ops.compute_if(~self.has_finite_squares, compute, otherwise)

    @cached_property
    def _unit_squares(self) -> Gradients:
        return self.units.squares(self.values)

    def _shrunk_units(self) -> Tensor:
        assert self._shrink is not None
        values = [None if g is None else g * self._shrink for g in self.values]
        return join(self.units.squares(values))

    def _vector(self, plain: Tensor, shrunk: Tensor) -> Norms:
        squares, scale = plain, self._one
        if self._shrink is not None:
            is_finite = ops.isfinite(plain)
            squares = ops.where(is_finite, squares, shrunk)
            scale = ops.where(is_finite, scale, self._shrink)
        norms = ops.sqrt(squares)
        return Norms(norms, norms, scale, self.dtype)

    @cached_property
    def _one(self) -> Tensor:
        return ops.cast(1.0, self.dtype)


def shrink_factor(count: Tensor, dtype: str) -> Tensor:
    """Return `SHRINK` as a tensor that depends on `count`, so XLA cannot fold it.

    With a constant, XLA would square first and shrink afterwards. And since the factor
    does not wait for the plain norms, a GPU can take both in one pass.
    """
    return ops.where(count == -1, ops.cast(1.0, dtype), SHRINK[dtype])
