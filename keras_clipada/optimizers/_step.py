"""One step, from the gradients of a batch to the new weights."""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from keras_clipada._backends import ops
from keras_clipada._backends.internals import dtype_of
from keras_clipada._backends.protocol import Action, Runner
from keras_clipada._clipping.norms import Measured, Norms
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

    `largest_square` bounds the squares that it stores. It is None where they cannot
    overflow.
    """

    apply: Action
    largest_square: Tensor | None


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
            window(summed, lambda mean: on_full_window(mean, dials))  # 2. accumulate
            updater.end_batch()

        def on_full_window(mean: Gradients, dials: Dials) -> None:
            by_unit = setting.mode == "unit"
            measured = Measured(mean, state.dtype, self.left_out, by_unit)  # 3. measure
            clipper = setting.replacement(dials.level, self.variables) or self.clipper
            receiver = updater.receiver(dials)
            plan = clipper.plan(measured, state.read(), receiver)  # 4. plan
            update = updater.prepare(measured, plan.clipping, dials)

            def unless_skipped() -> None:
                update.apply()  # 5. update
                state.commit(plan.next_state)  # 6. commit
                self.record.note_update(measured, plan)  # 7. record

            self._guard(unless_skipped, measured.whole, plan, update.largest_square)

        runner.run(
            on_device, summed, dials, lambda: (setting.assigned, updater.settings())
        )

    def _guard(
        self, action: Action, whole: Norms, plan: Plan, square: Tensor | None
    ) -> None:
        """Run `action`, or count a skipped update."""
        is_taken = is_spike = None
        if self.skip_nonfinite:
            is_taken = plan.is_sound
            if square is not None:
                is_taken = is_taken & (square <= self.largest_square)
        if self.skip_above is not None:
            level = plan.level if plan.overall is None else plan.overall()
            # An automatic level is 0 until it has seen a few norms.
            is_spike = (level > 0) & (whole.value > self.skip_above * level)
            after_spike = plan.after_spike() if plan.after_spike else plan.next_state
            is_taken = ~is_spike if is_taken is None else is_taken & ~is_spike
        if is_taken is None:
            self.record.note_peak(whole)
            action()
            return
        is_refused = is_skipped = ~is_taken
        if is_spike is not None:
            is_spike = is_spike & plan.is_sound
            is_refused = is_skipped & ~is_spike
        self.record.note_peak(whole, is_refused)
        self.runner.when(is_taken, action)
        self.record.note_skip(is_skipped, is_refused)
        if is_spike is not None:
            # The level must see the norm, or a lasting rise would be skipped for ever.
            pairs = zip(after_spike, self.state.read(), strict=False)
            self.state.commit([ops.where(is_spike, new, old) for new, old in pairs])
            self.record.note_spike(is_spike, plan)


def largest_square(variables: Sequence[Variable]) -> float:
    """Return the largest number that the slots of all of these variables can hold."""
    is_wide = set(map(dtype_of, variables)) == {"float64"}
    return float(np.finfo("float64" if is_wide else "float32").max)
