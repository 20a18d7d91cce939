"""What `NonFiniteGuard` does inside each train step."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import keras

from keras_clipada._backends import lists, ops
from keras_clipada._backends.protocols.fit import Watcher
from keras_clipada._keras import internals, model_internals
from keras_clipada._step.layer_state import LayerState, are_finite
from keras_clipada._types import Tensor, Variable
from keras_clipada.optimizers.base import ClipadaOptimizer, loss_scale_of, statistics_of


class _Before(NamedTuple):
    state: list[Tensor]
    losses: list[Tensor]
    metrics: list[Tensor]
    skip_runs: list[Tensor]
    scales: list[Any]


class Undo(Watcher):
    """Puts back the layers' state and the metrics after a bad batch.

    A batch is bad if its loss or a layer's state is not finite, and its update is lost
    as well. Another metric does not count: it may be NaN on every batch.

    Attributes:
        kept: Counts the batches whose loss was not finite, and whose update was made.
    """

    def __init__(self, model: keras.Model, ours: Sequence[ClipadaOptimizer]) -> None:
        self._model, self._optimizers = model, ours
        self._state = LayerState(model)
        self._runs = [statistics_of(each).counters.skip_run for each in ours]
        self._scales = list(filter(None, map(loss_scale_of, ours)))
        with model_internals.creating_for(model):
            self.kept = keras.Variable(0, dtype="int", trainable=False, name="kept")
        # As `before` found them. A first trace can add more.
        self._losses: list[Variable] = []
        self._metrics: list[Variable] = []

    def own_variables(self) -> list[keras.Variable]:
        return [self.kept]

    def before(self) -> _Before:
        losses: list[Variable] = []
        metrics: list[Variable] = []
        for metric in self._model.metrics:
            (losses if "loss" in metric.name else metrics).extend(metric.variables)
        self._losses, self._metrics = losses, metrics
        return _Before(
            self._state.before(),
            losses=list(map(ops.read_copy, losses)),
            metrics=list(map(ops.read_copy, metrics)),
            skip_runs=list(map(ops.read_copy, self._runs)),
            scales=[scale.before() for scale in self._scales],
        )

    def prepare(self) -> None:
        """Set aside the NaN of a batch that was kept, or it would hide the next."""
        for variable in self._losses:
            total = ops.read(variable)
            ops.assign(variable, ops.where(_is_finite(total), total, 0))

    def votes(self, before: _Before) -> Tensor:
        """Say whether the loss is bad, the batch is, and anything at all is amiss."""
        has_bad_loss = ops.any(~are_finite(list(map(ops.read, self._losses))))
        is_suspect = has_bad_loss | self._state.is_spoiled(before.state)
        is_bad = is_suspect
        if ops.peek(is_suspect) is not False:
            is_bad = is_suspect & self._is_lost(before, is_suspect)
        is_amiss = is_suspect | ops.any(~are_finite(before.losses))
        return ops.stack([has_bad_loss, is_bad, is_amiss])

    def restore(self, before: _Before, verdict: Tensor) -> None:
        has_bad_loss, is_bad, is_amiss = verdict[0], verdict[1], verdict[2]
        if ops.peek(is_amiss) is False:
            return
        self._state.restore(before.state, is_bad)
        lists.assign_if(is_bad, zip(self._metrics, before.metrics, strict=True))
        for variable, old in zip(self._losses, before.losses, strict=True):
            stays = ~is_bad & _is_finite(old)
            ops.assign(variable, ops.where(stays, ops.read(variable), old))
        ops.add(self.kept, ops.cast(has_bad_loss & ~is_bad, self.kept.dtype))
        for scale, found in zip(self._scales, before.scales, strict=True):
            if scale.wrapper.built:
                scale.excuse(found, is_bad)

    def restore_after_error(self, before: _Before) -> None:
        self._state.restore_after_error(before.state)

    def logs(self, logs: Any, before: _Before, verdict: Tensor) -> Any:
        if ops.peek(verdict[2]) is False:
            return logs
        results = model_internals.metric_results(self._model)
        is_stale = verdict[1] | ops.any(~are_finite(before.losses))
        return {
            name: keras.ops.where(is_stale, results[name], value)
            if name in results
            else value
            for name, value in logs.items()
        }

    def _is_lost(self, before: _Before, is_suspect: Tensor) -> Tensor:
        """Say whether the update was skipped, or will be at the end of its window."""
        pairs = zip(map(ops.read, self._runs), before.skip_runs, strict=True)
        has_skipped = ops.any(ops.stack([(x != 0) & (x != old) for x, old in pairs]))
        sums = [
            total
            for member in internals.with_nested(*self._optimizers)
            if internals.optional_state(member).sums
            for total in internals.gradient_sums(member)
        ]
        if not sums:
            return has_skipped
        is_doomed = partial(_has_nonfinite, sums)
        return ops.compute_if(is_suspect & ~has_skipped, is_doomed, has_skipped)


def _is_finite(x: Tensor) -> Tensor:
    return ops.isfinite(ops.as_gradient(x))


def _has_nonfinite(variables: list[Variable]) -> Tensor:
    return ops.any(ops.stack([ops.any(~ops.isfinite(ops.read(v))) for v in variables]))
