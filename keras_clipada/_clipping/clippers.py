"""Clippers: functions from the norms of an update to a plan for it.

Those that follow the norms over time are here, and the others in `given.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from keras_clipada._clipping import auto, auto_state, quantile
from keras_clipada._clipping.given import GivenClipper, RelativeClipper, Unclipped
from keras_clipada._clipping.levels import (
    MovingLevel,
    QuantileClipLevel,
    RelativeClipLevel,
)
from keras_clipada._clipping.norms import Measured, Norms
from keras_clipada._clipping.plans import Clipper, Plan, TrackedClipping, combined
from keras_clipada._clipping.receiver import Receiver
from keras_clipada._clipping.sample import Sample
from keras_clipada._types import ClipMode, Shape, Tensor, Variable

ClipLevel: TypeAlias = (
    float | Literal["auto"] | QuantileClipLevel | RelativeClipLevel | MovingLevel | None
)


def make_clipper(
    level: ClipLevel, mode: ClipMode, variables: Sequence[Variable]
) -> Clipper:
    """Return the clipper that the arguments ask for.

    A schedule or a variable has none of its own: each step makes one for its value.
    """
    if isinstance(level, float):
        return GivenClipper(level, mode, variables)
    if isinstance(level, RelativeClipLevel):
        return RelativeClipper(level, mode, variables)
    if isinstance(level, QuantileClipLevel):
        return QuantileClipper(level, mode, len(variables))
    if isinstance(level, str):
        return AutoClipper(mode, [tuple(variable.shape) for variable in variables])
    return Unclipped()


@dataclass(frozen=True)
class QuantileClipper(Clipper):
    level: QuantileClipLevel
    mode: ClipMode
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
        return _tracked_plan(measured, norms, levels, levels, after)


class AutoClipper(Clipper):
    def __init__(self, mode: ClipMode, shapes: Sequence[Shape]) -> None:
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
        levels, usual, gain, after, after_spike = auto.follow(
            state, norms.value, direction, receiver, dtype
        )
        if receiver.stride is not None:
            levels = auto.shorten(levels, receiver.stride, self._mode, dtype)
        return _tracked_plan(measured, norms, levels, usual, after, gain, after_spike)


def _for_each_norm(shapes: Sequence[Shape], mode: ClipMode, count: int) -> list[Shape]:
    return [(count, *shape) if mode == "variable" else shape for shape in shapes]


def _tracked_plan(
    measured: Measured,
    norms: Norms,
    levels: Tensor,
    usual: Tensor,
    after: Sequence[Tensor],
    gain: Tensor | None = None,
    after_spike: Callable[[], Sequence[Tensor]] | None = None,
) -> Plan:
    return Plan(
        TrackedClipping(norms, levels, gain),
        measured.is_finite,
        combined(levels),
        after,
        overall=lambda: combined(usual),
        after_spike=after_spike,
    )
