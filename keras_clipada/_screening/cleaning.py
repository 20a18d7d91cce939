"""How a step is made to act as if the rows that are left out were not in its batch.

A weight of 0 does not stop a NaN, nor keep a row out of `BatchNormalization`, and a
compiled step cannot change its shapes. So copies of good rows take their places. The
copies count for nothing in the losses, and are taken out of the metrics again.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras

from keras_clipada._backends import ops, rows
from keras_clipada._backends.protocols.models import map_batch
from keras_clipada._keras import internals, model_internals, spying
from keras_clipada._screening import batches
from keras_clipada._screening.verdict import Verdict
from keras_clipada._types import Tensor


def with_copies(batch: Any, is_kept: Tensor) -> Any:
    """Each good row is copied before any is copied again, which keeps the variance."""
    is_out = ops.cast(~is_kept, "int32")
    kept = ops.sum(1 - is_out)
    turns = (rows.running_sum(is_out) - is_out) % ops.maximum(kept, 1)
    copies = rows.take(rows.order(is_out), turns)
    places = rows.positions(rows.count(is_kept))
    batch = batches.taken(batch, ops.where(is_kept, places, copies))
    # Where a step must run and be undone, PyTorch's losses would raise at a NaN.
    return map_batch(partial(_zeros_unless, kept > 0), batch)


def _zeros_unless(condition: Tensor, x: Tensor) -> Tensor:
    return ops.where(condition, x, 0.0) if batches.numbers(x, "float") else x


@contextmanager
def weighing(model: keras.Model, verdict: Verdict, share: Tensor) -> Iterator[None]:
    """Weigh the rows in the compiled losses. `share` of all replicas' rows is kept."""
    used: list[keras.losses.Loss] = []
    losses = model_internals.compiled_losses(model)
    with ExitStack() as hooks:

        def hook(owner: Any, name: str, handler: Any, *given: Any) -> None:
            bound = partial(handler, *given)
            hooks.enter_context(spying.intercepted(owner, name, bound, rows.uncompiled))

        for loss in losses:
            is_sum = loss.reduction in ("sum", "none", None)
            weights = verdict.weights if is_sum else verdict.weights / share
            hook(loss, "call", _weighted, weights, partial(used.append, loss))
        for tracker in model_internals.loss_trackers(model):
            hook(tracker, "update_state", _for_fewer_rows, share)
        for metrics in model_internals.compiled_metrics(model):
            hook(metrics, "update_state", _without_copies, metrics, verdict.is_kept)
        yield
    if losses and not used:
        raise ValueError(
            "ClipRows judges and weighs the rows by the `loss` in `compile`, so the "
            "model must use that one, as `self.compute_loss` does by default. "
            f"Received: a {type(model).__name__}, whose step does not"
        )


def _weighted(weights: Tensor, note: Any, call: Any, /, *args: Any) -> Any:
    note()
    values = call(*args)
    if not len(values.shape):
        return values
    # Values that are not by row stay as they are.
    factors = rows.fitted(weights, rows.count(values), 1)
    factors = ops.cast(batches.along_rows(factors, values), internals.dtype_of(values))
    return spying.masked(values * factors, spying.mask_of(values))


def _for_fewer_rows(
    share: Tensor, update: Any, /, values: Any, sample_weight: Any = None
) -> Any:
    if sample_weight is not None:
        sample_weight = share * ops.cast(sample_weight, "float32")
    return update(values, sample_weight=sample_weight)


def _without_copies(
    metrics: keras.metrics.Metric,
    is_kept: Tensor,
    update: Any,
    /,
    y_true: Any,
    y_pred: Any,
    sample_weight: Any = None,
) -> None:
    """Many metrics take no weights by row, but their variables are sums over rows.

    So one good row fills all the places, and its part is then subtracted.
    """
    is_out = ops.cast(~is_kept, "int32")
    places = rows.positions(rows.count(is_kept))
    one = rows.take(rows.order(is_out), 0 * places)
    batch = y_true, y_pred, sample_weight
    update(*batches.taken(batch, ops.where(is_kept, places, one)))
    before = list(map(ops.read_copy, metrics.variables))
    update(*batches.taken(batch, one))

    copies, size = ops.sum(is_out), ops.maximum(ops.sum(0 * places + 1), 1)
    for variable, old in zip(metrics.variables, before, strict=True):
        dtype, whole = internals.dtype_of(variable), ops.read(variable) - old
        if "int" in dtype:
            each = whole // ops.cast(size, dtype)
        else:
            # A correlation, for example, is NaN over equal rows.
            each = ops.where(ops.isfinite(whole), whole, 0.0) / ops.cast(size, dtype)
        ops.assign(variable, old - each * ops.cast(copies, dtype))
