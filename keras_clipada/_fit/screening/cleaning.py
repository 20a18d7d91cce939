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
from keras_clipada._fit.screening import batches, metrics
from keras_clipada._keras import internals, model_calls, model_internals, patching
from keras_clipada._types import Tensor


@contextmanager
def weighing(
    model: keras.Model, weights: Tensor, share: Tensor
) -> Iterator[list[keras.losses.Loss]]:
    """Weigh the rows in the compiled losses, and yield a list of the losses used.

    `share` is the share of the rows that are kept, over all replicas.
    """
    used: list[keras.losses.Loss] = []

    def weigh(loss: keras.losses.Loss, *arguments: Any) -> Tensor:
        used.append(loss)
        return _weighted_loss(weights, share, loss, *arguments)

    handlers: list[tuple[Any, Callable[..., Any]]] = [
        (tracker, partial(_for_fewer_rows, share))
        for tracker in model_internals.loss_trackers(model)
    ]
    handlers += [
        (group, partial(metrics.update_without_copies, group, weights > 0))
        for group in model_internals.compiled_metrics(model)
    ]
    with ExitStack() as hooks:
        hooks.enter_context(model_calls.losses_through(model, weigh, rows.uncompiled))
        for owner, handler in handlers:
            hook = patching.intercepted(owner, "update_state", handler, rows.uncompiled)
            hooks.enter_context(hook)
        yield used


def _weighted_loss(
    weights: Tensor,
    share: Tensor,
    loss: keras.losses.Loss,
    y: Any,
    predictions: Any,
    sample_weight: Any,
) -> Tensor:
    def call(*args: Any, **kwargs: Any) -> Any:
        values = loss.call(*args, **kwargs)
        if not rows.is_tensor(values) or not len(values.shape):
            return values
        factors, masks = (
            weights,
            [model_calls.mask_of(predictions), model_calls.mask_of(values)],
        )
        if loss.reduction not in ("sum", "none", None):
            by_weight = loss.reduction == "mean_with_sample_weight"
            parts = [*masks, sample_weight if by_weight else None]
            factors = weights * _mean_correction(weights > 0, share, parts)
        # Values that are not by row stay as they are.
        factors = rows.fitted(factors, rows.count(values), 1)
        factors = ops.cast(factors, internals.dtype_of(values))
        return model_calls.masked(
            values * batches.along_rows(factors, values), masks[1]
        )

    return patching.copy_with(loss, call=call)(y, predictions, sample_weight)


def _mean_correction(is_kept: Tensor, share: Tensor, parts: list[Any]) -> Tensor:
    """Return the factor that takes the copies out of the divisor of a mean.

    Keras divides by the sum of the product of these masks and weights, if any.
    """
    kept, count = ops.cast(is_kept, "float32"), rows.count(is_kept)
    parts = [x for x in parts if rows.is_tensor(x) and batches.may_have(x, count)]
    if not parts:
        return 1 / share
    deepest = max(parts, key=lambda x: len(x.shape))
    product = ops.cast(1.0, "float32")
    for x in parts:
        product = product * batches.along_rows(ops.cast(x, "float32"), deepest)
    sizes = rows.fitted(rows.sum(product, batches.other_axes(product)), count, 1)
    # A replica counts by its number of kept rows, as it does without masks.
    of_kept = ops.sum(kept * sizes) * ops.sum(0 * kept + 1)
    ratio = ops.sum(sizes) * ops.sum(kept) / of_kept
    return ops.where(ops.isfinite(ratio), ratio, 1.0) / share


def _for_fewer_rows(
    share: Tensor, update: Any, /, values: Any, sample_weight: Any = None
) -> Any:
    if sample_weight is not None:
        sample_weight = share * ops.cast(sample_weight, "float32")
    return update(values, sample_weight=sample_weight)
