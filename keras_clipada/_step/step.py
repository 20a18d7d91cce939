"""One step, from the gradients of a batch to the new weights."""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

from keras_clipada._backends import ops
from keras_clipada._backends.protocols.runner import Action, Decision, Runner
from keras_clipada._clipping.clip_config import ClipConfig
from keras_clipada._clipping.norms import GradientNorms, shrink_factor
from keras_clipada._clipping.plans import Clipper
from keras_clipada._clipping.rule_traits import RuleTraits
from keras_clipada._clipping.scaling import Scaling
from keras_clipada._saving.variables import ClipperState
from keras_clipada._step.outcome import Guard
from keras_clipada._step.statistics import Statistics
from keras_clipada._types import Gradients, StepScalars, Tensor, Variable

# Takes a batch's gradients, and hands on a window's mean whenever one is full.
Accumulation: TypeAlias = Callable[[Gradients, Callable[[Gradients], None]], None]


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

    def compile_key(self) -> Hashable:
        """Return the Python values which, when they change, need a new trace."""
        return ()

    def traits(self, scalars: StepScalars) -> RuleTraits:
        """Say how the size of a gradient affects the step."""
        return RuleTraits()

    def prepare(
        self, measured: GradientNorms, scaling: Scaling, scalars: StepScalars
    ) -> Update:
        """Work out what can be known beforehand, and write nothing."""

    def end_batch(self) -> None:
        """Do what follows every batch, whether or not the weights were updated."""
        return


@dataclass(frozen=True)
class Step:
    """The parts of a step that are the same whatever updates the weights.

    Attributes:
        clipper: The one for the constructor's level. `clip_config` may replace it.
        overwritten: The positions of variables that are neither measured nor clipped.
    """

    runner: Runner
    variables: Sequence[Variable]
    clip_config: ClipConfig
    clipper: Clipper
    state: ClipperState
    statistics: Statistics
    guard: Guard
    overwritten: Container[int]

    def take(
        self,
        batch: Gradients,
        scalars: StepScalars,
        window: Accumulation,
        updater: Updater,
    ) -> None:
        """Take one replica's unscaled gradients through the seven stages."""
        runner, state, clip_config = self.runner, self.state, self.clip_config
        summed = runner.reduce(batch, updater.keeps_rows())  # 1. reduce

        def on_device(summed: Gradients, scalars: StepScalars) -> None:
            def on_full_window(mean: Gradients) -> None:
                runner.settle(partial(decide, mean, scalars))

            window(summed, on_full_window)  # 2. accumulate
            updater.end_batch()

        def decide(
            mean: Gradients, scalars: StepScalars, assume_no_overflow: bool
        ) -> Decision:
            measured = self._measure(mean, assume_no_overflow)  # 3. measure
            clipper = (
                clip_config.replacement(scalars.level, self.variables) or self.clipper
            )
            traits = updater.traits(scalars)
            plan = clipper.plan(measured, state.read(), traits)  # 4. plan
            update = updater.prepare(measured, plan.scaling, scalars)  # 5. update

            verdict = self.guard.judge(measured.whole, plan, update.largest_square)

            def afterwards() -> None:
                state.commit(plan.next_state)  # 6. commit
                self.statistics.note_update(measured, plan)  # 7. record

            return Decision(
                measured.has_finite_squares if plan.holds is None else plan.holds,
                [*verdict.for_host, *plan.scaling.for_host, *update.for_host],
                lambda: verdict.enforce([*update.parts, afterwards]),
            )

        runner.run(
            on_device,
            summed,
            scalars,
            lambda: (clip_config.assigned, updater.compile_key()),
        )

    def _measure(self, mean: Gradients, assume_no_overflow: bool) -> GradientNorms:
        dtype, by_unit = self.state.dtype, self.clip_config.mode == "unit"
        count = ops.read(self.statistics.counters.updates)
        shrink = None if assume_no_overflow else shrink_factor(count, dtype)
        return GradientNorms(mean, dtype, self.overwritten, by_unit, shrink)
