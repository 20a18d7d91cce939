"""What a clipper may know of the update rule that takes its gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from keras_clipada._types import Tensor, Variable


class SgdStep(NamedTuple):
    """A rule that moves `variables` by `rate` times the gradient, as SGD does."""

    rate: Tensor
    variables: Sequence[Variable]


class RuleTraits(NamedTuple):
    """How the size of a gradient affects the step. What does not apply is None.

    Attributes:
        ceiling: For a rule that divides by the size of past gradients: the largest
            typical norm that it should be given.
        is_trained: Whether it has taken gradients that the clipper never saw.
    """

    ceiling: float | None = None
    is_trained: Tensor | None = None
    sgd_step: SgdStep | None = None
