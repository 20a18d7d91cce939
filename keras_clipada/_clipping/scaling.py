"""The ways to carry out clip(g, level): one for each `clip_mode`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

from keras_clipada._backends import lists, ops
from keras_clipada._backends.protocols.fused import KernelScaling
from keras_clipada._clipping import units
from keras_clipada._clipping.norms import GradientNorms, Norms
from keras_clipada._types import Gradients, Operand, Tensor


class Scaling(Protocol):
    """Turns a gradient g into the clipped gradient c, and describes c."""

    # Whether c differs from g, and a bound on the square of any entry of c.
    clipped: Tensor
    largest_square: Tensor
    # Any factor by which c is scaled down after clipping: one, or one for each norm.
    gain: Tensor | None
    # What `apply` and a fused kernel take as Python numbers, if they run from Python.
    for_host: list[Tensor]

    @property
    def squares(self) -> Tensor:
        """|c|^2 of each variable."""

    def apply(self, values: Gradients) -> Gradients:
        """Return c. To clip only some variables, give None for the others."""

    def describe(self, values: Gradients) -> KernelScaling:
        """Say how a fused kernel can work out c as it goes."""


class _ByNorm:
    """min(1, level / |g|) for each norm, as `scale * factor`.

    It takes two multiplications because `level / |g|` can underflow. A `gain`
    multiplies the result, at no cost.
    """

    def __init__(self, norms: Norms, level: Tensor, gain: Tensor | None = None) -> None:
        self.gain = gain
        self.exceeds = norms.scaled > level * norms.scale
        self.scale = norms.scale
        self.factor = ops.where(self.exceeds, level / norms.scaled, 1 / norms.scale)
        if gain is not None:
            self.factor = self.factor * gain
        self._squares = (norms.parts * self.factor) ** 2
        self.largest_square = ops.sum(self._squares)
        self.clipped = ops.any(self.exceeds)


class NormScaling(_ByNorm):
    """clip(g, level) = min(1, level / |g|) * g, for the model or each variable."""

    def __init__(self, norms: Norms, level: Tensor, gain: Tensor | None = None) -> None:
        super().__init__(norms, level, gain)
        self.squares = self._squares
        self.for_host = [self.scale, self.factor]
        self.scales, self.factors = map(lists.per_variable, self.for_host)

    def apply(self, values: Gradients) -> Gradients:
        return lists.multiply(lists.multiply(values, self.scales), self.factors)

    def describe(self, values: Gradients) -> KernelScaling:
        return KernelScaling(lists.multiply(values, self.scales), self.factor)


class NoScaling(NormScaling):
    """An infinite level, which needs no pass over the gradients."""

    def apply(self, values: Gradients) -> Gradients:
        return values


class UnitScaling(_ByNorm):
    """clip(g, level) for each unit alone."""

    def __init__(self, measured: GradientNorms, level: Tensor) -> None:
        super().__init__(measured.each_unit, level)
        self._measured = measured
        self.for_host = [self.scale]
        self._scales, self._factors = map(self._split, (self.scale, self.factor))

    @cached_property
    def squares(self) -> Tensor:
        return units.sums(self._split(self._squares), self._measured.dtype)

    def apply(self, values: Gradients) -> Gradients:
        values = self._scaled(values)
        is_needed = lists.needs_multiplying(self.factor)
        return _times(values, self._factors) if is_needed else values

    def describe(self, values: Gradients) -> KernelScaling:
        values = self._scaled(values)
        if not lists.needs_multiplying(self.factor):
            return KernelScaling(values)
        # A kernel takes factors along the last axis. Any others are applied here.
        factors = list(self._factors)
        values = list(values)
        for index, (g, factor) in enumerate(zip(values, factors, strict=True)):
            if g is not None and factor is not None and len(factor.shape) > 1:
                values[index], factors[index] = g * factor, self._one
        return KernelScaling(values, factors)

    @cached_property
    def _one(self) -> Tensor:
        return ops.cast(1.0, self._measured.dtype)

    def _scaled(self, values: Gradients) -> Gradients:
        is_needed = lists.needs_multiplying(self.scale)
        return _times(values, self._scales) if is_needed else values

    def _split(self, joined: Tensor) -> Gradients:
        values = self._measured.values
        if not len(joined.shape):
            return [joined] * len(values)
        return self._measured.units.split(joined, values)


class CoordinateScaling:
    """clip(g, level) for each entry alone."""

    def __init__(self, measured: GradientNorms, level: Operand) -> None:
        self._measured, self._level = measured, level
        self.gain: Tensor | None = None
        self.for_host = [] if isinstance(level, float) else [level]
        self.clipped = self._exceeds()
        self.largest_square = ops.minimum(measured.whole.value, level) ** 2

    @cached_property
    def squares(self) -> Tensor:
        # This costs a pass, so it is taken on demand.
        measured = self._measured
        return lists.sums_of_squares(self.apply(measured.values), measured.dtype)

    def apply(self, values: Gradients) -> Gradients:
        return lists.clip(values, self._level)

    def describe(self, values: Gradients) -> KernelScaling:
        return KernelScaling(values, bound=self._level)

    def _exceeds(self) -> Tensor:
        return lists.exceeds(self._measured.values, self._level)


class BoundedScaling(CoordinateScaling):
    """Each entry has its own level in `bounds`, which is at most `level`."""

    def __init__(
        self, measured: GradientNorms, level: Tensor, bounds: Gradients
    ) -> None:
        self._bounds = bounds
        super().__init__(measured, level)

    def apply(self, values: Gradients) -> Gradients:
        pairs = zip(values, self._bounds, strict=True)
        return [
            None if g is None or b is None else ops.clip(g, -b, b) for g, b in pairs
        ]

    def describe(self, values: Gradients) -> KernelScaling:
        return KernelScaling(self.apply(values))

    def _exceeds(self) -> Tensor:
        pairs = zip(self._measured.values, self._bounds, strict=True)
        each = [
            ops.any(abs(g) > b) for g, b in pairs if g is not None and b is not None
        ]
        return ops.any(ops.stack(each))


def _times(values: Gradients, factors: Sequence[Tensor | None]) -> Gradients:
    pairs = zip(values, factors, strict=True)
    return [None if g is None or f is None else g * f for g, f in pairs]
