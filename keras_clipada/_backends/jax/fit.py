"""Around a step on JAX, which takes the model's state and returns the next."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import keras

from keras_clipada._backends.jax import ops
from keras_clipada._backends.jax.taps import JaxTap
from keras_clipada._backends.protocols.fit import Screen, StateCopies, Step, Watcher
from keras_clipada._keras import model_internals, model_link, spying
from keras_clipada._types import Tensor, Variable


class _Copies(StateCopies):
    """Under `jit`, XLA removes the work on a variable that stays as it is."""

    def take(self, variables: Sequence[Variable]) -> list[Tensor]:
        return [v.value for v in variables]

    def is_written(self, variable: Variable, copy: Tensor) -> bool:
        return variable.value is not copy


state_copies = _Copies
make_tap = JaxTap


class _Holding(keras.StatelessScope):
    """Gives variables their values in a state. A user's step may add more to that."""

    def __init__(self, groups: Sequence[Sequence[Variable]], state: Any) -> None:
        super().__init__()
        self._parts = list(zip(groups, state, strict=True))
        for variables, values in self._parts:
            for pair in zip(variables, values, strict=False):
                self.add_update(pair)

    def state(self) -> tuple[list[Tensor], ...]:
        return tuple(
            [*map(self.get_current_value, variables[: len(x)]), *x[len(variables) :]]
            for variables, x in self._parts
        )


def plain(model: keras.Model, phase: model_link.Phase) -> Step:
    return Step(phase, getattr(model, f"{phase}_step"))


def watched(model: keras.Model, watcher: Watcher, step: Step) -> Step:
    own = watcher.own_variables()

    def run(joined: Any, batch: Any) -> Any:
        groups = (*_groups(model, step), own)
        with _Holding(groups, _split(joined, len(own))) as scope:
            before = watcher.before()
            watcher.prepare()
        *state, values = scope.state()
        logs, state = step.run(tuple(state), batch)
        with _Holding(groups, (*state, values)) as scope:
            verdict = watcher.votes(before)
            watcher.restore(before, verdict)
            return watcher.logs(logs, before, verdict), _join(*scope.state())

    return Step(step.phase, run, (*step.own, *own))


def screened(model: keras.Model, screen: Screen, step: Step) -> Step:
    own = screen.own_variables()

    def run(joined: Any, batch: Any) -> Any:
        groups = (*_groups(model, step), own)
        *state, values = _split(joined, len(own))
        with _Holding(groups, (*state, values)):
            # Under `jit`, the batch has the rows of all devices.
            finding, total = screen.examine(batch)
        decision = screen.decide(total)

        def take() -> Any:
            with screen.cleaned(finding, decision) as rows:
                logs, after = step.run(tuple(state), rows)
            return logs, tuple(map(list, after))

        logs, after = _only_if(model, decision.is_usable, take, tuple(state))
        with _Holding(groups, (*after, values)) as scope:
            screen.record(total)
            return screen.logs(logs, decision), _join(*scope.state())

    return Step(step.phase, run, (*step.own, *own))


def function(model: keras.Model, step: Step) -> model_link.StepFunction:
    """The step's own variables travel at the end of the metrics' variables."""
    own = list(step.own)
    attributes = model_internals.with_more_metrics(model, own)
    compiled = model_link.function_for(model, step.phase, step.run, **attributes)

    def with_own(state: Any, batches: Any) -> Any:
        logs, joined = compiled(_join(*state, [v.value for v in own]), batches)
        *state, values = _split(joined, len(own))
        for variable, value in zip(own, values, strict=True):
            variable.assign(value)
        return logs, tuple(state)

    return with_own if own else compiled


def _groups(model: keras.Model, step: Step) -> list[Sequence[Variable]]:
    """Return the variables of each part of the state that `step` takes."""
    optimizer = [model.optimizer.variables if model.optimizer else []]
    return [
        model.trainable_variables,
        model.non_trainable_variables,
        *(optimizer if step.phase == "train" else []),
        model.metrics_variables,
    ]


def _only_if(
    model: keras.Model, condition: Any, take: Callable[[], Any], state: Any
) -> Any:
    """Return the logs and the state of `take`, or else the state as it was.

    In a branch, a CPU's convolutions take ten times as long. So only the optimizer gets
    one, in which it can update in place, and the rest of the state is selected.
    """
    if ops.is_concrete(condition):
        return take() if condition else (None, state)
    given = set(map(id, jax.tree.leaves(state)))
    chosen: dict[int, Tensor] = {}

    def apply_if(
        apply: Any, /, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        update = partial(apply, optimizer_variables, grads, trainable_variables)
        before = list(trainable_variables), list(optimizer_variables)
        # A step of the user's may give the optimizer other weights than those it got.
        if not given.issuperset(map(id, jax.tree.leaves(before))):
            return update()
        result = ops.compute_if(condition, update, before)
        chosen.update((id(x), x) for x in jax.tree.leaves(result))
        return result

    def select(new: Tensor, old: Tensor) -> Tensor:
        return (
            new if new is old or id(new) in chosen else ops.where(condition, new, old)
        )

    with (
        spying.intercepted(model.optimizer, "stateless_apply", apply_if)
        if model.optimizer
        else nullcontext()
    ):
        logs, after = take()
    return logs, jax.tree.map(select, after, state)


def _join(*parts: Any) -> Any:
    *others, metrics, own = parts
    return *others, [*metrics, *own]


def _split(joined: Any, count: int) -> Any:
    *others, last = joined
    return *others, last[: len(last) - count], last[len(last) - count :]
