"""The paper's rule, applied to the optimizer's variables one at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from keras_clipada._backends import lists, ops
from keras_clipada._clipping.norms import GradientNorms
from keras_clipada._clipping.scaling import NoScaling, Scaling
from keras_clipada._saving.variables import RuleState
from keras_clipada._step.rule import Coefficients, Rule
from keras_clipada._step.weights import Weights
from keras_clipada._types import Tensor, Variable


@dataclass
class Shared:
    """What all variables have in common in one update.

    `step_factor` is the bias correction, over `b + epsilon` where b is shared. `s` is
    the shared S after this update.
    """

    now: Coefficients
    step_factor: Tensor
    s: Tensor | None

    def __post_init__(self) -> None:
        self.step_factors = lists.per_variable(self.step_factor)


class RuleUpdate:
    """Works out what is shared, moves each variable, and then stores a shared S.

    Storing it last is what delays a shared b. `done` gives the number of updates that
    are in the slots.
    """

    def __init__(
        self, rule: Rule, state: RuleState, weights: Weights, done: Callable[[], Tensor]
    ) -> None:
        self.rule, self.state, self.weights = rule, state, weights
        # Where a row without a gradient stays as it is, in the variable and its slots.
        self.row_wise = {
            index
            for index, slots in enumerate(state.slots)
            if slots.m is None and slots.master is None and not rule.forget
        }
        self._done = done
        self._current: Shared | None = None

    def prepare(
        self, measured: GradientNorms, scaling: Scaling, rate: Tensor
    ) -> Shared:
        rule, state = self.rule, self.state
        now = rule.coefficients(ops.cast(self._done(), state.dtype), rate, scaling.gain)
        if state.shared_s is None:
            return Shared(now, now.correction, None)
        s = ops.read(state.shared_s)
        if rule.accumulator_mode == "global":
            change = rule.accumulator_change(s, ops.sum(scaling.squares), now)
        else:
            change = (
                rule.accumulator_change(s, scaling.squares, now) * measured.presence()
            )
        after = s + change
        step_factor = rule.divide(now.correction, s, after, now)
        return Shared(now, step_factor, after)

    @contextmanager
    def updating(self, shared: Shared) -> Iterator[None]:
        """Make the calls of `move` inside this block part of one update.

        Keras' `update_step`, through which they come, has no argument for `shared`.
        """
        self._current = shared
        try:
            yield
        finally:
            self._current = None

    def finish(self, shared: Shared) -> None:
        if self.state.shared_s is not None and shared.s is not None:
            ops.assign(self.state.shared_s, shared.s)

    def move(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        """Update one variable and its slots from its clipped gradient."""
        shared = self._current
        if shared is None:
            self._move_alone(index, gradient, rate)
            return
        rule, slots = self.rule, self.state.slots[index]
        c, rows = ops.split_rows(gradient)

        m = c
        if slots.m is not None:
            m = self._read(slots.m)
            m = m + rule.momentum_change(m, c)
            ops.assign(slots.m, m)
        step = m * (-rate * shared.step_factors.at(index))
        if slots.s is None:
            self.weights.move(index, step, rows)
            return
        s = self._read(slots.s, rows)
        change = rule.accumulator_change(s, c * c, shared.now)
        self.weights.move(index, rule.divide(step, s, s + change, shared.now), rows)
        if rule.delayed or rows is not None:
            # The move reads the old S. XLA would copy all of it, unless S is
            # written later.
            change = ops.once_written(self.weights.variables[index], change, rows)
        ops.add(slots.s, change, rows)

    def _move_alone(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        """Take an unclipped update in which only this variable has a gradient."""
        dtype = self.state.dtype
        c, rate = (
            ops.cast(ops.as_gradient(x), dtype)
            for x in (ops.split_rows(gradient)[0], rate)
        )
        values = [c if i == index else None for i in range(len(self.state.slots))]
        measured = GradientNorms(values, dtype)
        unclipped = NoScaling(measured.whole, ops.cast(math.inf, dtype))
        shared = self.prepare(measured, unclipped, rate)
        with self.updating(shared):
            self.move(index, ops.with_values(gradient, c), rate)
        self.finish(shared)

    def _read(self, variable: Variable, rows: Tensor | None = None) -> Tensor:
        return ops.cast(ops.read(variable, rows), self.state.dtype)
