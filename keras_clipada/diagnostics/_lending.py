"""How a callback gets into the compiled step, and leaves the model as it was."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import keras

from keras_clipada._backends import fit
from keras_clipada._backends.protocols.fit import Screen, Tap, Watcher
from keras_clipada._keras import model_link
from keras_clipada._keras.model_link import Phase, StepFunction
from keras_clipada._step.layer_state import keeping_state_finite
from keras_clipada._types import Tensor

Part = TypeVar("Part")


class _Loan(NamedTuple):
    screen: Screen | None = None
    watcher: Watcher | None = None
    taps: tuple[Tap, ...] = ()


class Lender(model_link.StandInFunction):
    """Stands in for a model's function during one call, however `fit` ends.

    It is kept with that function. So what it makes is compiled once for any number of
    callbacks and fits, and is discarded when the model is compiled anew.
    """

    def __init__(self, model: keras.Model, phase: Phase, plain: StepFunction) -> None:
        self._model, self._phase, self.plain = model, phase, plain
        self._parts: dict[Hashable, Any] = {}
        self._functions: dict[_Loan, StepFunction] = {_Loan(): plain}
        self._loan = _Loan()
        self._receivers: dict[Tap, dict[Hashable, Callable[[Tensor], None]]] = {}

    @classmethod
    def of(cls, model: keras.Model, phase: Phase) -> "Lender":
        function = getattr(model, f"{phase}_function")
        if isinstance(function, cls):
            return function
        if "lender" not in vars(function):
            vars(function)["lender"] = cls(model, phase, function)
        return function.lender

    def part(self, key: Hashable, make: Callable[[], Part]) -> Part:
        """Return the part that was made for this key, or make it now."""
        if key not in self._parts:
            self._parts[key] = make()
        return self._parts[key]

    def lend(self, **parts: Any) -> None:
        """Put these fields of a `_Loan` into the next call, beside what others lend."""
        loan = self._loan._replace(**parts)
        # Not in the call: by then, JAX's `fit` has taken the values from the variables.
        if loan not in self._functions:
            remake = partial(self._remade, loan)
            self._functions[loan] = (
                model_link.another_train_function(self._model, remake)
                if self._phase == "train"
                else remake(self._model)
            )
        self._loan = loan
        self._put(self)

    def follow(
        self, tap: Tap, owner: Hashable, receive: Callable[[Tensor], None]
    ) -> None:
        """Have `receive` get the tap's reading, right after the next call."""
        if tap.joins_step and tap not in self._receivers:
            self.lend(taps=(*self._loan.taps, tap))
        self._receivers.setdefault(tap, {})[owner] = receive
        self._put(self)

    def step_aside(self) -> None:
        self._loan, self._receivers = _Loan(), {}
        self._put(self.plain)

    def __call__(self, *arguments: Any) -> Any:
        loan, receivers = self._loan, self._receivers
        self.step_aside()
        outputs = self._functions[loan](*arguments)
        for tap, owners in receivers.items():
            reading, outputs = tap.take(outputs)
            for receive in owners.values():
                receive(reading)
        return outputs

    def _put(self, function: StepFunction) -> None:
        # `setattr` would search it for layers and variables, at every batch.
        vars(self._model)[f"{self._phase}_function"] = function

    def _remade(self, loan: _Loan, model: keras.Model) -> StepFunction:
        step = fit.plain(model, self._phase)
        if loan.watcher:
            step = fit.watched(model, loan.watcher, step)
        elif self._phase == "train" and model_link.optimizers_remake(model):
            step = keeping_state_finite(model, step)
        if loan.screen:
            step = fit.screened(model, loan.screen, step)
        for tap in loan.taps:
            step = tap.joined(step)
        return fit.function(model, step)
