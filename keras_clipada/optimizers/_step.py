"""One step, from the gradients of a batch to the new weights."""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from keras_clipada._backends.protocol import Action, Runner
from keras_clipada._clipping.clippers import Clipper
from keras_clipada._clipping.norms import Measured
from keras_clipada._clipping.plans import Clipping
from keras_clipada._clipping.receiver import Receiver
from keras_clipada._types import Gradients, Tensor, Variable
from keras_clipada.optimizers._record import Record
from keras_clipada.optimizers._state import ClipperState, dtype_of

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

    def receiver(self, rate: Tensor | None) -> Receiver:
        """Say how the size of a gradient affects the step."""
        return Receiver()

    def prepare(
        self, measured: Measured, clipping: Clipping, rate: Tensor | None
    ) -> Update:
        """Work out what can be known beforehand, and write nothing."""

    def end_batch(self) -> None:
        """Do what follows every batch, whether or not the weights were updated."""
        return


@dataclass(frozen=True)
class Step:
    """The parts of a step that are the same whatever updates the weights.

    Attributes:
        left_out: The positions of variables that are neither measured nor clipped.
        largest_square: An update that would store more than this is skipped.
    """

    runner: Runner
    clipper: Clipper
    state: ClipperState
    record: Record
    skips: bool
    left_out: Container[int]
    largest_square: float

    def take(
        self, batch: Gradients, rate: Tensor | None, window: Window, updater: Updater
    ) -> None:
        """Take one replica's unscaled gradients through the seven stages."""
        runner, state = self.runner, self.state
        summed = runner.reduce(batch, updater.keeps_rows())  # 1. reduce

        def on_device(summed: Gradients, rate: Tensor | None) -> None:
            window(summed, lambda mean: on_full_window(mean, rate))  # 2. accumulate
            updater.end_batch()

        def on_full_window(mean: Gradients, rate: Tensor | None) -> None:
            measured = Measured(mean, state.dtype, self.left_out)  # 3. measure
            receiver = updater.receiver(rate)
            plan = self.clipper.plan(measured, state.read(), receiver)  # 4. plan
            update = updater.prepare(measured, plan.clipping, rate)

            def unless_skipped() -> None:
                update.apply()  # 5. update
                state.commit(plan.next_state)  # 6. commit
                self.record.note_update(measured.whole, plan)  # 7. record

            self._guard(unless_skipped, plan.is_sound, update.largest_square)

        runner.run(on_device, summed, rate, updater.settings)

    def _guard(self, action: Action, is_sound: Tensor, square: Tensor | None) -> None:
        """Run `action`, or count a skipped update."""
        if not self.skips:
            action()
            return
        if square is not None:
            is_sound = is_sound & (square <= self.largest_square)
        self.runner.when(is_sound, action)
        self.record.note_skip(~is_sound)


def largest_square(variables: Sequence[Variable]) -> float:
    """Return the largest number that the slots of all of these variables can hold."""
    is_wide = set(map(dtype_of, variables)) == {"float64"}
    return float(np.finfo("float64" if is_wide else "float32").max)
