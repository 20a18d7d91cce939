"""Keeps the copies that fill a batch, and missing targets, out of the metrics."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import keras

from keras_clipada._backends import lists, ops, rows
from keras_clipada._fit.screening import batches, missing
from keras_clipada._keras import internals, model_calls, model_internals, patching
from keras_clipada._types import Tensor

# Two sums agree if they differ by less than this share of the size of their terms.
_ROUNDING = 3e-6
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


class KeptRows:
    """Updates the metrics from `compile` for the rows that are kept.

    Attributes:
        is_missing: By the `id` of an output's targets, those that its loss has masked.
    """

    def __init__(self, is_kept: Tensor, sums: missing.Sums) -> None:
        self._is_kept, self._sums = is_kept, sums
        self.is_missing: dict[int, Tensor] = {}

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
        if not self.is_missing:
            return _update_for(self._is_kept, group.metrics, update, batch)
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
        def update_rows(is_kept: Tensor, batch: Any) -> None:
            _update_for(
                is_kept, [metric], lambda y, p, w: update(y, p, sample_weight=w), batch
            )

        batch, is_missing = (y, p, sample_weight), self.is_missing.get(id(y))
        if is_missing is None:
            return update_rows(self._is_kept, batch)
        masked = self._masked_update(metric, update, batch, is_missing)
        if masked is None:
            # Such a metric gets only the rows in which this output has all its targets.
            is_gappy = rows.fitted(
                batches.any_in_row(is_missing), rows.count(self._is_kept)
            )
            is_whole = self._is_kept & ~is_gappy
            batch = batches.rearranged(batch, batches.copy_sources(is_whole))
            _either(
                metric,
                ops.any(is_whole),
                partial(update_rows, is_whole, batch),
                lambda: None,
            )
        else:
            # Some metrics treat masks differently once they get weights.
            _either(
                metric,
                ops.any(is_missing),
                masked,
                partial(update_rows, self._is_kept, batch),
            )

    def _masked_update(
        self, metric: Any, update: Any, batch: Any, is_missing: Tensor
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
            masks = map(model_calls.mask_of, (p, values))
            means = ops.cast(values, "float32") / ops.where(present > 0, present, 1.0)
            means, weights = batches.aligned(
                [means, self._product(present, weights, *masks)]
            )
            return partial(keras.metrics.Mean.update_state, metric, means, weights)
        if type(metric) not in _BY_ENTRY or len(y.shape) > len(p.shape):
            return None
        present = ~is_missing
        if (column := getattr(metric, "class_id", None)) is not None:
            present = present[..., column, None]
        return partial(update, whole, p, self._product(present, weights))

    def _product(self, present: Tensor, *parts: Any) -> Tensor:
        kept = rows.fitted(self._is_kept, rows.count(present), 1)
        first, *others = batches.aligned(
            [present, kept, *filter(rows.is_tensor, parts)]
        )
        for other in others:
            first = first * other
        return first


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
    before = _state([metric])
    if_true()
    after = _state([metric])
    if before.keys() == after.keys():  # Otherwise TensorFlow makes another trace.
        for variable in metric.variables:
            ops.assign(variable, before[id(variable)])
        if_false()
        lists.assign_if(condition, [(v, after[id(v)]) for v in metric.variables])


def _update_for(
    is_kept: Tensor,
    metrics: list[keras.metrics.Metric],
    update: Callable[..., Any],
    batch: Any,
) -> None:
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
    states = [_state(metrics)]
    for each in (batch, *(batches.rearranged(batch, x) for x in fillings)):
        update(*each)
        states.append(_state(metrics))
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


def _state(metrics: list[keras.metrics.Metric]) -> dict[int, Tensor]:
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
