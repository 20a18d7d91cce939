"""What `NonFiniteGuard` does inside each train step."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import keras

from keras_clipada._backends import lists, ops
from keras_clipada._backends.protocols.fit import ModelStep, StepWrapper
from keras_clipada._fit.layer_state import LayerState, are_finite
from keras_clipada._fit.logs import bring_back_nonfinite, clear_nonfinite, repaired_logs
from keras_clipada._keras import internals, model_internals
from keras_clipada._step.dropped_batches import LossScale
from keras_clipada._types import Tensor, Variable


class _Before(NamedTuple):
    state: list[Tensor]
    losses: list[Tensor]
    metrics: list[Tensor]
    skip_runs: list[Tensor]
    scales: list[Any]


class Undo(StepWrapper):
    """Puts back the layers' state and the metrics after a bad batch.

    A batch is bad if its loss or a layer's state is not finite, and its update is lost
    as well. Another metric does not count: it may be NaN on every batch.

    Attributes:
        kept: Counts the batches whose loss was not finite, and whose update was made.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizers: Sequence[keras.optimizers.Optimizer],
        skip_runs: Sequence[Variable],
        scales: Sequence[LossScale],
    ) -> None:
        self._model, self._optimizers = model, optimizers
        self._runs, self._scales = skip_runs, scales
        self._state = LayerState(model)
        with model_internals.creating_for(model):
            self.kept = keras.Variable(0, dtype="int", trainable=False, name="kept")
        self.own_variables = [self.kept]

    def around(self, step: ModelStep, batch: Any) -> Any:
        with self._state.saved(step, batch) as state:
            losses, metrics = self._metric_variables()
            before = _Before(
                state,
                losses=list(map(ops.read_copy, losses)),
                metrics=list(map(ops.read_copy, metrics)),
                skip_runs=list(map(ops.read_copy, self._runs)),
                scales=[scale.before() for scale in self._scales],
            )
            # The NaN of an earlier batch that was kept would hide this batch's loss.
            step.write(partial(clear_nonfinite, losses))

            logs = step.run(batch)

            flags = step.on_any_replica(self._judge(losses, before))
            if ops.peek(flags[2]) is False:  # Nothing needs restoring.
                return logs
            has_bad_loss, is_bad_batch = flags[0], flags[1]
            restore = partial(self._restore, losses, metrics)
            step.write(restore, before, has_bad_loss, is_bad_batch)
        was_finite = ~ops.any(~are_finite(before.losses))
        return repaired_logs(self._model, logs, ~is_bad_batch & was_finite)

    def _metric_variables(self) -> tuple[list[Variable], list[Variable]]:
        """Return the variables of the logged losses, and of the other metrics."""
        losses, metrics = list[Variable](), list[Variable]()
        for metric in self._model.metrics:
            (losses if "loss" in metric.name else metrics).extend(metric.variables)
        return losses, metrics

    def _judge(self, losses: list[Variable], before: _Before) -> Tensor:
        """Return a vector of `has_bad_loss`, `is_bad_batch` and `needs_restoring`."""
        has_bad_loss = ops.any(~are_finite(list(map(ops.read, losses))))
        is_bad_batch = is_suspect = has_bad_loss | self._state.is_spoiled(before.state)
        if ops.peek(is_suspect) is not False:
            is_bad_batch = is_suspect & self._is_lost(before, is_suspect)
        needs_restoring = is_suspect | ops.any(~are_finite(before.losses))
        return ops.stack([has_bad_loss, is_bad_batch, needs_restoring])

    def _restore(
        self,
        losses: list[Variable],
        metrics: list[Variable],
        before: _Before,
        has_bad_loss: Tensor,
        is_bad_batch: Tensor,
    ) -> None:
        self._state.restore(before.state, all_layers=is_bad_batch)
        old = zip(losses + metrics, before.losses + before.metrics, strict=True)
        lists.assign_if(is_bad_batch, old)
        bring_back_nonfinite(losses, before.losses)
        ops.add(self.kept, ops.cast(has_bad_loss & ~is_bad_batch, self.kept.dtype))
        for scale, found in zip(self._scales, before.scales, strict=True):
            if scale.wrapper.built:
                scale.hold_for_bad_batch(found, is_bad_batch)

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
        will_skip = partial(_has_nonfinite, sums)
        return ops.compute_if(is_suspect & ~has_skipped, will_skip, has_skipped)


def _has_nonfinite(variables: list[Variable]) -> Tensor:
    return ops.any(ops.stack([ops.any(~ops.isfinite(ops.read(v))) for v in variables]))
