"""The update of all variables, described as data for a backend's fused kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

from keras_clipada._types import Gradients, Tensor, Variable


@dataclass(frozen=True)
class FusedUpdate:
    """What `update_step` would do to all variables. Sequences are in build order.

    For each variable `x` that has a gradient `g`:

        x = x * (1 - shrinkage)                       # if it is decayed
        c = clamp(g * unit * factor, -bound, bound)
        m = m + (1 - beta_1) * (c - m)                # m = c where there is no slot
        S = S + weight * c^2 - forget * S             # if S is a slot
        x = x - rate * m / (sqrt(floor + S) + epsilon)   # x - rate * m if it is not

    `unit`, `factor` and `rate` are scalars, or hold one value a variable.
    `is_adam` says that m and S are slots, `weight` is `forget`, `floor` is 0 and
    nothing is delayed.
    """

    variables: list[Variable]
    gradients: Gradients
    momentums: list[Variable | None]
    accumulators: list[Variable | None]
    decayed: Sequence[bool]
    shrinkage: Tensor
    unit: Tensor
    factor: Tensor
    bound: float | None
    rate: Tensor
    weight: Tensor
    floor: Tensor
    beta_1: float
    forget: float
    epsilon: float
    delayed: bool
    is_adam: bool
