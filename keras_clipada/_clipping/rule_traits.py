"""What a clipper may know of the update rule that takes its gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_clipada._backends import ops
from keras_clipada._types import Gradients, Tensor, Variable


class SgdStep(NamedTuple):
    """A rule that moves `variables` by `rate` times the gradient, as SGD does."""

    rate: Callable[[], Any]
    variables: Sequence[Variable]

    def weights(self) -> Gradients:
        return [ops.read(variable) for variable in self.variables]


@dataclass(frozen=True)
class RuleTraits:
    """The functions are called only by a clipper that needs them.

    Attributes:
        ceiling: For a rule that divides by the size of past gradients: the largest
            typical norm that it should be given.
        is_trained: Says whether it has taken gradients that the clipper never saw.
    """

    ceiling: float | None = None
    is_trained: Callable[[], Tensor] | None = None
    sgd_step: SgdStep | None = None
