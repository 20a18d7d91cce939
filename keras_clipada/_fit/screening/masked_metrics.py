"""Keeps missing targets out of the metrics from `compile`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras

from keras_clipada._backends import lists, ops, rows
from keras_clipada._fit.screening import batches, missing
from keras_clipada._fit.screening.metrics import state_of, update_without_copies
from keras_clipada._keras import model_calls, model_internals, patching
from keras_clipada._types import Tensor

# These take a weight for each entry of the targets.
_BY_ENTRY = tuple(
    getattr(keras.metrics, name)
    for name in (
        *("AUC", "Precision", "Recall", "RootMeanSquaredError"),
        *("TruePositives", "TrueNegatives", "FalsePositives", "FalseNegatives"),
        *("PrecisionAtRecall", "RecallAtPrecision"),
        *("SensitivityAtSpecificity", "SpecificityAtSensitivity"),
    )
)


class MaskedMetrics:
    """Updates the metrics for the kept rows, and the targets that are there."""

    def __init__(self, is_kept: Tensor, sums: missing.Sums) -> None:
        self._is_kept, self._sums = is_kept, sums
        # By their `id`: an output's targets, which keeps that `id` theirs, and flags.
        self._masked: dict[int, tuple[Tensor, Tensor]] = {}

    def mask(self, y: Tensor, is_missing: Tensor) -> None:
        """Leave these entries out of each metric that gets the targets `y`."""
        self._masked[id(y)] = y, is_missing

    def update_group(
        self,
        group: keras.metrics.Metric,
        update: Callable[..., Any],
        /,
        y_true: Any,
        y_pred: Any,
        sample_weight: Any = None,
    ) -> None:
        """Stand in for `update_state` of the group that holds all those metrics."""
        batch = y_true, y_pred, sample_weight
        if not group.built:
            group.build(y_true, y_pred)
        if not self._masked:
            return update_without_copies(self._is_kept, group.metrics, update, batch)
        with ExitStack() as hooks:
            for metric in {id(each): each for each in group.metrics}.values():
                handler = partial(self._update_one, metric)
                hooks.enter_context(
                    patching.intercepted(metric, "update_state", handler)
                )
            update(*batch)

    def _update_one(
        self, metric: Any, update: Any, /, y: Any, p: Any, sample_weight: Any = None
    ) -> None:
        def of_batch(y: Any, p: Any, weights: Any) -> None:
            update(y, p, sample_weight=weights)

        def for_rows(is_kept: Tensor, batch: Any) -> Callable[[], None]:
            return partial(update_without_copies, is_kept, [metric], of_batch, batch)

        batch, is_kept = (y, p, sample_weight), self._is_kept
        if id(y) not in self._masked:
            return for_rows(is_kept, batch)()
        _, is_missing = self._masked[id(y)]
        plain = for_rows(is_kept, batch)
        if masked := self._masked_update(metric, update, batch, is_missing, plain):
            return masked()
        # Any other gets only the rows in which this output has all its targets.
        has_gap = rows.fitted(batches.any_in_row(is_missing), rows.count(is_kept))
        is_whole = is_kept & ~has_gap
        whole = batches.rearranged(batch, batches.copy_sources(is_whole))
        _either(metric, ops.any(is_whole), for_rows(is_whole, whole), lambda: None)

    def _masked_update(
        self, metric: Any, update: Any, batch: Any, is_missing: Tensor, plain: Any
    ) -> Callable[[], Any] | None:
        """Return an update in which missing targets weigh 0, if there is one."""
        y, p, weights = batch
        whole = missing.filled(y, is_missing)
        if function := model_internals.metric_function(metric):
            values = function(whole, p)
            self._sums.learn(metric, function, y, p, values)
            if not batches.may_have(values, rows.count(y)):
                return None
            if self._sums.has(metric, y, p):
                values, present = missing.without_entries(function, y, p, is_missing)
            else:
                values, present = missing.without_terms(values, is_missing)
            masks = list(filter(rows.is_tensor, map(model_calls.mask_of, (p, values))))
            means = ops.cast(values, "float32") / ops.where(present > 0, present, 1.0)
            means, weights = batches.aligned(
                [means, self._product(present, weights, *masks)]
            )
            masked = partial(keras.metrics.Mean.update_state, metric, means, weights)
            # Keras ignores some masks in a metric that gets no weights.
            if masks:
                return partial(_either, metric, ops.any(is_missing), masked, plain)
            return masked
        if type(metric) not in _BY_ENTRY or len(y.shape) > len(p.shape):
            return None
        present = ~is_missing
        if (column := getattr(metric, "class_id", None)) is not None:
            present = present[..., column, None]
        return partial(update, whole, p, self._product(present, weights))

    def _product(self, present: Tensor, *parts: Any) -> Tensor:
        kept = rows.fitted(self._is_kept, rows.count(present), 1)
        return batches.product([present, kept, *filter(rows.is_tensor, parts)])


def _either(
    metric: keras.metrics.Metric,
    condition: Tensor,
    if_true: Callable[[], Any],
    if_false: Callable[[], Any],
) -> None:
    """Make one of two updates. A trace makes both, and keeps the state of one."""
    if ops.is_concrete(condition):
        (if_true if condition else if_false)()
        return
    before = state_of([metric])
    if_true()
    after = state_of([metric])
    if before.keys() == after.keys():  # Otherwise TensorFlow makes another trace.
        for variable in metric.variables:
            ops.assign(variable, before[id(variable)])
        if_false()
        lists.assign_if(condition, [(v, after[id(v)]) for v in metric.variables])
