"""How a callback gets into the compiled step, and leaves the model as it was."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import keras

from keras_clipada._backends import fit
from keras_clipada._backends.protocols.fit import Screen, Watcher
from keras_clipada._keras import model_link
from keras_clipada._keras.model_link import Phase, StepFunction
from keras_clipada._step.layer_state import keeping_state_finite

Part = TypeVar("Part")


class _Loan(NamedTuple):
    screen: Screen | None = None
    watcher: Watcher | None = None


class Lender:
    """Stands in for a model's function during one call, however `fit` ends.

    It is kept with that function. So what it makes is compiled once for any number of
    callbacks and fits, and is discarded when the model is compiled anew.
    """

    def __init__(self, model: keras.Model, phase: Phase, plain: StepFunction) -> None:
        self._model, self._phase, self._plain = model, phase, plain
        self._parts: dict[Hashable, Any] = {}
        self._functions: dict[_Loan, StepFunction] = {}
        self._loan = _Loan()

    @classmethod
    def of(cls, model: keras.Model, phase: Phase) -> "Lender":
        function = getattr(model, f"{phase}_function")
        if isinstance(function, cls):
            return function
        if "lender" not in vars(function):
            vars(function)["lender"] = cls(model, phase, function)
        return function.lender

    def part(self, key: Hashable, make: Callable[[], Part]) -> Part:
        """Return the screen or watcher that was made for this key, or make it now."""
        if key not in self._parts:
            self._parts[key] = make()
        return self._parts[key]

    def lend(self, **parts: Any) -> None:
        """Put a `screen` or a `watcher` into the next call, beside what others lend."""
        self._loan = loan = self._loan._replace(**parts)
        if loan not in self._functions:
            remake = partial(self._remade, loan)
            self._functions[loan] = (
                model_link.another_train_function(self._model, remake)
                if self._phase == "train"
                else remake(self._model)
            )
        self._put(self)

    def __call__(self, *arguments: Any) -> Any:
        loan, self._loan = self._loan, _Loan()
        self._put(self._plain)
        return self._functions[loan](*arguments)

    def _put(self, function: StepFunction) -> None:
        setattr(self._model, f"{self._phase}_function", function)

    def _remade(self, loan: _Loan, model: keras.Model) -> StepFunction:
        step = fit.plain(model, self._phase)
        if loan.watcher:
            step = fit.watched(model, loan.watcher, step)
        elif self._phase == "train" and model_link.optimizers_remake(model):
            step = keeping_state_finite(model, step)
        if loan.screen:
            step = fit.screened(model, loan.screen, step)
        return fit.function(model, step)
