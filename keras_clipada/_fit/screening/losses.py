"""Each row's loss, as the losses from `compile` give it before they reduce it."""

import math
from functools import partial, reduce
from operator import and_
from typing import Any, NamedTuple

import keras

from keras_clipada._backends import ops, rows
from keras_clipada._backends.protocols.rows import Count
from keras_clipada._fit.screening import batches, labels, missing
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


class LossCall(NamedTuple):
    loss: keras.losses.Loss
    y: Any
    predictions: Any
    values: Tensor


class Losses:
    """Measures the compiled losses during one call of them.

    With `sums`, it takes missing targets out of each loss that they would spoil.

    Attributes:
        calls: Each call of a loss, with the values that it gave.
        sizes: For each loss that is given by row, its size before any weights.
        shared: The values of the other losses, which give one number a batch.
        bad_labels: For each sparse cross-entropy, the rows with an impossible label.
        class_labels: The targets of each sparse cross-entropy.
        is_masked: By a loss's `id`, whether its missing targets were taken out.
        missing_targets: The number of those in each row.
    """

    def __init__(self, count: Count, sums: missing.Sums | None) -> None:
        self.calls: list[LossCall] = []
        self.sizes: list[Tensor] = []
        self.shared: list[Tensor] = []
        self.bad_labels: list[Tensor] = []
        self.class_labels: list[Tensor] = []
        self.is_masked: dict[int, Tensor] = {}
        self.missing_targets: list[Tensor] = []
        self._has_none: list[Tensor] = []
        self._count, self._sums = count, sums

    def rows_without_target(self) -> list[Tensor]:
        """Flag the rows that have nothing left in any loss, if there can be such."""
        is_possible = self._has_none and len(self._has_none) == len(self.calls)
        return [reduce(and_, self._has_none)] if is_possible else []

    def measure(self, loss: Any, y: Any, predictions: Any, weights: Any) -> Tensor:
        """Take the place of one loss: record its values by row, and sum them."""
        values, is_unreduced = self._values(loss, y, predictions, weights)
        self.calls.append(LossCall(loss, y, predictions, values))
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

    def _values(self, loss: Any, y: Any, p: Any, weights: Any) -> tuple[Tensor, bool]:
        """Return the masked values, and whether they came from the loss's `call`.

        A loss that overrides `__call__` may not use `call`, and cannot be weighed.
        """
        unreduced, calls = patching.copy_with(loss, reduction=None), []
        own_call = unreduced.call
        has_floats = bool(batches.numbers(y, "float"))

        def call(y: Any, p: Any, *args: Any, **kwargs: Any) -> Any:
            calls.append(True)
            terms = partial(_terms, loss, lambda *a: own_call(*a, *args, **kwargs))
            values = terms(y, p)
            if has_floats and len(calls) == 1:
                return self._without_missing(loss, terms, y, p, values)
            return values

        vars(unreduced)["call"] = call
        if weights is not None:
            # A weight of 0 masks. Any other says how much a row matters, not how wild.
            weights = ops.cast(weights, "float32")
            weights = ops.cast(weights != 0, "float32") + 0 * weights
        values = ops.cast(unreduced(y, p, weights), "float32")
        return ops.where(values >= _OVERFLOW, math.inf, values), bool(calls)

    def _without_missing(
        self, loss: Any, function: missing.Function, y: Any, p: Any, values: Any
    ) -> Any:
        """Mask the missing targets, unless a term is finite in spite of one."""
        if (sums := self._sums) is None or not rows.is_tensor(values):
            return values
        if (is_missing := missing.missing_in(y)) is None:
            return values
        sums.learn(loss, function, y, p, values)
        if sums.has(loss, y, p):
            terms = missing.without_entries(function, y, p, is_missing)
            is_absent = is_missing
        elif batches.may_have(values, self._count):
            terms = missing.without_terms(values, is_missing)
            is_absent = terms.present == 0
        else:
            return values

        is_handled = ops.isfinite(values) & (
            ops.cast(values, "float32") > labels.STILL_MARKED
        )
        is_masked = ~ops.any(is_handled & (terms.present < 1))
        self.is_masked[id(loss)] = self.is_masked.get(id(loss), is_masked) & is_masked
        absent = ops.cast(is_absent & is_masked, "float32")
        absent = rows.fitted(absent, self._count)
        self.missing_targets.append(rows.sum(absent, batches.other_axes(absent)))
        self._has_none.append(~batches.any_in_row(absent == 0))
        chosen = ops.where(is_masked, terms.values, values)
        return model_calls.masked(chosen, model_calls.mask_of(values))


def _terms(loss: Any, call: missing.Function, y: Any, predictions: Any) -> Any:
    if labels.is_sparse(loss):
        return labels.marked(loss, call, y, predictions, allows_padding=True)
    if labels.is_ctc(loss):
        return labels.infinite_if_too_long(call, y, predictions)
    return _without_overflow(call(y, predictions), y)


def _without_overflow(values: Any, y: Any) -> Any:
    """Make the loss of a huge target finite, so that a mask can still remove it."""
    if not (batches.numbers(values, "float32") and rows.is_tensor(y) and len(y.shape)):
        return values
    is_huge = batches.any_in_row(abs(y) > math.sqrt(_OVERFLOW) / 2)
    is_huge = is_huge & ~batches.any_in_row(~ops.isfinite(y))
    is_huge = batches.along_rows(rows.fitted(is_huge, rows.count(values)), values)
    finite = ops.where(is_huge & (values == math.inf), _OVERFLOW, values)
    return model_calls.masked(finite, model_calls.mask_of(values))
