"""What the paper's optimizers share: the rule as their updater, and saving."""

from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import Any, ClassVar

from keras_clipada._backends import ops
from keras_clipada._clipping.clip_config import KERAS_CLIPPING
from keras_clipada._keras import internals
from keras_clipada._keras.hooks import HookedOptimizer
from keras_clipada._saving.exclusions import EXCLUSIONS_KEY
from keras_clipada._saving.layout import Layout, own_layout
from keras_clipada._saving.multipliers import RateMultipliers
from keras_clipada._saving.variables import RuleState, iterations
from keras_clipada._step.accumulation import OwnAccumulation, single_batch
from keras_clipada._step.rule import Rule
from keras_clipada._step.rule_update import RuleUpdate
from keras_clipada._step.step import Accumulation
from keras_clipada._step.updaters import choose_updater, decay_moves
from keras_clipada._step.weights import Weights
from keras_clipada._types import Gradients, StepScalars, Tensor
from keras_clipada.optimizers._arguments import Variant, check_arguments
from keras_clipada.optimizers.base import Argument, ClipadaOptimizer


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
        self._multipliers = RateMultipliers()

    def build(self, variables: Sequence[Any]) -> None:
        """Create the optimizer's state for `variables`."""
        if self.built:
            return
        variables = list(variables)
        self._multipliers.resolve(self, variables)
        super().build(variables)
        state = RuleState(self, self._rule)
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

    def get_config(self) -> dict[str, Any]:
        """Return the arguments, for saving."""
        with internals.plain_decay(self):
            config = super().get_config() | dict.fromkeys(KERAS_CLIPPING)
        config |= self._saved_arguments()
        config |= self._multipliers.save(self)
        if exclusions := self._exclusions.save(self):
            (config[EXCLUSIONS_KEY],) = exclusions
        return config

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> "PaperOptimizer":
        """Return the optimizer that `get_config` describes."""
        config = dict(config)
        exclusions = config.pop(EXCLUSIONS_KEY, None)
        factors = RateMultipliers.load(config)
        make = partial(super().from_config, custom_objects=custom_objects)
        optimizer = cls._load(make, config, custom_objects)
        optimizer._multipliers = factors
        optimizer._exclusions.load(optimizer, [exclusions] if exclusions else [])
        return optimizer

    def _layout(self) -> Layout:
        return own_layout(self, self._clip_config, self._rule)

    def _updates_in_slots(self) -> Tensor:
        # As in Keras, setting `iterations` back starts the bias correction again.
        return ops.minimum(
            ops.read(self._statistics.counters.updates), iterations(self)
        )

    def _take_step(self, gradients: Gradients) -> None:
        method = getattr(self.update_step, "__func__", None)
        updater = choose_updater(
            self,
            self._rule_update,
            self._runner,
            multipliers=self._multipliers.values,
            clips=self._clip_config.level is not None,
            is_overridden=method is not PaperOptimizer.update_step,
        )
        scalars = StepScalars(
            rate=ops.as_gradient(self.learning_rate),
            decay=ops.as_gradient(self.weight_decay) if decay_moves(self) else None,
            level=self._clip_config.level_at(internals.batch_count(self)),
        )
        self._step.take(gradients, scalars, self._accumulation(), updater)

    def _accumulation(self) -> Accumulation:
        steps = self.gradient_accumulation_steps
        if not steps:
            return single_batch
        sums, count = internals.gradient_sums(self), internals.batch_count(self)
        variables, overwritten = self._step.variables, self._step.overwritten
        return OwnAccumulation(steps, sums, count, self._runner, variables, overwritten)
