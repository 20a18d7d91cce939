"""Keeps non-finite values out of the state that layers update by themselves."""

from typing import Any

import keras

from keras_clipada._backends import fit, lists, ops
from keras_clipada._backends.protocols.fit import Step, Watcher
from keras_clipada._keras import internals, model_internals
from keras_clipada._keras.model_link import StepFunction
from keras_clipada._types import Tensor, Variable

# For each layer, its variables with their values from before the step.
_Written = list[list[tuple[Variable, Tensor]]]


def with_finite_state(model: keras.Model) -> StepFunction:
    """Return the model's `train_function`, with `LayerState` in it if it needs one."""
    plain = fit.plain(model, "train")
    step = keeping_state_finite(model, plain)
    return model.train_function if step is plain else fit.function(model, step)


def keeping_state_finite(model: keras.Model, step: Step) -> Step:
    state = LayerState(model)
    state.find()
    if state.is_complete and not state.groups:
        return step
    return fit.watched(model, state, step)


class LayerState(Watcher):
    """Puts a layer's state back, if a number in it was finite and is no longer.

    The state goes back whole: a variance that overflows comes with a mean that is
    finite, and as wrong. Other layers keep theirs, since one that stores NaN to mean
    "missing" must not stop them.

    Attributes:
        groups: The state of each layer that has some, as `find` last saw it.
        is_complete: Whether all layers were built then. Building can add state.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._copies = fit.state_copies()
        self.groups: list[list[Variable]] = []
        self.is_complete = False

    def find(self) -> None:
        groups, layers = [], model_internals.layers(self._model)
        for layer in layers:
            own = model_internals.layer_state(layer)
            own = [v for v in own if "float" in internals.dtype_of(v)]
            if own and isinstance(layer, keras.Model):
                # On JAX, one with several optimizers holds their variables as its own.
                held = {
                    id(v) for o in internals.with_nested(layer) for v in o.variables
                }
                own = [v for v in own if id(v) not in held]
            groups += [own, *self._copies.foreign_state(layer)]
        self.groups = list(filter(None, groups))
        self.is_complete = all(layer.built for layer in layers)

    def before(self) -> list[Tensor]:
        if not self.is_complete:
            self.find()
        return self._copies.take([v for group in self.groups for v in group])

    def is_spoiled(self, before: list[Tensor]) -> Tensor:
        return _is_spoiled([pair for pairs in self._written(before) for pair in pairs])

    def restore(self, before: list[Tensor], verdict: Any) -> None:
        """If `verdict` holds, put back the state of all layers."""
        written = self._written(before)
        if not written:
            return
        now = [ops.read(variable) for pairs in written for variable, _ in pairs]
        is_any = ops.any(~are_finite(now))
        if self._copies.may_hold(is_any if verdict is None else is_any | verdict):
            for pairs in written:
                is_own = _is_spoiled(pairs)
                lists.assign_if(is_own if verdict is None else is_own | verdict, pairs)

    def restore_after_error(self, before: list[Tensor]) -> None:
        self.restore(before, None)

    def _written(self, before: list[Tensor]) -> _Written:
        copies, is_written = iter(before), self._copies.is_written
        each = [[(v, next(copies)) for v in group] for group in self.groups]
        written = [[pair for pair in pairs if is_written(*pair)] for pairs in each]
        return list(filter(None, written))


def _is_spoiled(pairs: list[tuple[Variable, Tensor]]) -> Tensor:
    is_nonfinite = ~are_finite([ops.read(v) for v, _ in pairs])
    if ops.peek(is_any := ops.any(is_nonfinite)) is False:
        return is_any
    return ops.any(is_nonfinite & are_finite([old for _, old in pairs]))


def are_finite(values: list[Any]) -> Tensor:
    """Return one vector for all entries, so that one test serves every variable."""
    if len({x.dtype for x in values}) != 1:
        dtype = internals.wide_dtype(values)
        values = [ops.cast(x, dtype) for x in values or [0.0]]
    parts = [x if len(x.shape) == 1 else ops.reshape(x, (-1,)) for x in values]
    return ops.isfinite(ops.concatenate(parts))
