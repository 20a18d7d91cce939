"""What a clipper is, and what it decides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from keras_clipada._backends import ops
from keras_clipada._clipping.norms import GradientNorms
from keras_clipada._clipping.rule_traits import RuleTraits
from keras_clipada._clipping.scaling import Scaling
from keras_clipada._types import Shape, Tensor


@dataclass(frozen=True)
class Plan:
    """How to clip one update, and whether to take it.

    Attributes:
        level: For the record.
        next_state: Stored only if the update is taken, or skipped as a finite spike.
        overall: Gives the global norm that `skip_above` multiplies, if not `level`.
        after_spike: Gives the state after a skipped spike, if not `next_state`.
        holds: What a first try assumes, if that is more than finite squares.
    """

    scaling: Scaling
    is_finite: Tensor
    level: Tensor
    next_state: Sequence[Tensor] = ()
    overall: Callable[[], Tensor] | None = None
    after_spike: Callable[[], Sequence[Tensor]] | None = None
    holds: Tensor | None = None


class Clipper(Protocol):
    """Decides on an update. It writes no variable."""

    def state_shapes(self) -> list[Shape]:
        """Return the shapes of the state to keep between updates. It starts at 0."""
        return []

    def plan(
        self, measured: GradientNorms, state: Sequence[Tensor], traits: RuleTraits
    ) -> Plan: ...


def combined(levels: Tensor) -> Tensor:
    """Return the global norm that a level, or a vector of levels, allows."""
    return ops.sqrt(ops.sum(levels**2)) if len(levels.shape) else levels
