"""Keeps the copies that fill a batch out of the metrics from `compile`."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import keras

from keras_clipada._backends import ops, rows
from keras_clipada._fit.screening import batches
from keras_clipada._keras import internals
from keras_clipada._types import Tensor

# Two sums agree if they differ by less than this share of the size of their terms.
_ROUNDING = 3e-6


def update_without_copies(
    is_kept: Tensor,
    metrics: list[keras.metrics.Metric],
    update: Callable[..., Any],
    batch: Any,
) -> None:
    """Have `update(*batch)` count only the kept rows in these metrics."""
    if ops.is_concrete(is_kept):
        update(*batches.only(batch, is_kept))
    else:
        _update_and_subtract(metrics, is_kept, update, batch)


def _update_and_subtract(
    metrics: list[keras.metrics.Metric],
    is_kept: Tensor,
    update: Callable[..., Any],
    batch: Any,
) -> None:
    """Update the metrics for the kept rows only, without changing any shape.

    Many metrics take no weights by row, but most keep sums over rows. So one good row
    fills the empty places, and its part is then subtracted. A metric that is no such
    sum, like R^2 over each batch, gets the batch with its copies instead.
    """
    places = rows.positions(rows.count(is_kept))
    one = rows.take(rows.order(ops.cast(~is_kept, "int32")), 0 * places)
    # The batch as it is, its good rows, its copies, and the filler alone.
    fillings = ops.where(is_kept, places, one), ops.where(is_kept, one, places), one
    states = [state_of(metrics)]
    for each in (batch, *(batches.rearranged(batch, x) for x in fillings)):
        update(*each)
        states.append(state_of(metrics))
    if states[0].keys() != states[-1].keys():
        return  # TensorFlow drops a trace that creates variables, and makes another.

    left_out = ops.sum(ops.cast(~is_kept, "int32"))
    size = ops.maximum(ops.sum(0 * places + 1), 1)
    for metric in metrics:
        courses = [[state[id(v)] for state in states] for v in metric.variables]
        applies = left_out > 0
        for course in courses:
            applies &= _adds_up(course)
        for variable, course in zip(metric.variables, courses, strict=True):
            value, dtype = course[1], internals.dtype_of(variable)
            if dtype != "bool":
                _, good, _, filler = _changes(course)
                divisor = ops.cast(size, dtype)
                each = filler // divisor if "int" in dtype else filler / divisor
                exact = course[0] + good - each * ops.cast(left_out, dtype)
                value = ops.where(applies, exact, value)
            ops.assign(variable, value)


def state_of(metrics: list[keras.metrics.Metric]) -> dict[int, Tensor]:
    return {id(v): ops.read_copy(v) for metric in metrics for v in metric.variables}


def _changes(course: list[Tensor]) -> list[Tensor]:
    return [after - before for before, after in pairwise(course)]


def _adds_up(course: list[Tensor]) -> Tensor:
    """Say whether a variable changed in the four updates as a sum over rows would."""
    course = [ops.cast(x, "float32") for x in course]
    whole, good, copies, filler = _changes(course)
    error = abs(good + copies - whole - filler)
    slack = _ROUNDING * sum(map(abs, course))
    return ~ops.any(~(ops.isfinite(error) & (error <= slack)))
