"""What a backend must supply for work around each train step of a model."""

from collections.abc import Sequence
from typing import Any, Protocol

import keras

from keras_clipada._keras.model_link import TrainFunction
from keras_clipada._types import Tensor, Variable


class Watcher(Protocol):
    """Runs around each train step, inside whatever compiles it, in this order.

    `prepare` and `restore` write to one replica's variables. The others only read.
    """

    def own_variables(self) -> list[keras.Variable]:
        """Return those that it writes, and that the model does not hold."""
        return []

    def before(self) -> Any:
        """Return a nest of tensors, which the other methods are given."""

    def prepare(self) -> None:
        return

    def votes(self, before: Any) -> Tensor | None:
        """Return a vector of conditions. `verdict` says which hold on any replica."""
        return None

    def restore(self, before: Any, verdict: Any) -> None: ...

    def logs(self, logs: Any, before: Any, verdict: Any) -> Any:
        """Return the step's logs as they are after `restore`."""
        return logs


class StateCopies(Protocol):
    """The layers' state from before a step. What no step writes must cost nothing."""

    def foreign_state(self, layer: keras.Layer) -> list[list[Variable]]:
        """Return the state of the layers in `layer` that are not Keras' own."""
        return []

    def take(self, variables: Sequence[Variable]) -> list[Tensor]:
        """Return their values, which the step's writes leave as they are."""

    def is_written(self, variable: Variable, copy: Tensor) -> bool:
        """Return False only if the step cannot have changed the variable."""

    def may_hold(self, condition: Tensor) -> bool:
        """Return False only if it does not, and reading it is the cheaper way."""
        return True


class FitBackend(Protocol):
    """One module a backend has these names."""

    def state_copies(self) -> StateCopies: ...

    def watched(self, model: keras.Model, watcher: Watcher, /) -> TrainFunction:
        """Return Keras' `train_function`, which the model has, with `watcher` in it."""
