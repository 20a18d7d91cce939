"""Each row's loss, as the losses from `compile` give it before they reduce it."""

import math
from typing import Any

import keras

from keras_clipada._backends import ops, rows
from keras_clipada._backends.protocols.rows import Count
from keras_clipada._fit.screening import batches, labels
from keras_clipada._keras import model_calls, patching
from keras_clipada._types import Tensor

# With these, a label of -999 pulls as a squared error of 999 would, whatever its loss.
_LINEAR_IN_TARGET = (
    keras.losses.binary_crossentropy,
    keras.losses.binary_focal_crossentropy,
    keras.losses.categorical_crossentropy,
    keras.losses.categorical_focal_crossentropy,
)
# Stands in for an infinite loss until the masks are applied, since 0 * inf is NaN.
_OVERFLOW = 3e38


class Losses:
    """Measures the compiled losses during one call of them.

    Attributes:
        sizes: For each loss that is given by row, its size before any weights.
        shared: The values of the other losses, which give one number a batch.
        bad_labels: For each sparse cross-entropy, the rows with an impossible label.
        class_labels: The targets of each sparse cross-entropy.
    """

    def __init__(self, count: Count) -> None:
        self.sizes: list[Tensor] = []
        self.shared: list[Tensor] = []
        self.bad_labels: list[Tensor] = []
        self.class_labels: list[Tensor] = []
        self._count = count

    def measure(self, loss: Any, y: Any, predictions: Any, weights: Any) -> Tensor:
        """Take the place of one loss: record its values by row, and sum them."""
        values, is_unreduced = _values(loss, y, predictions, weights)
        if not is_unreduced or not batches.may_have(values, self._count):
            self.shared.append(values)
            return ops.sum(values)
        if labels.is_sparse(loss):
            is_marked = values < labels.STILL_MARKED
            self.bad_labels.append(batches.any_in_row(is_marked))
            self.class_labels.append(y)
            values = ops.where(is_marked, 0.0, values)
        sizes = rows.mean(abs(values), batches.other_axes(values))
        if len(values.shape) == 1 and getattr(loss, "fn", None) in _LINEAR_IN_TARGET:
            pulls = rows.mean_square(y, batches.other_axes(y))
            pulls = rows.fitted(pulls, rows.count(sizes))
            sizes = ops.where((sizes > 0) & (sizes < pulls), pulls, sizes)
        self.sizes.append(rows.fitted(sizes, self._count))
        return ops.sum(values)


def _values(loss: Any, y: Any, predictions: Any, weights: Any) -> tuple[Tensor, bool]:
    """Return the masked values, and whether they came from the loss's `call`.

    A loss that overrides `__call__` may not use `call`, and its rows cannot be weighed.
    """
    unreduced, calls = patching.copy_with(loss, reduction=None), []
    own_call = unreduced.call

    def call(y: Any, predictions: Any, *args: Any, **kwargs: Any) -> Any:
        calls.append(True)
        if labels.is_sparse(loss):
            return labels.marked(loss, own_call, y, predictions, allows_padding=True)
        return _without_overflow(own_call(y, predictions, *args, **kwargs), y)

    vars(unreduced)["call"] = call
    if weights is not None:
        # A weight of 0 masks. Any other says how much a row matters, not how wild.
        weights = ops.cast(weights, "float32")
        weights = ops.cast(weights != 0, "float32") + 0 * weights
    values = ops.cast(unreduced(y, predictions, weights), "float32")
    return ops.where(values >= _OVERFLOW, math.inf, values), bool(calls)


def _without_overflow(values: Any, y: Any) -> Any:
    """Make the loss of a huge target finite, so that a mask can still remove it."""
    if not (batches.numbers(values, "float32") and rows.is_tensor(y) and len(y.shape)):
        return values
    is_huge = batches.any_in_row(abs(y) > math.sqrt(_OVERFLOW) / 2)
    is_huge = is_huge & ~batches.any_in_row(~ops.isfinite(y))
    is_huge = batches.along_rows(rows.fitted(is_huge, rows.count(values)), values)
    finite = ops.where(is_huge & (values == math.inf), _OVERFLOW, values)
    return model_calls.masked(finite, model_calls.mask_of(values))
