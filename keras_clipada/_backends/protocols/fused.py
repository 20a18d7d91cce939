"""The update of all variables, described as data for a backend's fused kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from keras_clipada._types import Gradients, Operand, Tensor, Variable


class KernelScaling(NamedTuple):
    """c = clamp(g * factor, -bound, bound). What is None is left out.

    `factor` is a scalar, a vector with one value a variable, or a list with a vector
    for each variable, which runs along its last axis.
    """

    gradients: Gradients
    factor: Tensor | Gradients | None = None
    bound: Operand | None = None


@dataclass(frozen=True)
class FusedUpdate:
    """What `update_step` would do to all variables. Sequences are in build order.

    For each variable `x` that has a clipped gradient `c` and the multiplier `k`:

        x = x * (1 - k * shrinkage)                   # if it is decayed
        m = m + (1 - beta_1) * (c - m)                # m = c where there is no slot
        S = S + weight * c^2 - forget * S             # if S is a slot
        x = x - k * rate * step_factor * m / (sqrt(floor + S) + epsilon)

    Where S is not a slot there is no division, and `step_factor` may hold one value a
    variable. `masters` are the float32 copies of half-precision variables.
    `is_adam` says that m and S are slots, `weight` is `forget`, `floor` is 0 and
    nothing is delayed.

    A pair of accumulators has the means of S in each row and each column of a matrix.
    With a `step_bound`, m is cut to that many times its divisor, in its slot too.
    """

    variables: list[Variable]
    scaling: KernelScaling
    momentums: list[Variable | None]
    accumulators: list[Variable | tuple[Variable, Variable] | None]
    masters: list[Variable | None]
    multipliers: Sequence[float]
    decayed: Sequence[bool]
    shrinkage: Tensor
    rate: Tensor
    step_factor: Tensor
    weight: Tensor
    floor: Tensor
    step_bound: Tensor | None
    beta_1: float
    forget: float
    epsilon: Operand
    delayed: bool
    is_adam: bool
