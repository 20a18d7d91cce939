"""The clippers without state: for a level that is given, or read from the weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from keras_clipada._backends import lists, ops
from keras_clipada._clipping import units
from keras_clipada._clipping.levels import RelativeClipLevel
from keras_clipada._clipping.norms import GradientNorms
from keras_clipada._clipping.plans import Clipper, Plan, combined
from keras_clipada._clipping.rule_traits import RuleTraits
from keras_clipada._clipping.scaling import (
    BoundedScaling,
    CoordinateScaling,
    NormScaling,
    NoScaling,
    Scaling,
    UnitScaling,
)
from keras_clipada._types import ClipMode, Operand, Tensor, Variable


class Unclipped(Clipper):
    def plan(
        self, measured: GradientNorms, state: Sequence[Tensor], traits: RuleTraits
    ) -> Plan:
        level = ops.cast(math.inf, measured.dtype)
        return Plan(NoScaling(measured.whole, level), level)


@dataclass(frozen=True)
class GivenClipper(Clipper):
    """One level for every norm: a constant, or a schedule's or variable's value now."""

    level: Operand
    mode: ClipMode
    variables: Sequence[Variable]

    def plan(
        self, measured: GradientNorms, state: Sequence[Tensor], traits: RuleTraits
    ) -> Plan:
        level = ops.cast(self.level, measured.dtype)
        if not isinstance(self.level, float):
            # Nothing has checked this one, and below 0 it would reverse the step.
            level = ops.where(level > 0, level, 0.0)
        scaling: Scaling
        if self.mode == "coordinate":
            bound = self.level if isinstance(self.level, float) else level
            scaling = CoordinateScaling(measured, bound)
        else:
            scaling = _by_norm(measured, self.mode, level)
        return Plan(scaling, level, usual_norm=partial(self._allowed, measured, level))

    def _allowed(self, measured: GradientNorms, level: Tensor) -> Tensor:
        """Return the global norm of a gradient whose norms are all at the level."""
        if self.mode == "unit":
            return level * math.sqrt(sum(measured.units.sizes(measured.values)))
        pairs = zip(self.variables, measured.values, strict=True)
        sizes = [math.prod(v.shape) for v, g in pairs if g is not None]
        counts = {"global": 1, "variable": len(sizes), "coordinate": sum(sizes)}
        return level * math.sqrt(counts[self.mode])


@dataclass(frozen=True)
class RelativeClipper(Clipper):
    level: RelativeClipLevel
    mode: ClipMode
    variables: Sequence[Variable]

    def plan(
        self, measured: GradientNorms, state: Sequence[Tensor], traits: RuleTraits
    ) -> Plan:
        dtype = measured.dtype
        pairs = list(zip(self.variables, measured.gradients, strict=True))
        stored = [None if g is None else ops.read(v) for v, g in pairs]
        weights = lists.cast(stored, [dtype] * len(stored))
        for index, is_present in measured.only_if.items():
            if (w := weights[index]) is not None:
                weights[index] = ops.where(is_present, w, 0)
        if self.mode == "coordinate":
            bounds = [None if w is None else self._level(abs(w)) for w in weights]
            overall = ops.sqrt(ops.sum(lists.sums_of_squares(bounds, dtype)))
            for index, (variable, g) in enumerate(pairs):
                if g is not None and (rows := ops.split_rows(g)[1]) is not None:
                    w = ops.cast(ops.read(variable, rows), dtype)
                    bounds[index] = self._level(abs(w))
            return Plan(BoundedScaling(measured, overall, bounds), overall)
        if self.mode == "unit":
            squares = units.join(measured.units.squares(weights))
        else:
            squares = lists.sums_of_squares(weights, dtype)
        if self.mode == "global":
            squares = ops.sum(squares)
        levels = self._level(ops.sqrt(squares))
        return Plan(_by_norm(measured, self.mode, levels), combined(levels))

    def _level(self, norm: Tensor) -> Tensor:
        return self.level.ratio * ops.maximum(norm, self.level.floor)


def _by_norm(measured: GradientNorms, mode: ClipMode, level: Tensor) -> Scaling:
    if mode == "unit":
        return UnitScaling(measured, level)
    return NormScaling(measured.norms(mode), level)
