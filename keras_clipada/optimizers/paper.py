"""What the paper's optimizers share: its rule moves their weights."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, ClassVar

from keras_clipada._backends import ops
from keras_clipada._keras import internals
from keras_clipada._keras.hooks import HookedOptimizer
from keras_clipada._saving.layout import Layout, own_layout
from keras_clipada._saving.variables import RuleState, iterations
from keras_clipada._step.accumulation import OwnAccumulation
from keras_clipada._step.parts import Accumulation, StepParts
from keras_clipada._step.rule import Rule
from keras_clipada._step.rule_update import RuleUpdate
from keras_clipada._step.step_lengths import FixedLengths
from keras_clipada._step.updaters import FusedUpdater, RuleUpdater, decay_moves
from keras_clipada._step.weights import Weights
from keras_clipada._types import StepScalars, Tensor
from keras_clipada.optimizers._arguments import Variant, check_arguments
from keras_clipada.optimizers._attributes import Argument
from keras_clipada.optimizers.base import ClipadaOptimizer


class PaperOptimizer(ClipadaOptimizer, HookedOptimizer):
    """The base of the paper's optimizers."""

    _variant: ClassVar[Variant]

    learning_rate_multipliers = Argument()
    eta = Argument()
    b0 = Argument()
    accumulator_mode = Argument()
    beta_1 = Argument()
    beta_2 = Argument()
    epsilon = Argument()
    bias_correction = Argument()

    def __init__(self, **given: Any) -> None:
        ours, options = check_arguments(type(self).__name__, self._variant, given)
        super().__init__(ours, **options)
        constants = {f.name: ours[f.name] for f in fields(Rule) if f.name in ours}
        self._rule = Rule(delayed=self._variant.delayed, **constants)

    def build(self, variables: Sequence[Any]) -> None:
        """Create the optimizer's state for `variables`."""
        if self.built:
            return
        variables = list(variables)
        self._multipliers.resolve(self, variables)
        super().build(variables)
        state = RuleState(self, self._rule.accumulator_mode, self._rule.beta_1 > 0)
        weights = Weights(internals.model_variables(self), state)
        self._rule_update = RuleUpdate(
            self._rule, state, weights, self._updates_in_slots
        )
        self._end_build()

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        """Update one variable and its slots from its clipped gradient.

        `apply` clips, skips, decays the weights, multiplies the rate and counts the
        update around this method, so a subclass that overrides it keeps all of those.
        Called without `apply`, it does none of those, and adds the gradient to any
        shared b.
        """
        self._rule_update.move(internals.index(self, variable), gradient, learning_rate)

    def _layout(self) -> Layout:
        return own_layout(self, self._clip_config)

    def _fixed_lengths(self) -> FixedLengths:
        return [(self, self._multipliers.values)] if self._rule.steps_like_adam else []

    def _updates_in_slots(self) -> Tensor:
        # As in Keras, setting `iterations` back starts the bias correction again.
        return ops.minimum(
            ops.read(self._statistics.counters.updates), iterations(self)
        )

    def _step_parts(self) -> StepParts:
        method = getattr(self.update_step, "__func__", None)
        is_overridden = method is not PaperOptimizer.update_step
        cls = FusedUpdater if ops.fused_kernel and not is_overridden else RuleUpdater
        updater = cls(
            self,
            self._rule_update,
            self._average_masters,
            self._multipliers.values,
            self._runner,
            clips=self._clip_config.level is not None,
            is_overridden=is_overridden,
            cap=self._cap,
        )
        scalars = StepScalars(
            rate=ops.as_gradient(self.learning_rate),
            decay=ops.as_gradient(self.weight_decay) if decay_moves(self) else None,
            level=self._clip_config.level_at(internals.batch_count(self)),
        )
        return StepParts(scalars, self._accumulation(), updater)

    def _accumulation(self) -> Accumulation | None:
        steps = self.gradient_accumulation_steps
        if not steps:
            return None
        sums, count = internals.gradient_sums(self), internals.batch_count(self)
        variables, overwritten = self._step.variables, self._step.overwritten
        return OwnAccumulation(steps, sums, count, self._runner, variables, overwritten)
