"""A cause of a NaN, and the words in which all causes are told."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_clipada._backends import ops, rows
from keras_clipada._keras import model_internals

# The square of a larger number overflows float32.
HUGE = 1e18
SUSPECTS = (
    "Look for a logarithm or a root of a number that is not positive, a division by 0, "
    "`exp` of a large number, or a softmax in which all is masked. Bound its input."
)
_MOST_LISTED = 6


class Cause(NamedTuple):
    """Where a NaN came from.

    Attributes:
        subject: The input, variable, layer or loss, which is named only once a run.
        text: Sentences that say what happened, and what to do.
        rows: Flags the rows of the batch that it explains. None stands for all.
        is_overflow: Whether numbers grew too large, as they do if a model diverges.
    """

    subject: str
    text: str
    rows: np.ndarray | None = None
    is_overflow: bool = False


def told(
    subject: str,
    news: str,
    remedy: str,
    rows: np.ndarray | None = None,
    is_overflow: bool = False,
) -> Cause:
    """Return a cause whose text starts with its subject."""
    text = f"{subject[0].upper()}{subject[1:]} {news}. {remedy}"
    return Cause(subject, text, rows, is_overflow)


def as_array(x: Any) -> np.ndarray:
    """Return a tensor of any float or integer type as an array of float64."""
    return np.asarray(keras.ops.convert_to_numpy(x), float)


def is_readable(x: Any) -> bool:
    return rows.is_tensor(x) and ops.is_concrete(x)


def by_row(flags: np.ndarray, count: int) -> np.ndarray | None:
    """Flag each row that has a flag, or return None if there is no axis of rows."""
    has_rows = flags.ndim > 0 and len(flags) == count
    return np.asarray(flags.reshape(count, -1).any(axis=1)) if has_rows else None


def in_rows(flags: np.ndarray | None) -> str:
    if flags is None:
        return "in a batch"
    return f"in {flags.sum():,} of a batch's {len(flags):,} rows"


def in_columns(flags: np.ndarray) -> str:
    """Name the places on the last axis that have a flag, as " in columns 2, 5"."""
    columns = np.flatnonzero(flags.reshape(-1, flags.shape[-1]).any(axis=0))
    return f" in column{'s' * (len(columns) > 1)} {listed(columns)}"


def listed(numbers: Iterable[float]) -> str:
    words = [f"{number:.10g}" for number in numbers]
    more = len(words) - _MOST_LISTED
    return ", ".join(words[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)


def what_is_in(bad: np.ndarray) -> str:
    if np.isinf(bad).any():
        return "an infinity"
    return "NaN" if np.isnan(bad).any() else f"numbers up to {abs(bad).max():.2g}"


def span(arrays: list[np.ndarray], flags: np.ndarray | None) -> str:
    """Describe the finite numbers in the flagged rows, as "from 0 to 3"."""
    parts = [
        x[flags] if flags is not None and x.shape[:1] == flags.shape else x
        for x in arrays
    ]
    numbers = np.concatenate([x[np.isfinite(x)].ravel() for x in parts] + [np.empty(0)])
    if not numbers.size:
        return "not known"
    low, high = numbers.min() + 0.0, numbers.max() + 0.0
    return f"all {low:.3g}" if low == high else f"from {low:.3g} to {high:.3g}"


def title(operation: keras.Operation) -> str:
    kind = type(operation).__name__
    if not isinstance(operation, keras.Layer):
        return f"the operation {kind}"
    noun = "model" if isinstance(operation, keras.Model) else "layer"
    return f"the {noun} {operation.name!r} ({kind})"


def loss_title(model: keras.Model, loss: keras.losses.Loss) -> str:
    name, output = model_internals.loss_name(model, loss)
    return f"the loss {name!r}" + f" of the output {output!r}" * bool(output)
