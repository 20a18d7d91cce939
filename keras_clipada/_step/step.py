"""One step, from the gradients of a batch to the new weights."""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from keras_clipada._backends import ops
from keras_clipada._backends.protocols.runner import Runner
from keras_clipada._clipping.clip_config import ClipConfig
from keras_clipada._clipping.norms import GradientNorms, shrink_factor
from keras_clipada._clipping.plans import Clipper, Plan
from keras_clipada._clipping.rule_traits import RuleTraits
from keras_clipada._clipping.units import Units
from keras_clipada._saving.variables import ClipperState
from keras_clipada._step.outcome import SkipRule
from keras_clipada._step.parts import StepParts, Updater
from keras_clipada._step.statistics import Statistics
from keras_clipada._types import Gradients, StepScalars, Tensor, Variable


@dataclass(frozen=True)
class Step:
    """An optimizer's step: the parts that are the same for every batch.

    Attributes:
        clipper: The one for the constructor's level. `clip_config` may replace it.
        overwritten: The positions of variables whose "gradient" is their next value.
            They are neither measured nor clipped.
        units: Returns the variables' units. The model may be unknown until the step.
    """

    runner: Runner
    variables: Sequence[Variable]
    clip_config: ClipConfig
    clipper: Clipper
    clipper_state: ClipperState
    skip_rule: SkipRule
    statistics: Statistics
    overwritten: Container[int]
    units: Callable[[], Units]

    def take(self, batch: Gradients, parts: StepParts) -> None:
        """Take one replica's unscaled gradients, in build order."""
        summed = self.runner.reduce(batch, parts.updater.keeps_rows())
        on_each_device = self.runner.for_devices(
            partial(self._on_device, parts), partial(self._compile_key, parts.updater)
        )
        on_each_device(summed, parts.scalars)

    def _on_device(
        self, parts: StepParts, batch: Gradients, scalars: StepScalars
    ) -> None:
        """Take the batch on one device. Compiled code needs `scalars` passed in."""
        update = partial(
            self._update, parts.updater, scalars, self.runner.assumes_no_overflow
        )
        if parts.accumulation is None:
            update(batch, {})
        else:
            parts.accumulation.add(batch, update)
        parts.updater.end_batch()

    def _update(
        self,
        updater: Updater,
        scalars: StepScalars,
        assume_no_overflow: bool,
        gradients: Gradients,
        only_if: Mapping[int, Tensor],
    ) -> None:
        state = self.clipper_state

        # Decide. Nothing is written here, so it can be done twice.
        measured = self._measure(gradients, only_if, assume_no_overflow)
        assigned = self.clip_config.replacement(scalars.level, self.variables)
        clipper = assigned or self.clipper
        traits = updater.traits(scalars) if clipper.needs_traits else RuleTraits()
        plan = clipper.plan(measured, state.read(), traits)
        update = updater.prepare(measured, plan.scaling, scalars)
        outcome = self.skip_rule.outcome(measured, plan, update.largest_square)
        # This also caches the norm, which could not leave a branch that cached it.
        peak = self.statistics.check_peak(outcome, measured)

        assumed = [measured.has_finite_squares, *plan.assumptions]
        for_host = [*outcome.for_host(), *plan.scaling.for_host, *update.for_host]
        with self.runner.read_ahead([*assumed, *for_host, peak.is_new]):
            if assume_no_overflow and not all(map(ops.peek, assumed)):
                return self._update(updater, scalars, False, gradients, only_if)

            # Write.
            self.statistics.note(outcome, peak, plan)
            record = partial(self._record_applied, measured, plan)
            self.runner.when(outcome.is_applied, *update.actions, record)
            if ops.peek(outcome.is_spike) is not False:
                # Unless the level sees the norm, a lasting rise is skipped for ever.
                after = plan.state_after_spike
                state.store(after() if after else plan.next_state, outcome.is_spike)

    def _measure(
        self,
        gradients: Gradients,
        only_if: Mapping[int, Tensor],
        assume_no_overflow: bool,
    ) -> GradientNorms:
        dtype = self.clipper_state.dtype
        units = self.units() if self.clip_config.mode == "unit" else None
        count = ops.read(self.statistics.counters.updates)
        shrink = None if assume_no_overflow else shrink_factor(count, dtype)
        return GradientNorms(gradients, dtype, self.overwritten, units, shrink, only_if)

    def _record_applied(self, measured: GradientNorms, plan: Plan) -> None:
        """Store the clipper's state and the statistics of an applied update."""
        self.clipper_state.store(plan.next_state)
        self.statistics.add_applied(measured, plan)

    def _compile_key(self, updater: Updater) -> Hashable:
        return self.clip_config.assigned, updater.compile_key()
