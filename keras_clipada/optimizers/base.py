"""What the paper's optimizers share: the rule as their updater, and saving."""

from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import Any, ClassVar

from keras_clipada._backends import internals, ops
from keras_clipada._backends.hooks import HookedOptimizer
from keras_clipada._types import Dials, Gradients
from keras_clipada.optimizers._arguments import Switches, check_arguments
from keras_clipada.optimizers._common import Argument, GuardedOptimizer
from keras_clipada.optimizers._descent import Descent
from keras_clipada.optimizers._exclusions import EXCLUSIONS_KEY, Exclusions
from keras_clipada.optimizers._rule import Rule
from keras_clipada.optimizers._setting import KERAS_CLIPPING
from keras_clipada.optimizers._state import RuleState
from keras_clipada.optimizers._step import Window
from keras_clipada.optimizers._updaters import choose_updater, decay_moves
from keras_clipada.optimizers._weights import Weights
from keras_clipada.optimizers._windows import OwnWindow, single_batch
from keras_clipada.optimizers.multipliers import resolve

# Each variable's multiplier, by position: a model's paths can change when it is loaded.
_FACTORS_KEY = "multipliers_by_position"


class BaseOptimizer(GuardedOptimizer, HookedOptimizer):
    """The base of the paper's optimizers."""

    _switches: ClassVar[Switches]

    learning_rate_multipliers = Argument()
    eta = Argument()
    b0 = Argument()
    accumulator_mode = Argument()
    beta_1 = Argument()
    beta_2 = Argument()
    epsilon = Argument()
    bias_correction = Argument()

    def __init__(self, **given: Any) -> None:
        ours, options = check_arguments(type(self).__name__, self._switches, given)
        super().__init__(ours, **options)
        constants = {f.name: ours[f.name] for f in fields(Rule) if f.name in ours}
        self._rule = Rule(delayed=self._switches.delayed, **constants)
        self._exclusions = Exclusions()
        self._factors: tuple[float, ...] = ()
        self._is_loaded = False

    def build(self, variables: Sequence[Any]) -> None:
        """Create the optimizer's state for `variables`."""
        if self.built:
            return
        variables = list(variables)
        if len(self._factors) != len(variables):
            multipliers = self._arguments.get("learning_rate_multipliers") or {}
            self._factors = tuple(resolve(multipliers, variables, self._is_loaded))
        self._exclusions.restore(self, variables)
        super().build(variables)
        state = RuleState(self, self._rule)
        weights = Weights(internals.model_variables(self), state)
        updates = self._record.counters.updates
        self._descent = Descent(self._rule, state, weights, updates)
        self._end_build()

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        """Update one variable and its slots from its clipped gradient.

        `apply` clips, skips, decays the weights, multiplies the rate and counts the
        update around this method, so a subclass that overrides it keeps all of those.
        Called without `apply`, it does none of those, and adds the gradient to any
        shared b.
        """
        self._descent.move(internals.index(self, variable), gradient, learning_rate)

    def exclude_from_weight_decay(
        self,
        var_list: Sequence[Any] | None = None,
        var_names: Sequence[str] | None = None,
    ) -> None:
        """Exclude variables from weight decay, as in Keras. The choice is saved.

        Args:
            var_list: The variables to exclude.
            var_names: Patterns. A variable is excluded if its name contains one.
        """
        super().exclude_from_weight_decay(var_list, var_names)
        self._exclusions = Exclusions(list(var_names or ()), list(var_list or ()))

    def get_config(self) -> dict[str, Any]:
        """Return the arguments, for saving."""
        with internals.plain_decay(self):
            config = super().get_config() | dict.fromkeys(KERAS_CLIPPING)
        config |= self._saved_arguments()
        if self._factors and config.get("learning_rate_multipliers"):
            config[_FACTORS_KEY] = list(self._factors)
        position = partial(internals.index, self) if self.built else None
        exclusions = self._exclusions.get_config(position)
        if any(exclusions.values()):
            config[EXCLUSIONS_KEY] = exclusions
        return config

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> "BaseOptimizer":
        """Return the optimizer that `get_config` describes."""
        config = dict(config)
        exclusions = config.pop(EXCLUSIONS_KEY, None)
        factors = config.pop(_FACTORS_KEY, ())
        make = partial(super().from_config, custom_objects=custom_objects)
        optimizer = cls._load(make, config, custom_objects)
        optimizer._factors, optimizer._is_loaded = tuple(factors), True
        if exclusions:
            optimizer.exclude_from_weight_decay(var_names=exclusions["var_names"])
            optimizer._exclusions.saved = list(exclusions["saved"])
        return optimizer

    def _take_step(self, gradients: Gradients) -> None:
        method = getattr(self.update_step, "__func__", None)
        updater = choose_updater(
            self,
            self._descent,
            self._runner,
            multipliers=self._factors,
            clips=self._setting.level is not None,
            is_overridden=method is not BaseOptimizer.update_step,
        )
        dials = Dials(
            rate=ops.as_gradient(self.learning_rate),
            decay=ops.as_gradient(self.weight_decay) if decay_moves(self) else None,
            level=self._setting.level_at(internals.batch_count(self)),
        )
        self._step.take(gradients, dials, self._window(), updater)

    def _window(self) -> Window:
        steps = self.gradient_accumulation_steps
        if not steps:
            return single_batch
        sums, count = internals.gradient_sums(self), internals.batch_count(self)
        return OwnWindow(steps, sums, count, self._runner)
