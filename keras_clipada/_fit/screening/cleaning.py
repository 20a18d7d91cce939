"""How a step is made to act as if the rows that are left out were not in its batch.

A weight of 0 does not stop a NaN, nor keep a row out of `BatchNormalization`, and a
compiled step cannot change its shapes. So copies of good rows take their places. The
copies count for nothing in the losses, and `metrics.py` keeps them out of the metrics.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras

from keras_clipada._backends import ops, rows
from keras_clipada._fit.screening import batches, missing
from keras_clipada._fit.screening.masked_metrics import MaskedMetrics
from keras_clipada._keras import internals, model_calls, model_internals, patching
from keras_clipada._types import Operand, Tensor


class Weighing:
    """Weighs the rows in the compiled losses, and masks the missing targets.

    Args:
        weights: One for each row. It is 0 for a copy.
        share: The share of the rows that are kept, over all replicas.
        is_masked: By a loss's `id`, whether to take its missing targets out.
        sums: Says which losses can lose one entry of a term.

    Attributes:
        is_used: Whether a loss has been called.
    """

    def __init__(
        self,
        weights: Tensor,
        share: Operand,
        is_masked: dict[int, Tensor],
        sums: missing.Sums,
    ) -> None:
        self._weights, self._share = weights, share
        self._is_masked, self._sums = is_masked, sums
        self._metrics = MaskedMetrics(weights > 0, sums)
        self.is_used = False

    @contextmanager
    def applied_to(self, model: keras.Model) -> Iterator[None]:
        handlers: list[tuple[Any, Callable[..., Any]]] = [
            (tracker, self._track) for tracker in model_internals.loss_trackers(model)
        ]
        handlers += [
            (group, partial(self._metrics.update_group, group))
            for group in model_internals.compiled_metrics(model)
        ]
        with (
            model_calls.losses_through(model, self.loss, rows.uncompiled),
            ExitStack() as hooks,
        ):
            for owner, handler in handlers:
                hooks.enter_context(
                    patching.intercepted(
                        owner, "update_state", handler, rows.uncompiled
                    )
                )
            yield

    def loss(self, loss: keras.losses.Loss, y: Any, p: Any, weights: Any) -> Tensor:
        """Take the place of one loss."""
        self.is_used = True
        is_missing, is_masked = None, self._is_masked.get(id(loss))
        if is_masked is not None and (found := missing.missing_in(y)) is not None:
            is_missing = found & is_masked
            self._metrics.mask(y, is_missing)

        def call(y: Any, predictions: Any, *args: Any, **kwargs: Any) -> Any:
            def function(y: Any, predictions: Any) -> Any:
                return loss.call(y, predictions, *args, **kwargs)

            if is_missing is None:
                values, present = function(y, predictions), None
            elif self._sums.has(loss, y, predictions):
                values, present = missing.without_entries(
                    function, y, predictions, is_missing
                )
            else:
                values = function(missing.filled(y, is_missing), predictions)
                values, present = missing.without_terms(values, is_missing)
            return self._weighted(
                loss, values, present, model_calls.mask_of(p), weights
            )

        return patching.copy_with(loss, call=call)(y, p, weights)

    def _weighted(
        self, loss: Any, values: Any, present: Tensor | None, mask: Any, weights: Any
    ) -> Any:
        if not rows.is_tensor(values):
            return values
        dtype, own_mask = internals.dtype_of(values), model_calls.mask_of(values)
        if not len(values.shape):
            if present is None:
                return values
            return values / ops.cast(ops.where(present > 0, present, 1.0), dtype)

        factors = self._weights
        if loss.reduction not in ("sum", "none", None):
            by_weight = loss.reduction == "mean_with_sample_weight"
            parts = self._by_row([mask, own_mask, weights if by_weight else None])
            if present is not None:
                # A term that has a weight of 0 counts in the mean as it does in Keras.
                for each in self._by_row([weights]):
                    present, each = batches.aligned([present, each])
                    present = ops.where(each == 0, 1.0, present)
            factors = factors * self._mean_correction(parts, present)
        # Values that are not by row stay as they are.
        factors = ops.cast(rows.fitted(factors, rows.count(values), 1), dtype)
        return model_calls.masked(
            values * batches.along_rows(factors, values), own_mask
        )

    def _by_row(self, parts: list[Any]) -> list[Tensor]:
        count = rows.count(self._weights)
        return [x for x in parts if rows.is_tensor(x) and batches.may_have(x, count)]

    def _mean_correction(self, parts: list[Tensor], present: Tensor | None) -> Operand:
        """Return the factor that takes copies and missing targets out of a divisor.

        Keras divides by the sum of the product of these masks and weights, if any.
        """
        if not parts and present is None:
            return 1 / self._share
        kept = ops.cast(self._weights > 0, "float32")
        if present is None:
            sizes = present_sizes = self._sizes(parts)
        else:
            sizes, present_sizes = (
                self._sizes([*parts, x]) for x in (0 * present + 1, present)
            )
        # A replica counts by its number of kept rows, as it does without masks.
        of_kept = ops.sum(kept * present_sizes) * ops.sum(0 * kept + 1)
        ratio = ops.sum(sizes) * ops.sum(kept) / of_kept
        return ops.where(ops.isfinite(ratio), ratio, 1.0) / self._share

    def _sizes(self, parts: list[Tensor]) -> Tensor:
        product = batches.product(parts)
        sizes = rows.sum(product, batches.other_axes(product))
        return rows.fitted(sizes, rows.count(self._weights), 1)

    def _track(self, update: Any, /, values: Any, sample_weight: Any = None) -> Any:
        if sample_weight is not None:
            sample_weight = self._share * ops.cast(sample_weight, "float32")
        return update(values, sample_weight=sample_weight)
