"""The logs of a step that was skipped or undone."""

from typing import Any

import keras

from keras_clipada._backends import ops
from keras_clipada._keras import model_internals
from keras_clipada._types import Condition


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
