"""Around a step on JAX, which takes the model's state and returns the next."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import keras

from keras_clipada._backends.jax import ops
from keras_clipada._backends.jax.reader import JaxReader
from keras_clipada._backends.protocols import fit
from keras_clipada._keras import global_state, model_internals, model_link, patching
from keras_clipada._types import Tensor, Variable


class _State(keras.StatelessScope):
    """Lets wrappers read and write the state of `fit` through its variables.

    The state has a list for each of `groups`. A user's step may add entries to a list.
    """

    def __init__(self, groups: Sequence[Sequence[Variable]], state: Any) -> None:
        super().__init__()
        self._groups = groups
        self.set(state)

    def set(self, state: Any) -> None:
        self._parts = list(zip(self._groups, state, strict=True))
        for variables, values in self._parts:
            for pair in zip(variables, values, strict=False):
                self.add_update(pair)

    def get(self) -> tuple[list[Tensor], ...]:
        return tuple(
            [*map(self.get_current_value, variables[: len(x)]), *x[len(variables) :]]
            for variables, x in self._parts
        )

    def advance(self, keras_step: Callable[..., Any], batch: Any) -> Any:
        """Run Keras' step, outside this scope and without the wrappers' variables."""
        *state, own = self.get()
        self.__exit__()
        try:
            logs, state = keras_step(tuple(state), batch)
        finally:
            self.__enter__()
        self.set((*state, own))
        return logs


class _Step(fit.ModelStep):
    def function(self) -> model_link.StepFunction:
        """Carry the wrappers' own variables at the end of the metrics' variables."""
        model, own = self._model, self._own
        attributes = model_internals.with_more_metrics(model, own)
        compiled = model_link.function_for(model, self._phase, self._pure, **attributes)

        def with_own(state: Any, batches: Any) -> Any:
            logs, joined = compiled(_join(*state, [v.value for v in own]), batches)
            *state, values = _split(joined, len(own))
            for variable, value in zip(own, values, strict=True):
                variable.assign(value)
            return logs, tuple(state)

        return with_own if own else compiled

    def run_if(
        self, condition: Any, batch: Any, setup: fit.Setup, *tensors: Any
    ) -> Any:
        """Give only the optimizer a branch, in which it can update in place.

        In a branch, a CPU's convolutions take ten times as long. So the model always
        runs, and the old or the new value is selected for the rest of the state.
        """
        if ops.is_concrete(condition):
            return self._run_in(setup, *tensors) if condition else None
        state, optimizer = global_state.get_stateless_scope(), self._model.optimizer
        before = state.get()
        given = set(map(id, jax.tree.leaves(before)))
        chosen: dict[int, Tensor] = {}

        def apply_if(
            apply: Any,
            /,
            optimizer_variables: Any,
            grads: Any,
            trainable_variables: Any,
        ) -> Any:
            update = partial(apply, optimizer_variables, grads, trainable_variables)
            old = list(trainable_variables), list(optimizer_variables)
            # A step of the user's may give the optimizer other weights than it got.
            if not given.issuperset(map(id, jax.tree.leaves(old))):
                return update()
            result = ops.compute_if(condition, update, old)
            chosen.update((id(x), x) for x in jax.tree.leaves(result))
            return result

        def select(new: Tensor, old: Tensor) -> Tensor:
            is_settled = new is old or id(new) in chosen
            return new if is_settled else ops.where(condition, new, old)

        branching = patching.intercepted(optimizer, "stateless_apply", apply_if)
        with branching if optimizer else nullcontext():
            logs = self._run_in(setup, *tensors)
        state.set(jax.tree.map(select, state.get(), before))
        return logs

    def _pure(self, joined: Any, batch: Any) -> Any:
        model = self._model
        groups = [model.trainable_variables, model.non_trainable_variables]
        if self._phase == "train":
            groups.append(model.optimizer.variables if model.optimizer else [])
        groups += [model.metrics_variables, self._own]
        with _State(groups, _split(joined, len(self._own))) as state:
            return self.run(batch), _join(*state.get())

    def _run_keras_step(self, batch: Any) -> Any:
        return global_state.get_stateless_scope().advance(self._keras_step, batch)


def _join(*parts: Any) -> Any:
    *others, metrics, own = parts
    return *others, [*metrics, *own]


def _split(joined: Any, count: int) -> Any:
    *others, last = joined
    return *others, last[: len(last) - count], last[len(last) - count :]


class _Copies(fit.StateCopies):
    """Under `jit`, XLA removes the work on a variable that stays as it is."""

    def take(self, variables: Sequence[Variable]) -> list[Tensor]:
        return [v.value for v in variables]

    def is_written(self, variable: Variable, copy: Tensor) -> bool:
        return variable.value is not copy


def _recording(
    model: Any, function: Any, arguments: Any, _: bool, batches: fit.Recorded
) -> Any:
    state, iterator = arguments

    def recorded() -> Iterator[Any]:
        for item in iterator:
            batches.append(partial(model_internals.batches_in, model, item))
            yield item

    return function(state, recorded())


FIT = fit.FitBackend(_Step, JaxReader, _Copies, _recording)
