"""What a backend must supply, so that work around a step can be written only once."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import keras

from keras_clipada._keras import internals, model_internals
from keras_clipada._keras.model_link import Phase, StepFunction, has_own_function
from keras_clipada._types import Condition, Tensor, Variable

# From a batch to a nest of tensors about its rows, and a vector of counts.
Examine: TypeAlias = Callable[[Any], tuple[Any, Tensor]]
# From some tensors to the scope in which a step runs. The scope gives it its batch.
Setup: TypeAlias = Callable[..., AbstractContextManager[Any]]
# From the values of variables, by name, to a tensor and new values for some of them.
Reading: TypeAlias = Callable[[dict[str, Tensor]], tuple[Tensor, dict[str, Tensor]]]
# For each part of a call's data, a function that splits it into batches.
Recorded: TypeAlias = list[Callable[[], Iterable[Any]]]
# Calls a model's function with these arguments, and leaves the call's data in the list.
# If the flag is false, it leaves none where that would slow the call.
Recording: TypeAlias = Callable[[keras.Model, StepFunction, Any, bool, Recorded], Any]


class StepWrapper:
    """Work before and after each step of a model, which is compiled with the step."""

    # Whether `around` uses `inspect` and `run_if`.
    may_skip = False
    # The variables that `around` writes, and that the model does not hold.
    own_variables: Sequence[keras.Variable] = ()

    def around(self, step: "ModelStep", batch: Any) -> Any:
        """Run `step` on one replica's batch, and return the logs."""
        raise NotImplementedError


class ModelStep:
    """Keras' work on one batch, inside `wrappers[depth:]`. The first is the outermost.

    The defaults suit a backend with one replica.
    """

    def __init__(
        self,
        model: keras.Model,
        phase: Phase,
        wrappers: Sequence[StepWrapper],
        depth: int = 0,
    ) -> None:
        self._model, self._phase, self._wrappers = model, phase, wrappers
        self._own = [v for wrapper in wrappers for v in wrapper.own_variables]
        self._keras_step = self._find_keras_step()
        self._wrapper = wrappers[depth] if depth < len(wrappers) else None
        if self._wrapper:
            self._inner = type(self)(model, phase, wrappers, depth + 1)

    def function(self) -> StepFunction:
        """Return what `fit` or `evaluate` can call in place of the model's function."""
        raise NotImplementedError

    def run(self, batch: Any) -> Any:
        """Take the step, and return its logs."""
        if self._wrapper:
            return self._wrapper.around(self._inner, batch)
        return self._run_keras_step(batch)

    def inspect(self, examine: Examine, batch: Any) -> tuple[Any, Tensor]:
        """Return `examine(batch)`, with its counts summed over all replicas."""
        return examine(batch)

    def run_if(
        self, condition: Condition, batch: Any, setup: Setup, *tensors: Any
    ) -> Any:
        """Run inside `setup(*tensors)`, if a condition holds that all replicas share.

        Otherwise change no variable, and return None or logs of arbitrary values.
        """
        raise NotImplementedError

    def build(self, batch: Any) -> None:
        """Create the variables that an eager first step would create on its way."""

    def summed(self, counts: Tensor, batch: Any) -> Tensor:
        """Return float32 counts about a replica's batch, summed over all replicas."""
        return counts

    def on_any_replica(self, conditions: Tensor) -> Tensor:
        """Say of each entry of a vector whether it holds on at least one replica."""
        return conditions

    def write(self, action: Callable[..., None], *tensors: Any) -> None:
        """Call `action(*tensors)` once for each device's copies of the variables."""
        action(*tensors)

    def can_stop_half_way(self) -> bool:
        """Say whether an error, such as Ctrl-C, can leave part of a step's writes."""
        return False

    def _find_keras_step(self) -> Callable[..., Any]:
        return getattr(self._model, f"{self._phase}_step")

    def _run_keras_step(self, batch: Any) -> Any:
        return self._keras_step(batch)

    def _run_in(self, setup: Setup, *tensors: Any) -> Any:
        with setup(*tensors) as batch:
            return self.run(batch)


@dataclass(eq=False)
class VariableReader(StepWrapper):
    """Takes a `reading` between two steps, of `fit` on `model` or of any other loop.

    It waits neither for the device nor for another process. So it writes only to this
    process's copies of the `variables`, to which the optimizer's build may add.
    """

    model: keras.Model | None
    reading: Reading
    variables: Callable[[], dict[str, Variable]]

    def take(self, outputs: Any = None) -> tuple[Tensor, Any]:
        """Return the reading, and the `outputs` of a train function as they are now."""
        return self._read(), outputs

    def around(self, step: ModelStep, batch: Any) -> Any:
        """Leave the reading in the step's logs, where `take` finds it."""
        return step.run(batch) | {self._key: self._read()}

    @cached_property
    def wraps_step(self) -> bool:
        """Whether the reading can be part of the train step, where it costs less."""
        model = self.model
        return (
            model is not None
            and self._can_wrap(model)
            and model.steps_per_execution == 1  # Only the last of several may write.
            and not model_internals.has_own_step(model, "train")
            and not has_own_function(model, "train")
        )

    def _read(self) -> Tensor:
        raise NotImplementedError

    def _can_wrap(self, model: keras.Model) -> bool:
        return False

    @cached_property
    def _key(self) -> str:
        return f"reading of {min(map(internals.path, self.variables().values()))}"


class StateCopies:
    """Copies the layers' state before a step, at no cost for what is never written."""

    def foreign_state(self, layer: keras.Layer) -> list[list[Variable]]:
        """Return the state of each of the backend's own modules in `layer`."""
        return []

    def take(self, variables: Sequence[Variable]) -> list[Tensor]:
        """Return their values, which the step's writes leave as they are."""
        raise NotImplementedError

    def is_written(self, variable: Variable, copy: Tensor) -> bool:
        """Say whether the step may have changed the variable since `take`."""
        raise NotImplementedError


class FitBackend(NamedTuple):
    model_step: type[ModelStep]
    variable_reader: type[VariableReader]
    state_copies: type[StateCopies]
    recording: Recording
    # What the step needs to get as far as the optimizer, if its batch has a NaN.
    nan_wrappers: Sequence[StepWrapper] = ()
