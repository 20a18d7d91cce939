"""How long each variable's step is at a rate of 1, for `rate_cap`.

A length is the root mean square of the step's entries, if the gradients agree.
"""

from typing import NamedTuple, TypeAlias

import keras

from keras_clipada._backends import ops
from keras_clipada._step.rule import Coefficients, Rule
from keras_clipada._types import Operand, Tensor

_KERAS = keras.optimizers
# These divide each entry by its own recent size, so their steps are about their rate.
_LIKE_ADAM = tuple(
    getattr(_KERAS, name)
    for name in ("Adam", "Adamax", "Lion", "Muon", "Nadam", "ScheduleFreeAdamW")
    if hasattr(_KERAS, name)
)
# Their steps are the rate times the size of the weights.
_RELATIVE = (_KERAS.Adafactor, _KERAS.Lamb)
KNOWN_KERAS = (*_LIKE_ADAM, *_RELATIVE, _KERAS.Adagrad, _KERAS.RMSprop, _KERAS.SGD)

# Optimizers that hold a rate, each with the length of every variable's step at that
# rate. It is 0 for a variable that another one updates.
FixedLengths: TypeAlias = list[tuple[keras.optimizers.Optimizer, list[float]]]


class Lengths(NamedTuple):
    """`mean_s` is what to keep for the next update, if the lengths depend on that."""

    now: Operand
    mean_s: Tensor | None = None


def fixed_length(rule: Rule | keras.optimizers.Optimizer) -> float | None:
    """Return the length if it depends on neither the gradients nor the weights."""
    if isinstance(rule, Rule):
        is_own_s = rule.accumulator_mode in ("coordinate", "factored")
        is_plain = rule.eta == 1 and rule.b0 == 0 and not rule.delayed
        return 1.0 if rule.beta_2 is not None and is_own_s and is_plain else None
    if isinstance(rule, _KERAS.RMSprop):
        return _with_momentum(rule)
    return 1.0 if isinstance(rule, _LIKE_ADAM) else None


def with_slots(rule: Rule, now: Coefficients, squares: Tensor, s: Tensor) -> Lengths:
    """Follow one entry whose gradient has the mean `squares`, and whose S is `s`."""
    after = s + rule.accumulator_change(s, squares, now)
    divisor = rule.divisor(s if rule.delayed else after, now)
    size = ops.sqrt(squares) * (now.correction * now.bias_m)
    return Lengths(rule.divide(size, divisor), after)


def of_keras(
    optimizer: keras.optimizers.Optimizer, squares: Tensor, s: Tensor, sizes: Tensor
) -> Tensor:
    """Return the lengths for one of `KNOWN_KERAS` that has no `fixed_length`.

    Args:
        optimizer: Its kind and its constants are read.
        squares: The mean square of each clipped gradient.
        s: Their sum over all updates, with this one.
        sizes: The root mean square of each variable.
    """
    if isinstance(optimizer, _RELATIVE):
        return sizes
    if isinstance(optimizer, _KERAS.SGD):
        return ops.sqrt(squares) * _with_momentum(optimizer)
    floor = optimizer.initial_accumulator_value + optimizer.epsilon
    return ops.sqrt(squares / (s + floor))


def _with_momentum(optimizer: keras.optimizers.Optimizer) -> float:
    return 1 / max(1 - optimizer.momentum, 1e-3)
