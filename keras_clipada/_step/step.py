"""One step, from the gradients of a batch to the new weights."""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

from keras_clipada._backends import ops
from keras_clipada._backends.protocols.runner import Action, Decision, Runner
from keras_clipada._clipping.clip_config import Setting
from keras_clipada._clipping.norms import Measured, shrink_factor
from keras_clipada._clipping.plans import Clipper
from keras_clipada._clipping.rule_traits import Receiver
from keras_clipada._clipping.scaling import Clipping
from keras_clipada._saving.variables import ClipperState
from keras_clipada._step.outcome import Guard
from keras_clipada._step.statistics import Record
from keras_clipada._types import Dials, Gradients, Tensor, Variable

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
    """

    runner: Runner
    variables: Sequence[Variable]
    setting: Setting
    clipper: Clipper
    state: ClipperState
    record: Record
    guard: Guard
    left_out: Container[int]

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

        def decide(mean: Gradients, dials: Dials, is_hopeful: bool) -> Decision:
            measured = self._measure(mean, is_hopeful)  # 3. measure
            clipper = setting.replacement(dials.level, self.variables) or self.clipper
            receiver = updater.receiver(dials)
            plan = clipper.plan(measured, state.read(), receiver)  # 4. plan
            update = updater.prepare(measured, plan.clipping, dials)  # 5. update

            verdict = self.guard.judge(measured.whole, plan, update.largest_square)

            def afterwards() -> None:
                state.commit(plan.next_state)  # 6. commit
                self.record.note_update(measured, plan)  # 7. record

            return Decision(
                measured.all_fit if plan.holds is None else plan.holds,
                [*verdict.for_host, *plan.clipping.for_host, *update.for_host],
                lambda: verdict.enforce([*update.parts, afterwards]),
            )

        runner.run(
            on_device, summed, dials, lambda: (setting.assigned, updater.settings())
        )

    def _measure(self, mean: Gradients, is_hopeful: bool) -> Measured:
        dtype, by_unit = self.state.dtype, self.setting.mode == "unit"
        count = ops.read(self.record.counters.updates)
        shrink = None if is_hopeful else shrink_factor(count, dtype)
        return Measured(mean, dtype, self.left_out, by_unit, shrink)
