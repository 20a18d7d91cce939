"""Keeps non-finite values out of the state that layers update by themselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from keras_clipada._backends import fit, lists, ops
from keras_clipada._backends.protocols.fit import ModelStep, StepWrapper
from keras_clipada._keras import internals, model_internals
from keras_clipada._types import Tensor, Variable

# One layer's variables, each with its value from before the step.
_Pairs = list[tuple[Variable, Tensor]]


class LayerState(StepWrapper):
    """Puts a layer's state back, if a number in it was finite and is no longer.

    All of that layer's state goes back: if a variance overflows, the mean is wrong too.
    Other layers keep their new state, since one may store NaN to mean "missing".

    Attributes:
        groups: The state of each layer that has some, as `find` last saw it.
        is_complete: Whether all layers were built then. Building can add state.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._copies = fit.state_copies()
        self.groups: list[list[Variable]] = []
        self.is_complete = False

    def around(self, step: ModelStep, batch: Any) -> Any:
        with self.saved(step, batch) as before:
            logs = step.run(batch)
            step.write(self.restore, before)
        return logs

    @contextmanager
    def saved(self, step: ModelStep, batch: Any) -> Iterator[list[Tensor]]:
        """Give the state from before the step, and `restore` it after an error."""
        step.build(batch)
        if not self.is_complete:
            self.find()
        before = self._copies.take([v for group in self.groups for v in group])
        try:
            yield before
        except BaseException:
            if step.can_stop_half_way():
                self.restore(before)
            raise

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

    def is_spoiled(self, before: list[Tensor]) -> Tensor:
        """Say whether any number in the state was finite, and is no longer."""
        return _is_spoiled([pair for pairs in self._written(before) for pair in pairs])

    def restore(self, before: list[Tensor], all_layers: Tensor | None = None) -> None:
        """Put back each spoiled layer's state, and every layer's if `all_layers`."""
        if not (written := self._written(before)):
            return
        now = [ops.read(variable) for pairs in written for variable, _ in pairs]
        is_needed = _or(ops.any(~are_finite(now)), all_layers)
        if lists.for_branching(is_needed)[0] is not False:
            for pairs in written:
                lists.assign_if(_or(_is_spoiled(pairs), all_layers), pairs)

    def _written(self, before: list[Tensor]) -> list[_Pairs]:
        copies, is_written = iter(before), self._copies.is_written
        each = [[(v, next(copies)) for v in group] for group in self.groups]
        written = [[pair for pair in pairs if is_written(*pair)] for pairs in each]
        return list(filter(None, written))


def _or(condition: Tensor, other: Tensor | None) -> Tensor:
    return condition if other is None else condition | other


def _is_spoiled(pairs: _Pairs) -> Tensor:
    is_nonfinite = ~are_finite([ops.read(v) for v, _ in pairs])
    if ops.peek(is_any := ops.any(is_nonfinite)) is False:
        return is_any
    return ops.any(is_nonfinite & are_finite([old for _, old in pairs]))


def are_finite(values: list[Any]) -> Tensor:
    """Say of each entry of all these tensors whether it is finite, in one vector."""
    if len({x.dtype for x in values}) != 1:
        dtype = internals.wide_dtype(values)
        values = [ops.cast(x, dtype) for x in values or [0.0]]
    parts = [x if len(x.shape) == 1 else ops.reshape(x, (-1,)) for x in values]
    return ops.isfinite(ops.concatenate(parts))
