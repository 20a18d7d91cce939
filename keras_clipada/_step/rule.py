"""The arithmetic of Algorithms 1 to 4, apart from clipping.

    m   = beta_1 * m + (1 - beta_1) * c
    S   = decay * S + weight * |c|^2
    b^2 = decay^n * b0^2 + S
    x   = x - learning_rate * m / (b + epsilon)

S is kept apart from b0^2: with eta = gamma^2, an increment is too small to change
b0^2 in float32.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from keras_clipada._backends import ops
from keras_clipada._types import AccumulatorMode, Operand, Tensor

# This bounds the step of an entry that is so small that float32 loses its square.
_SMALLEST_EPSILON = 1e-16
# A weight of 0 must still give a finite `bound`.
_SMALLEST_WEIGHT = 1e-30
# In rates. After a long run of zeros, Adam with its usual momentum reaches about this.
# Without momentum it would reach 32.
_LONGEST_ADAM_STEP = 6.0


class Coefficients(NamedTuple):
    """The scalars of one update. Bias correction is in `floor` and `correction`.

    `correction` has been divided by `bias_m`, the part that makes up for m.
    """

    weight: Tensor
    floor: Tensor
    correction: Tensor
    epsilon: Operand
    bias_m: Operand = 1.0


@dataclass(frozen=True)
class Rule:
    """The constants that tell the optimizers apart. The defaults are plain SGD."""

    accumulator_mode: AccumulatorMode | None = None
    delayed: bool = False
    eta: float | Literal["lr_squared"] = 1.0
    b0: float = 1.0
    beta_1: float = 0.0
    beta_2: float | None = None
    epsilon: float = 0.0
    bias_correction: bool = False

    @property
    def forget(self) -> float:
        """The share of S that a step forgets: 1 - decay, more exact in float32."""
        return 0.0 if self.beta_2 is None else 1 - self.beta_2

    @property
    def steps_like_adam(self) -> bool:
        """Whether each entry is divided by its own recent size, and by nothing else."""
        has_own_s = self.accumulator_mode in ("coordinate", "factored")
        is_plain = self.eta == 1 and self.b0 == 0 and not self.delayed
        return self.beta_2 is not None and has_own_s and is_plain

    @property
    def is_adam(self) -> bool:
        """Whether this is plain Adam, for which backends have kernels of their own."""
        has_slots = self.beta_1 > 0 and self.accumulator_mode == "coordinate"
        return self.steps_like_adam and has_slots

    def coefficients(
        self, done: Tensor, learning_rate: Tensor, gain: Tensor | None
    ) -> Coefficients:
        """Return the scalars of the update that follows `done` earlier ones.

        `gain` is any factor by which the clipped gradient has been scaled down.
        """
        t, epsilon = done + 1, self._epsilon(gain)
        one = t / t
        eta = learning_rate**2 if self.eta == "lr_squared" else self.eta * one
        if self.beta_2 is None:
            return Coefficients(eta, self.b0**2 * one, one, epsilon)
        n = done if self.delayed else t
        floor = self.b0**2 * (ops.exp(n * _log(self.beta_2)) if self.b0 else one)
        if not self.bias_correction:
            return Coefficients(eta * self.forget, floor, one, epsilon)
        # As in Keras' Adam, the divisor of S is moved outside `b + epsilon`.
        bias_m = -ops.expm1(t * _log(self.beta_1))
        bias_s = ops.where(n > 0, -ops.expm1(n * _log(self.beta_2)), 1.0)
        weight, correction = eta * self.forget, ops.sqrt(bias_s) / bias_m
        return Coefficients(weight, floor * bias_s, correction, epsilon, bias_m)

    def momentum_change(self, m: Tensor, c: Tensor) -> Tensor:
        """Return what a clipped gradient adds to m."""
        return (c - m) * (1 - self.beta_1)

    def accumulator_change(
        self, s: Tensor, square: Tensor, now: Coefficients
    ) -> Tensor:
        """Return what a squared clipped gradient adds to S."""
        gain = now.weight * square
        return gain - s * self.forget if self.forget else gain

    def divisor(self, s: Tensor, now: Coefficients) -> Tensor:
        """Return b + epsilon."""
        b = ops.sqrt(s + now.floor if self.b0 else s)
        return b + now.epsilon if self.epsilon else b

    def divide(self, x: Tensor, divisor: Tensor) -> Tensor:
        return (
            x / divisor if self.epsilon else ops.where(divisor == 0, 0.0, x / divisor)
        )

    def bound(self, now: Coefficients) -> Tensor | None:
        """Return the largest |m| / (b + epsilon) that a factored update lets through.

        Factors can put a rare entry's S far too low. For AdaGrad, this is the most that
        the ratio can reach with a true sum of squares, and no delay.
        """
        if self.accumulator_mode != "factored":
            return None
        weight = ops.maximum(now.weight, _SMALLEST_WEIGHT)
        if self.beta_2 is None:
            return ops.sqrt((1 - self.beta_1) / (1 + self.beta_1) / weight)
        return _LONGEST_ADAM_STEP * ops.sqrt(self.forget / weight) / now.correction

    def _epsilon(self, gain: Tensor | None) -> Operand:
        """Scale epsilon by `gain`, or it would stop variables with small gradients.

        With a b0 it stays: that would gain nothing, and it bounds a delayed step.
        """
        if gain is None or self.b0 or not self.epsilon:
            return self.epsilon
        smallest = min(self.epsilon, _SMALLEST_EPSILON)
        return ops.maximum(self.epsilon * ops.max(gain), smallest)


def _log(beta: float) -> float:
    # Finite for a beta of 0, so that beta^0 comes out as 1.
    return math.log(beta) if beta else -1e4
