"""What a clipper is, and what it decides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from keras_clipada._backends import ops
from keras_clipada._clipping.norms import GradientNorms
from keras_clipada._clipping.rule_traits import RuleTraits
from keras_clipada._clipping.scaling import Scaling
from keras_clipada._types import Shape, Tensor


@dataclass(frozen=True)
class Plan:
    """How to clip one update.

    Attributes:
        level: For the statistics.
        next_state: Stored only if the update is applied.
        assumptions: Conditions that a first try has taken for granted. If one is false,
            the update is worked out again with `assume_no_overflow` off.
        usual_norm: Gives the global norm that `skip_above` multiplies, if not `level`.
        state_after_spike: Gives the state for such a skip, if not `next_state`.
    """

    scaling: Scaling
    level: Tensor
    next_state: Sequence[Tensor] = ()
    assumptions: Sequence[Tensor] = ()
    usual_norm: Callable[[], Tensor] | None = None
    state_after_spike: Callable[[], Sequence[Tensor]] | None = None


class Clipper(Protocol):
    """Decides how to clip an update. It writes no variable."""

    # Finding the traits can cost a call of a schedule. Without this, they are empty.
    needs_traits: ClassVar[bool] = False

    def state_shapes(self) -> list[Shape]:
        """Return the shapes of the state to keep between updates. It starts at 0."""
        return []

    def plan(
        self, measured: GradientNorms, state: Sequence[Tensor], traits: RuleTraits
    ) -> Plan: ...


def combined(levels: Tensor) -> Tensor:
    """Return the global norm that a level, or a vector of levels, allows."""
    return ops.sqrt(ops.sum(levels**2)) if len(levels.shape) else levels
