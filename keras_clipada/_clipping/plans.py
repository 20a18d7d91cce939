"""What a clipper decides, and the two ways to carry out clip(g, level)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Protocol

from keras_clipada._backends import ops
from keras_clipada._clipping.norms import Measured, Norms, sums_of_squares
from keras_clipada._types import Gradients, Tensor


class Clipping(Protocol):
    """c = clamp(g * unit * factor, -bound, bound), with what is known of c.

    `unit` and `factor` are scalars, or hold one value a variable.
    """

    unit: Tensor
    factor: Tensor
    bound: float | None
    # Whether c differs from g, and a bound on the square of any entry of c.
    clipped: Tensor
    largest_square: Tensor

    @property
    def squares(self) -> Tensor:
        """|c|^2 of each variable."""

    def apply(self, values: Gradients) -> Gradients:
        """Return c."""


@dataclass(frozen=True)
class Plan:
    """How to clip one update, and whether to take it.

    `level` is for the record. `next_state` is stored only if the update is taken.
    """

    clipping: Clipping
    is_sound: Tensor
    level: Tensor
    next_state: Sequence[Tensor] = ()


class NormClipping:
    """clip(g, level) = min(1, level / |g|) * g, as `g * unit * factor`.

    It takes two multiplications because `level / |g|` can underflow. A `gain`
    multiplies the result, at no cost.
    """

    bound: float | None = None

    def __init__(self, norms: Norms, level: Tensor, gain: Tensor | None = None) -> None:
        exceeds = norms.scaled > level * norms.unit
        self.unit = norms.unit
        self.factor = ops.where(exceeds, level / norms.scaled, 1 / norms.unit)
        if gain is not None:
            self.factor = self.factor * gain
        # A level of 0 belongs to an automatic level that is still observing.
        self.clipped = ops.some(exceeds & (level > 0))
        self.squares = (norms.parts * self.factor) ** 2
        self.largest_square = ops.total(self.squares)
        self._units = per_variable(self.unit, norms.parts.shape[0])
        self._factors = per_variable(self.factor, norms.parts.shape[0])

    def apply(self, values: Gradients) -> Gradients:
        for whole, parts in ((self.unit, self._units), (self.factor, self._factors)):
            if ops.needs_multiplying(whole):
                pairs = zip(values, parts(), strict=True)
                values = [None if g is None else g * part for g, part in pairs]
        return values


class NoClipping(NormClipping):
    """An infinite level, which needs no pass over the gradients."""

    def apply(self, values: Gradients) -> Gradients:
        return values


class CoordinateClipping:
    """clip(g, level) for each entry alone."""

    def __init__(self, measured: Measured, level: float) -> None:
        self._measured, self._level = measured, level
        self.bound: float | None = level
        self.unit = self.factor = ops.cast(1.0, measured.dtype)
        exceeds = [ops.some(abs(g) > level) for g in measured.values if g is not None]
        self.clipped = ops.some(ops.stack(exceeds))
        self.largest_square = ops.minimum(measured.whole.value, level) ** 2

    @cached_property
    def squares(self) -> Tensor:
        # This costs a pass, so it is taken on demand.
        return sums_of_squares(self.apply(self._measured.values), self._measured.dtype)

    def apply(self, values: Gradients) -> Gradients:
        level = self._level
        return [None if g is None else ops.clip(g, -level, level) for g in values]


def per_variable(value: Tensor, count: int) -> Callable[[], list[Tensor]]:
    """Return a function that gives a scalar `count` times, or a vector's entries."""
    return cache(ops.unstacker(value) if len(value.shape) else lambda: [value] * count)
