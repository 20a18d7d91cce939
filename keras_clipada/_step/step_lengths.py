"""How long each variable's step is at a rate of 1, for `rate_cap`.

A length is the root mean square of the step's entries, if the gradients agree.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import keras

from keras_clipada._backends import ops
from keras_clipada._step.rule import Coefficients, Rule
from keras_clipada._types import Operand, Tensor

_KERAS = keras.optimizers
# These divide each entry by its own recent size, so their steps are about their rate.
_NAMES = "Adam", "Adamax", "Lion", "Muon", "Nadam", "ScheduleFreeAdamW"
_LIKE_ADAM = tuple(getattr(_KERAS, name) for name in _NAMES if hasattr(_KERAS, name))
# Their steps are the rate times the size of the weights.
_RELATIVE = (_KERAS.Adafactor, _KERAS.Lamb)
_ADAPTIVE = (*_LIKE_ADAM, *_RELATIVE, _KERAS.Adagrad, _KERAS.RMSprop)
KNOWN_KERAS = (*_ADAPTIVE, _KERAS.SGD)
# These take about the same steps when all gradients are multiplied by one number.
SCALE_FREE = (*_ADAPTIVE, _KERAS.Adadelta)

# Optimizers that hold a rate, each with the length of every variable's step at that
# rate. It is 0 for a variable that another one updates.
FixedLengths: TypeAlias = list[tuple[keras.optimizers.Optimizer, Sequence[float]]]


class Lengths(NamedTuple):
    """`mean_s` is what to keep for the next update, if the lengths depend on that."""

    now: Operand
    mean_s: Tensor | None = None


def fixed_length(optimizer: keras.optimizers.Optimizer) -> float | None:
    """Return the length if it depends on neither the gradients nor the weights."""
    if isinstance(optimizer, _KERAS.RMSprop):
        return 1 / friction(optimizer)
    return 1.0 if isinstance(optimizer, _LIKE_ADAM) else None


def with_slots(rule: Rule, now: Coefficients, squares: Tensor, s: Tensor) -> Lengths:
    """Return the step of a typical entry, with the squared gradient `squares`."""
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
        return ops.sqrt(squares) * (1 / friction(optimizer))
    floor = optimizer.initial_accumulator_value + optimizer.epsilon
    return ops.sqrt(squares / (s + floor))


def friction(optimizer: keras.optimizers.Optimizer) -> float:
    """Return 1 - momentum. Its inverse is how much momentum lengthens a step."""
    return max(1 - optimizer.momentum, 1e-3)
