"""The logs and the logged losses of a step that was skipped or undone."""

from typing import Any

import keras

from keras_clipada._backends import ops
from keras_clipada._keras import model_internals
from keras_clipada._types import Condition, Tensor, Variable


def repaired_logs(model: keras.Model, logs: Any, are_valid: Condition) -> Any:
    """Return `logs`, or the metrics' current results if the logs are not valid."""
    if ops.peek(are_valid) or not isinstance(logs, dict | None):
        return logs
    results = model_internals.metric_results(model)
    if logs is None:
        return results
    return {
        name: keras.ops.where(are_valid, x, results[name]) if name in results else x
        for name, x in logs.items()
    }


def clear_nonfinite(totals: list[Variable]) -> None:
    """Take an earlier batch's NaN out of these sums, where it would hide the next."""
    for variable in totals:
        total = ops.read(variable)
        ops.assign(variable, ops.where(_is_finite(total), total, 0))


def bring_back_nonfinite(totals: list[Variable], before: list[Tensor]) -> None:
    """Undo `clear_nonfinite`, given the values from before it."""
    for variable, total in zip(totals, before, strict=True):
        ops.assign(variable, ops.where(_is_finite(total), ops.read(variable), total))


def _is_finite(x: Tensor) -> Tensor:
    return ops.isfinite(ops.as_gradient(x))
