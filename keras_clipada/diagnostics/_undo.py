"""What `NonFiniteGuard` does inside each train step."""

from dataclasses import dataclass, field
from typing import Any

import keras

from keras_clipada._backends import ops
from keras_clipada._backends.protocols.models import Watcher
from keras_clipada._keras import internals, model_internals
from keras_clipada._step.dropped_batches import LossScale
from keras_clipada._types import Tensor


@dataclass
class Undo(Watcher):
    """Puts back the layers' state and the metrics, if a step has spoiled them.

    A step has, if a number in that state or in a loss was finite and is no longer.
    Another metric does not count: one that is NaN on every batch would undo them all.
    """

    model: keras.Model
    scales: list[LossScale]
    # As `before` found them. A first trace can add more.
    _signs: list[keras.Variable] = field(default_factory=list)
    _others: list[keras.Variable] = field(default_factory=list)
    _built_scales: list[LossScale] = field(default_factory=list)

    def before(self) -> Any:
        model = self.model
        # On JAX, a model with several optimizers holds their variables as its own.
        optimizers = {
            id(v) for o in internals.with_nested(model)[1:] for v in o.variables
        }
        self._signs = [
            v
            for v in model_internals.layer_state(model)
            if "float" in internals.dtype_of(v) and id(v) not in optimizers
        ]
        self._others = []
        for metric in model.metrics:
            group = self._signs if "loss" in metric.name else self._others
            group.extend(metric.variables)
        self._built_scales = [scale for scale in self.scales if scale.wrapper.built]
        values = [ops.read_copy(v) for v in (*self._signs, *self._others)]
        return values, [scale.before() for scale in self._built_scales]

    def is_nonfinite(self, before: Any) -> Tensor:
        was_finite = _are_finite(before[0][: len(self._signs)])
        return ops.any(was_finite & ~_are_finite(list(map(ops.read, self._signs))))

    def restore(self, before: Any, is_nonfinite: Tensor) -> None:
        values, scales = before
        for variable, old in zip((*self._signs, *self._others), values, strict=True):
            ops.assign(variable, ops.where(is_nonfinite, old, ops.read(variable)))
        for scale, old in zip(self._built_scales, scales, strict=True):
            scale.undo_drop(old, is_nonfinite)

    def logs(self, logs: Any, is_nonfinite: Tensor) -> Any:
        results = self.model.get_metrics_result()
        return {
            name: keras.ops.where(is_nonfinite, results[name], value)
            if name in results
            else value
            for name, value in logs.items()
        }


def _are_finite(values: list[Tensor]) -> Tensor:
    """Return one vector for all entries, so that one test serves every variable."""
    dtype = internals.wide_dtype(values)
    parts = [ops.reshape(ops.cast(x, dtype), (-1,)) for x in values]
    return ops.isfinite(ops.concatenate(parts or [ops.cast([0.0], dtype)]))
