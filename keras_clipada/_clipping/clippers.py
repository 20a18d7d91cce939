"""Clippers: pure functions from the norms of an update to a plan for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from keras_clipada._backends import ops
from keras_clipada._clipping import auto, auto_state, quantile
from keras_clipada._clipping.levels import QuantileClipLevel
from keras_clipada._clipping.norms import Measured, Norms
from keras_clipada._clipping.plans import (
    CoordinateClipping,
    NoClipping,
    NormClipping,
    Plan,
)
from keras_clipada._clipping.receiver import Receiver
from keras_clipada._clipping.sample import Sample
from keras_clipada._types import Mode, Shape, Tensor

ClipLevel: TypeAlias = float | Literal["auto"] | QuantileClipLevel | None


class Clipper(Protocol):
    """Decides on an update. It reads and writes no variable."""

    def state_shapes(self) -> list[Shape]:
        """Return the shapes of the state to keep between updates. It starts at 0."""
        return []

    def plan(
        self, measured: Measured, state: Sequence[Tensor], receiver: Receiver
    ) -> Plan: ...


def make_clipper(level: ClipLevel, mode: Mode, shapes: Sequence[Shape]) -> Clipper:
    """Return the clipper that the arguments ask for, for variables of these shapes."""
    if level is None:
        return Unclipped()
    if isinstance(level, QuantileClipLevel):
        return QuantileClipper(level, mode, len(shapes))
    if level == "auto":
        return AutoClipper(mode, shapes)
    if mode == "coordinate":
        return CoordinateClipper(level)
    return FixedClipper(level, mode)


class Unclipped(Clipper):
    def plan(
        self, measured: Measured, state: Sequence[Tensor], receiver: Receiver
    ) -> Plan:
        level = ops.cast(math.inf, measured.dtype)
        return Plan(NoClipping(measured.whole, level), _is_finite(measured), level)


@dataclass(frozen=True)
class FixedClipper(Clipper):
    level: float
    mode: Mode

    def plan(
        self, measured: Measured, state: Sequence[Tensor], receiver: Receiver
    ) -> Plan:
        level = ops.cast(self.level, measured.dtype)
        clipping = NormClipping(measured.norms(self.mode), level)
        return Plan(clipping, _is_finite(measured), level)


@dataclass(frozen=True)
class CoordinateClipper(Clipper):
    level: float

    def plan(
        self, measured: Measured, state: Sequence[Tensor], receiver: Receiver
    ) -> Plan:
        level = ops.cast(self.level, measured.dtype)
        clipping = CoordinateClipping(measured, self.level)
        return Plan(clipping, _is_finite(measured), level)


@dataclass(frozen=True)
class QuantileClipper(Clipper):
    level: QuantileClipLevel
    mode: Mode
    variable_count: int

    def state_shapes(self) -> list[Shape]:
        return _for_each_norm(quantile.SHAPES, self.mode, self.variable_count)

    def plan(
        self, measured: Measured, state: Sequence[Tensor], receiver: Receiver
    ) -> Plan:
        norms = measured.norms(self.mode)
        levels, after = quantile.follow(
            state, norms.value, self.level.quantile, self.level.factor
        )
        return _tracked_plan(measured, norms, levels, after)


class AutoClipper(Clipper):
    def __init__(self, mode: Mode, shapes: Sequence[Shape]) -> None:
        self._mode, self._variable_count = mode, len(shapes)
        self._sample = Sample(shapes, mode)

    def state_shapes(self) -> list[Shape]:
        return _for_each_norm(auto_state.SHAPES, self._mode, self._variable_count)

    def plan(
        self, measured: Measured, state: Sequence[Tensor], receiver: Receiver
    ) -> Plan:
        norms = measured.norms(self._mode)
        direction = self._sample.direction(measured.gradients, norms)
        dtype = measured.dtype
        levels, gain, after = auto.follow(
            state, norms.value, direction, receiver, dtype
        )
        if receiver.stride is not None:
            levels = auto.shorten(levels, receiver.stride, self._mode, dtype)
        return _tracked_plan(measured, norms, levels, after, gain)


def _is_finite(measured: Measured) -> Tensor:
    return ops.isfinite(measured.whole.scaled)


def _for_each_norm(shapes: Sequence[Shape], mode: Mode, count: int) -> list[Shape]:
    return [(count, *shape) if mode == "variable" else shape for shape in shapes]


def _tracked_plan(
    measured: Measured,
    norms: Norms,
    levels: Tensor,
    after: Sequence[Tensor],
    gain: Tensor | None = None,
) -> Plan:
    # Levels for each variable are reported as the global norm that they allow.
    overall = ops.sqrt(ops.total(levels**2)) if len(levels.shape) else levels
    return Plan(NormClipping(norms, levels, gain), _is_finite(measured), overall, after)
