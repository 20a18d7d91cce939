"""Clippers: functions from the norms of an update to a plan for it.

Those that follow the norms over time are here, and the others in `given.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from keras_clipada._backends import ops
from keras_clipada._clipping import auto, auto_migration, auto_state, quantile
from keras_clipada._clipping.given import GivenClipper, RelativeClipper, Unclipped
from keras_clipada._clipping.levels import (
    MovingLevel,
    QuantileClipLevel,
    RelativeClipLevel,
)
from keras_clipada._clipping.norms import GradientNorms
from keras_clipada._clipping.plans import Clipper, Plan, combined
from keras_clipada._clipping.rule_traits import RuleTraits
from keras_clipada._clipping.sample import Sample
from keras_clipada._clipping.scaling import NormScaling
from keras_clipada._types import ClipMode, Shape, Tensor, Variable

ClipLevel: TypeAlias = (
    float | Literal["auto"] | QuantileClipLevel | RelativeClipLevel | MovingLevel | None
)


def make_clipper(
    level: ClipLevel,
    mode: ClipMode,
    variables: Sequence[Variable],
    state_mode: ClipMode | None = None,
) -> Clipper:
    """Return the clipper that the arguments ask for.

    A schedule or a variable has none of its own: each step makes one for its value.
    `state_mode` is the mode that shapes the state of `"auto"`, if that is another.
    """
    if isinstance(level, float):
        return GivenClipper(level, mode, variables)
    if isinstance(level, RelativeClipLevel):
        return RelativeClipper(level, mode, variables)
    if isinstance(level, QuantileClipLevel):
        return QuantileClipper(level, mode, len(variables))
    if isinstance(level, str):
        shapes = [tuple(variable.shape) for variable in variables]
        return AutoClipper(mode, state_mode or mode, shapes)
    return Unclipped()


@dataclass(frozen=True)
class QuantileClipper(Clipper):
    level: QuantileClipLevel
    mode: ClipMode
    variable_count: int

    def state_shapes(self) -> list[Shape]:
        return _for_each_norm(quantile.SHAPES, self.mode, self.variable_count)

    def plan(
        self, measured: GradientNorms, state: Sequence[Tensor], traits: RuleTraits
    ) -> Plan:
        norms = measured.norms(self.mode)
        levels, after = quantile.follow(
            state, norms.value, self.level.quantile, self.level.factor
        )
        scaling = NormScaling(norms, levels)
        # While a level is 0, it only observes the norms.
        scaling.clipped = ops.any(scaling.exceeds & (levels > 0))
        return Plan(scaling, combined(levels), after)


class AutoClipper(Clipper):
    """The "auto" level. If `mode` is not `state_mode`, all rows of state are equal."""

    needs_traits = True

    def __init__(
        self, mode: ClipMode, state_mode: ClipMode, shapes: Sequence[Shape]
    ) -> None:
        self._mode, self._merges = mode, mode != state_mode
        self._shapes = _for_each_norm(auto_state.SHAPES, state_mode, len(shapes))
        self._sample = Sample(shapes, mode)

    def state_shapes(self) -> list[Shape]:
        return self._shapes

    def plan(
        self, measured: GradientNorms, state: Sequence[Tensor], traits: RuleTraits
    ) -> Plan:
        norms, dtype = measured.norms(self._mode), measured.dtype
        direction = self._sample.direction(measured.gradients, norms)
        merges, assumptions = self._merges, []
        if measured.assume_no_overflow:
            assumptions = [~ops.any(auto_migration.is_old(state, merges))]
        else:
            state = auto_migration.upgrade(state, traits.ceiling, merges)
        before = auto_state.unpack(state)
        norm = norms.value + 0 * before.seen if merges else norms.value
        followed = auto.follow(before, norm, direction, traits, dtype)

        def each_norm(rows: Tensor) -> Tensor:
            return rows[0] if merges else rows

        def to_store(after: auto_state.AutoState) -> list[Tensor]:
            """Pack `after` for every row, except where the norm is 0."""
            is_zero, packed = norm == 0, auto_state.pack(after)
            if ops.peek(ops.any(is_zero)) is False:
                return packed
            return auto_state.choose(is_zero, state, packed)

        level = each_norm(followed.level)
        gain = None if followed.gain is None else each_norm(followed.gain)
        if traits.sgd_step is not None:
            level = auto.shorten(level, traits.sgd_step, self._mode, dtype)
        return Plan(
            NormScaling(norms, level, gain),
            combined(level),
            to_store(followed.after),
            assumptions,
            usual_norm=lambda: combined(each_norm(followed.usual())),
            state_after_spike=lambda: to_store(followed.after_spike),
        )


def _for_each_norm(shapes: Sequence[Shape], mode: ClipMode, count: int) -> list[Shape]:
    return [(count, *shape) if mode == "variable" else shape for shape in shapes]
