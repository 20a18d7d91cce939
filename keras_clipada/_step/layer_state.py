"""Keeps non-finite values out of the state that layers update by themselves."""

from typing import Any

import keras

from keras_clipada._backends import fit, lists, ops
from keras_clipada._backends.protocols.fit import Watcher
from keras_clipada._keras import internals, model_internals
from keras_clipada._keras.model_link import TrainFunction
from keras_clipada._types import Tensor, Variable

# For each layer, its variables with their values from before the step.
_Written = list[list[tuple[Variable, Tensor]]]


def with_finite_state(model: keras.Model) -> TrainFunction:
    """Return the model's `train_function`, with `LayerState` in it if it needs one."""
    state = LayerState(model)
    is_built = all(layer.built for layer in model_internals.layers(model))
    if is_built and not state.find():
        return model.train_function
    return fit.watched(model, state)


class LayerState(Watcher):
    """Puts a layer's state back, if a number in it was finite and is no longer.

    The state goes back whole: a variance that overflows comes with a mean that is
    finite, and as wrong. Other layers keep theirs, since one that stores NaN to mean
    "missing" must not stop them.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._copies = fit.state_copies()
        # As `before` found them. A first trace can add more.
        self._groups: list[list[Variable]] = []

    def find(self) -> list[list[Variable]]:
        """Return the state of each layer that has some."""
        groups = []
        for layer in model_internals.layers(self._model):
            own = model_internals.layer_state(layer)
            own = [v for v in own if "float" in internals.dtype_of(v)]
            if own and isinstance(layer, keras.Model):
                # On JAX, one with several optimizers holds their variables as its own.
                held = {
                    id(v) for o in internals.with_nested(layer) for v in o.variables
                }
                own = [v for v in own if id(v) not in held]
            groups += [own, *self._copies.foreign_state(layer)]
        return list(filter(None, groups))

    def before(self) -> list[Tensor]:
        self._groups = self.find()
        return self._copies.take([v for group in self._groups for v in group])

    def is_spoiled(self, before: list[Tensor]) -> Tensor:
        return _is_spoiled([pair for pairs in self._written(before) for pair in pairs])

    def restore(self, before: list[Tensor], verdict: Any) -> None:
        """If `verdict` holds, put back the state of all layers."""
        written = self._written(before)
        if not written:
            return
        is_any = self.is_spoiled(before)
        if self._copies.may_hold(is_any if verdict is None else is_any | verdict):
            for pairs in written:
                is_own = _is_spoiled(pairs)
                lists.assign_if(is_own if verdict is None else is_own | verdict, pairs)

    def _written(self, before: list[Tensor]) -> _Written:
        copies, is_written = iter(before), self._copies.is_written
        each = [[(v, next(copies)) for v in group] for group in self._groups]
        written = [[pair for pair in pairs if is_written(*pair)] for pairs in each]
        return list(filter(None, written))


def _is_spoiled(pairs: list[tuple[Variable, Tensor]]) -> Tensor:
    was_finite = are_finite([old for _, old in pairs])
    return ops.any(was_finite & ~are_finite([ops.read(v) for v, _ in pairs]))


def are_finite(values: list[Tensor]) -> Tensor:
    """Return one vector for all entries, so that one test serves every variable."""
    dtype = internals.wide_dtype(values)
    parts = [ops.reshape(ops.cast(x, dtype), (-1,)) for x in values]
    return ops.isfinite(ops.concatenate(parts or [ops.cast([0.0], dtype)]))
