"""The paper's rule, applied to the optimizer's variables one at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from keras_clipada._backends import lists, ops
from keras_clipada._clipping.norms import GradientNorms
from keras_clipada._clipping.scaling import NoScaling, Scaling
from keras_clipada._saving.variables import FactorSlots, RuleState, Slots
from keras_clipada._step.accumulators import Entries, Factors, Incoming, Margins
from keras_clipada._step.rule import Coefficients, Rule
from keras_clipada._step.weights import Weights
from keras_clipada._types import Tensor


@dataclass
class Shared:
    """What all variables have in common in one update.

    `step_factor` is the bias correction, over `b + epsilon` where b is shared. `s` is
    the shared S after this update. `bound` is `Rule.bound`.
    """

    now: Coefficients
    step_factor: Tensor
    s: Tensor | None = None
    bound: Tensor | None = None

    def __post_init__(self) -> None:
        self.step_factors = lists.per_variable(self.step_factor)


class RuleUpdate:
    """Works out what is shared, moves each variable, and then stores a shared S.

    A shared b is delayed by storing S last. `done` gives the number of updates that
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
        self._current: tuple[Shared, Mapping[int, Margins]] | None = None

    def prepare(
        self, measured: GradientNorms, scaling: Scaling, rate: Tensor
    ) -> Shared:
        rule, state = self.rule, self.state
        now = rule.coefficients(ops.cast(self._done(), state.dtype), rate, scaling.gain)
        if state.shared_s is None:
            return Shared(now, now.correction, bound=rule.bound(now))
        s = ops.read(state.shared_s)
        after = self.next_shared_s(measured, scaling.squares, now)
        divisor = rule.divisor(s if rule.delayed else after, now)
        return Shared(now, rule.divide(now.correction, divisor), after)

    def next_shared_s(
        self, measured: GradientNorms, squares: Tensor, now: Coefficients
    ) -> Tensor:
        """Return a shared S with each variable's squared norm added to it."""
        assert self.state.shared_s is not None
        rule, s = self.rule, ops.read(self.state.shared_s)
        if rule.accumulator_mode == "global":
            return s + rule.accumulator_change(s, ops.sum(squares), now)
        return s + rule.accumulator_change(s, squares, now) * measured.presence()

    @contextmanager
    def updating(
        self, shared: Shared, margins: Mapping[int, Margins]
    ) -> Iterator[None]:
        """Make the calls of `move` inside this block part of one update.

        Keras' `update_step`, through which they come, has no argument for these.
        """
        self._current = shared, margins
        try:
            yield
        finally:
            self._current = None

    def finish(self, shared: Shared) -> None:
        if self.state.shared_s is not None and shared.s is not None:
            ops.assign(self.state.shared_s, shared.s)

    def move(self, index: int, gradient: Tensor, rate: Tensor) -> None:
        """Update one variable and its slots from its clipped gradient."""
        if self._current is None:
            self._move_alone(index, gradient, rate)
            return
        shared, margins = self._current
        rule, slots = self.rule, self.state.slots[index]
        c, rows = ops.split_rows(gradient)

        m = c
        if slots.m is not None:
            m = ops.cast(ops.read(slots.m), self.state.dtype)
            m = m + rule.momentum_change(m, c)
        new = Incoming(c, rows, margins.get(index), shared.now, self.state.dtype)
        s, direction = self._accumulator(slots, new), m
        if s is not None:
            divisor = rule.divisor(s.used, shared.now)
            direction = rule.divide(m, divisor)
            if (bound := shared.bound) is not None:
                direction = ops.clip(direction, -bound, bound)
                if slots.m is not None:
                    # Uncut, the slot would hold the step at the bound for long.
                    m = ops.clip(m, divisor * -bound, divisor * bound)

        if slots.m is not None:
            ops.assign(slots.m, m)
        step = direction * (-rate * shared.step_factors.at(index))
        self.weights.move(index, step, rows)
        if s is not None:
            s.store(self.weights.variables[index])

    def _accumulator(self, slots: Slots, new: Incoming) -> Entries | Factors | None:
        if isinstance(slots.s, FactorSlots):
            return Factors(self.rule, slots.s, new)
        return None if slots.s is None else Entries(self.rule, slots.s, new)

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
        with self.updating(shared, {}):
            self.move(index, ops.with_values(gradient, c), rate)
        self.finish(shared)
