"""Whether an update is applied or skipped, and why."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_clipada._clipping.norms import GradientNorms
from keras_clipada._clipping.plans import Plan
from keras_clipada._keras.internals import dtype_of
from keras_clipada._types import Condition, Tensor, Variable


class Outcome(NamedTuple):
    """What becomes of an update. Exactly one of these holds.

    Attributes:
        is_spike: The gradient is finite, and is skipped for its size.
        is_nonfinite: The update is skipped for a NaN, an infinity or an overflow.
    """

    is_applied: Condition
    is_spike: Condition = False
    is_nonfinite: Condition = False

    def for_host(self) -> list[Tensor]:
        return [each for each in self if not isinstance(each, bool)]


class SkipRule(NamedTuple):
    """When to skip. A square above `largest_square` counts as not finite."""

    skip_nonfinite: bool
    skip_above: float | None
    largest_square: float

    def outcome(
        self, measured: GradientNorms, plan: Plan, square: Tensor | None
    ) -> Outcome:
        """Decide, given a bound on the squares that the update would store."""
        if not self.skip_nonfinite and self.skip_above is None:
            return Outcome(is_applied=True)
        is_finite = can_store = measured.is_finite
        if square is not None:
            can_store = is_finite & (square <= self.largest_square)
        if self.skip_above is None:
            return Outcome(is_applied=can_store, is_nonfinite=~can_store)

        usual = plan.usual_norm() if plan.usual_norm else plan.level
        # A level that follows the norms gives 0 until it has seen a few.
        is_over = (usual > 0) & (measured.whole.value > self.skip_above * usual)
        is_applied = can_store & ~is_over if self.skip_nonfinite else ~is_over
        is_spike = is_over & is_finite
        return Outcome(is_applied, is_spike, is_nonfinite=~is_applied & ~is_spike)


def largest_square(variables: Sequence[Variable]) -> float:
    """Return the largest number that the slots of all of these variables can hold."""
    is_wide = set(map(dtype_of, variables)) == {"float64"}
    return float(np.finfo("float64" if is_wide else "float32").max)
