"""What a backend must supply for work around each step of a model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias

import keras

from keras_clipada._keras import internals, model_internals
from keras_clipada._keras.model_link import Phase, StepFunction, has_own_function
from keras_clipada._types import Condition, Tensor, Variable

# From the values of some variables to a tensor, and new values for the first few.
Reading: TypeAlias = Callable[[list[Tensor]], tuple[Tensor, list[Tensor]]]


class Step(NamedTuple):
    """A model's work on one batch. `run` has the arguments of the backend's own step.

    `own` has the variables that it writes, and that the model does not hold. If it
    `is_compiled` in parts, Keras must not compile it as a whole.
    """

    phase: Phase
    run: Callable[..., Any]
    own: tuple[keras.Variable, ...] = ()
    is_compiled: bool = False


class Decision(NamedTuple):
    """What follows from the `total` of all replicas' tallies.

    Attributes:
        is_usable: Whether the step may change any variable.
        is_clean: Whether the step can have its batch as it came.
    """

    total: Tensor
    is_usable: Condition
    is_clean: Condition


class Screen(Protocol):
    """Sees each batch before the step, and decides what the step gets.

    `total` is the sum of all replicas' tallies. Only `record` writes, to one replica.
    """

    def own_variables(self) -> list[keras.Variable]: ...

    def examine(self, batch: Any) -> tuple[Any, Tensor]:
        """Return its finding on this replica's rows, and a vector that tallies them."""

    def decide(self, total: Tensor) -> Decision: ...

    def cleaned(self, finding: Any, decision: Decision) -> AbstractContextManager[Any]:
        """Return the scope in which to take the step, which gives its batch."""

    def record(self, total: Tensor) -> None: ...

    def logs(self, logs: Any, decision: Decision) -> Any:
        """`logs` of a batch that is not usable are None, or have arbitrary values."""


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

    def restore_after_error(self, before: Any) -> None:
        """Keep the layers' state finite after a step that was stopped half way."""

    def logs(self, logs: Any, before: Any, verdict: Any) -> Any:
        """Return the step's logs as they are after `restore`."""
        return logs


@dataclass(eq=False)
class Tap:
    """Takes a `reading` between two steps, of `fit` on `model` or of any other loop.

    It waits neither for the device nor for another process. So it writes only to this
    process's copies of the `variables`, to which the optimizer's build may add.
    """

    model: keras.Model | None
    reading: Reading
    variables: Callable[[], Sequence[Variable]]

    def take(self, outputs: Any = None) -> tuple[Tensor, Any]:
        """Return the reading, and the `outputs` of a train function as they are now."""
        raise NotImplementedError

    @cached_property
    def joins_step(self) -> bool:
        """Whether to make the train function with `joined`, which costs less."""
        model = self.model
        return (
            model is not None
            and self._can_join(model)
            and model.steps_per_execution == 1  # Only the last of several may write.
            and not model_internals.has_own_train_step(model)
            and not has_own_function(model, "train")
        )

    def joined(self, step: Step) -> Step:
        """Return a step that leaves the reading in its outputs, for `take`."""
        raise NotImplementedError

    def _can_join(self, model: keras.Model) -> bool:
        return False

    @cached_property
    def _key(self) -> str:
        return f"reading of {internals.path(self.variables()[0])}"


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

    def make_tap(
        self,
        model: keras.Model | None,
        reading: Reading,
        variables: Callable[[], Sequence[Variable]],
        /,
    ) -> Tap: ...

    def plain(self, model: keras.Model, phase: Phase, /) -> Step:
        """Return the step of a model that has Keras' own function for this phase."""

    def watched(self, model: keras.Model, watcher: Watcher, step: Step, /) -> Step: ...

    def screened(self, model: keras.Model, screen: Screen, step: Step, /) -> Step: ...

    def function(self, model: keras.Model, step: Step, /) -> StepFunction:
        """Return what `fit` or `evaluate` can call in place of the model's function."""
