"""How a callback gets its wrapper into the compiled step, and out again.

Before each batch, a callback asks for its wrapper. The dispatcher then takes the place
of the model's function for that one call. So however `fit` ends, the model is left as
it was.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import keras

from keras_clipada._backends import fit
from keras_clipada._backends.protocols.fit import Recorded, StepWrapper, VariableReader
from keras_clipada._fit.optimizer_wrappers import optimizer_wrappers
from keras_clipada._keras import model_link
from keras_clipada._keras.model_link import Phase, StepFunction
from keras_clipada._types import Tensor

Item = TypeVar("Item")
_Receive = Callable[[Tensor], None]


class _Wrappers(NamedTuple):
    """Those of one call, from the outermost to the innermost."""

    readers: tuple[VariableReader, ...] = ()
    screen: StepWrapper | None = None
    undo: StepWrapper | None = None


class StepDispatcher(model_link.StandInFunction):
    """Sends a call to the function that was compiled with the wrappers asked for.

    It is kept on the model's `plain` function. So each set of wrappers is compiled once
    for any number of fits, and is discarded when the model is compiled anew.
    """

    def __init__(self, model: keras.Model, phase: Phase, plain: StepFunction) -> None:
        self._model, self._phase, self.plain = model, phase, plain
        self._cache: dict[Hashable, Any] = {}
        self._functions: dict[_Wrappers, StepFunction] = {_Wrappers(): plain}
        self._wrappers = _Wrappers()
        self._receivers: dict[VariableReader, dict[Hashable, _Receive]] = {}
        self._recorded: Recorded | None = None
        self._insists = False

    @classmethod
    def of(cls, model: keras.Model, phase: Phase) -> "StepDispatcher":
        function = getattr(model, f"{phase}_function")
        if isinstance(function, cls):
            return function
        if "dispatcher" not in vars(function):
            vars(function)["dispatcher"] = cls(model, phase, function)
        return function.dispatcher

    def cached(self, key: Hashable, make: Callable[[], Item]) -> Item:
        """Return what `make` returned the first time that this key was given."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def wrap_next_call(self, **fields: Any) -> None:
        """Set these fields of the next call's `_Wrappers`, and keep the others."""
        wrappers = self._wrappers._replace(**fields)
        # Not in the call: by then, JAX's `fit` has taken the values from the variables.
        if wrappers not in self._functions:
            remake = partial(self._make_function, wrappers)
            self._functions[wrappers] = (
                model_link.another_train_function(self._model, remake)
                if self._phase == "train"
                else remake(self._model)
            )
        self._wrappers = wrappers
        self._install(self)

    def read_after_next_call(
        self, reader: VariableReader, owner: Hashable, receive: _Receive
    ) -> None:
        """Pass the reading to `receive`. Each `owner` gets it only once."""
        if reader.wraps_step and reader not in self._receivers:
            self.wrap_next_call(readers=(reader, *self._wrappers.readers))
        self._receivers.setdefault(reader, {})[owner] = receive
        self._install(self)

    def record_next_call(self, insists: bool) -> Recorded:
        """Return a list in which the call leaves its data.

        Where that would slow the call, the list stays empty unless one `insists`.
        """
        if self._recorded is None:
            self._recorded = []
        self._insists |= insists
        self._install(self)
        return self._recorded

    def step_aside(self) -> None:
        self._wrappers, self._receivers = _Wrappers(), {}
        self._recorded, self._insists = None, False
        self._install(self.plain)

    def __call__(self, *arguments: Any) -> Any:
        wrappers, receivers = self._wrappers, self._receivers
        recorded, insists = self._recorded, self._insists
        self.step_aside()
        function = self._functions[wrappers]
        if recorded is None:
            outputs = function(*arguments)
        else:
            outputs = fit.recording(self._model, function, arguments, insists, recorded)
        for reader, owners in receivers.items():
            reading, outputs = reader.take(outputs)
            for receive in owners.values():
                receive(reading)
        return outputs

    def _install(self, function: StepFunction) -> None:
        # `setattr` would search it for layers and variables, at every batch.
        vars(self._model)[f"{self._phase}_function"] = function

    def _make_function(self, chosen: _Wrappers, model: keras.Model) -> StepFunction:
        wrappers = [*chosen.readers, *filter(None, [chosen.screen, chosen.undo])]
        if self._phase == "train" and model_link.optimizers_remake(model):
            wrappers += optimizer_wrappers(model, is_guarded=bool(chosen.undo))
        return fit.model_step(model, self._phase, wrappers).function()
