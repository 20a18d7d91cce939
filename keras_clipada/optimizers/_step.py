"""One step, from the gradients of a batch to the new weights."""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from keras_clipada._backends import ops
from keras_clipada._backends.internals import dtype_of
from keras_clipada._backends.protocol import Action, Runner
from keras_clipada._clipping.norms import Measured, Norms, shrink_factor
from keras_clipada._clipping.plans import Clipper, Clipping, Plan
from keras_clipada._clipping.receiver import Receiver
from keras_clipada._types import Dials, Gradients, Tensor, Variable
from keras_clipada.optimizers._record import Record
from keras_clipada.optimizers._setting import Setting
from keras_clipada.optimizers._state import ClipperState

# Takes a batch's gradients, and hands on a window's mean whenever one is full.
Window: TypeAlias = Callable[[Gradients, Callable[[Gradients], None]], None]


class Update(NamedTuple):
    """An update that is ready to be applied.

    Attributes:
        parts: They move the weights, in order. JAX compiles several short branches much
            faster than a long one, so no part may use a tensor that another made.
        largest_square: A bound on the squares that it stores, if they can overflow.
        for_host: What a kernel that runs from Python takes as Python numbers.
    """

    parts: Sequence[Action]
    largest_square: Tensor | None
    for_host: Sequence[Tensor] = ()


class _Decision(NamedTuple):
    """See `Decided`."""

    all_fit: Tensor
    for_host: Sequence[Tensor]
    carry_out: Action


class Updater(Protocol):
    """Moves the weights along clipped gradients."""

    def keeps_rows(self) -> Container[int]:
        """Return the positions of the variables whose gradients may stay sparse."""
        return ()

    def settings(self) -> Hashable:
        """Return the Python values which, when they change, need a new trace."""
        return ()

    def receiver(self, dials: Dials) -> Receiver:
        """Say how the size of a gradient affects the step."""
        return Receiver()

    def prepare(self, measured: Measured, clipping: Clipping, dials: Dials) -> Update:
        """Work out what can be known beforehand, and write nothing."""

    def end_batch(self) -> None:
        """Do what follows every batch, whether or not the weights were updated."""
        return


@dataclass(frozen=True)
class Step:
    """The parts of a step that are the same whatever updates the weights.

    Attributes:
        clipper: The one for the constructor's level. `setting` may replace it.
        left_out: The positions of variables that are neither measured nor clipped.
        largest_square: An update that would store more than this is skipped.
    """

    runner: Runner
    variables: Sequence[Variable]
    setting: Setting
    clipper: Clipper
    state: ClipperState
    record: Record
    skip_nonfinite: bool
    skip_above: float | None
    left_out: Container[int]
    largest_square: float

    def take(
        self, batch: Gradients, dials: Dials, window: Window, updater: Updater
    ) -> None:
        """Take one replica's unscaled gradients through the seven stages."""
        runner, state, setting = self.runner, self.state, self.setting
        summed = runner.reduce(batch, updater.keeps_rows())  # 1. reduce

        def on_device(summed: Gradients, dials: Dials) -> None:
            def on_full_window(mean: Gradients) -> None:
                runner.settle(partial(decide, mean, dials))

            window(summed, on_full_window)  # 2. accumulate
            updater.end_batch()

        def decide(mean: Gradients, dials: Dials, is_hopeful: bool) -> _Decision:
            measured = self._measure(mean, is_hopeful)  # 3. measure
            clipper = setting.replacement(dials.level, self.variables) or self.clipper
            receiver = updater.receiver(dials)
            plan = clipper.plan(measured, state.read(), receiver)  # 4. plan
            update = updater.prepare(measured, plan.clipping, dials)  # 5. update

            def afterwards() -> None:
                state.commit(plan.next_state)  # 6. commit
                self.record.note_update(measured, plan)  # 7. record

            return self._guarded(measured, plan, update, afterwards)

        runner.run(
            on_device, summed, dials, lambda: (setting.assigned, updater.settings())
        )

    def _measure(self, mean: Gradients, is_hopeful: bool) -> Measured:
        dtype, by_unit = self.state.dtype, self.setting.mode == "unit"
        count = ops.read(self.record.counters.updates)
        shrink = None if is_hopeful else shrink_factor(count, dtype)
        return Measured(mean, dtype, self.left_out, by_unit, shrink)

    def _guarded(
        self, measured: Measured, plan: Plan, update: Update, afterwards: Action
    ) -> _Decision:
        """Return the decision to apply `update`, or to count it as skipped."""
        whole, actions = measured.whole, [*update.parts, afterwards]
        for_host = [*plan.clipping.for_host, *update.for_host]
        is_taken, is_spike = self._judge(whole, plan, update.largest_square)

        def unguarded() -> None:
            self.record.note_peak(whole)
            for action in actions:
                action()

        if is_taken is None:
            return _Decision(measured.all_fit, for_host, unguarded)
        is_skipped = ~is_taken
        is_refused = is_skipped if is_spike is None else is_skipped & ~is_spike
        if is_spike is not None:
            after_spike = plan.after_spike() if plan.after_spike else plan.next_state

        def guarded() -> None:
            self.record.note_peak(whole, is_refused)
            self.runner.when(is_taken, *actions)
            self.record.note_skip(is_skipped, is_refused)
            if is_spike is not None:
                # Unless the level sees the norm, a lasting rise is skipped for ever.
                pairs = zip(after_spike, self.state.read(), strict=False)
                self.state.commit([ops.where(is_spike, new, old) for new, old in pairs])
                self.record.note_spike(is_spike, plan)

        return _Decision(measured.all_fit, [is_taken, is_skipped, *for_host], guarded)

    def _judge(
        self, whole: Norms, plan: Plan, square: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Say whether to take the update, and whether it is a finite spike.

        Each answer is None where no guard asks the question.
        """
        is_taken = None
        if self.skip_nonfinite:
            is_taken = plan.is_sound
            if square is not None:
                is_taken = is_taken & (square <= self.largest_square)
        if self.skip_above is None:
            return is_taken, None
        level = plan.level if plan.overall is None else plan.overall()
        # An automatic level is 0 until it has seen a few norms.
        is_over = (level > 0) & (whole.value > self.skip_above * level)
        is_taken = ~is_over if is_taken is None else is_taken & ~is_over
        return is_taken, is_over & plan.is_sound


def largest_square(variables: Sequence[Variable]) -> float:
    """Return the largest number that the slots of all of these variables can hold."""
    is_wide = set(map(dtype_of, variables)) == {"float64"}
    return float(np.finfo("float64" if is_wide else "float32").max)
