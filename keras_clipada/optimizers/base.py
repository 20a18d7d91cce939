"""The base class of every optimizer here."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any, Self

import keras

from keras_clipada._backends import lists, make_runner, ops
from keras_clipada._clipping.clip_config import KERAS_CLIPPING, ClipConfig
from keras_clipada._clipping.clippers import make_clipper
from keras_clipada._clipping.units import Units
from keras_clipada._fit.optimizer_wrappers import wrapped_function
from keras_clipada._fit.skip_watch import SkipWatch
from keras_clipada._keras import internals, kernels, loss_scale, model_link
from keras_clipada._keras.wrapper import WrappingOptimizer
from keras_clipada._saving.config import (
    DECAY_KEY,
    loaded_arguments,
    saved_arguments,
    variable,
)
from keras_clipada._saving.exclusions import EXCLUSIONS_KEY, Exclusions
from keras_clipada._saving.multipliers import RateMultipliers
from keras_clipada._saving.variables import CapState, ClipperState, Counters
from keras_clipada._step import rate_cap
from keras_clipada._step.dropped_batches import LossScale
from keras_clipada._step.outcome import SkipRule, largest_square
from keras_clipada._step.parts import StepParts
from keras_clipada._step.rate_cap import RateCap
from keras_clipada._step.skip_warning import SkipWarning
from keras_clipada._step.statistics import Statistics
from keras_clipada._step.step import Step
from keras_clipada._step.step_lengths import FixedLengths
from keras_clipada._types import Gradients, Variable
from keras_clipada.optimizers._attributes import Argument, ClipArgument, KerasClipping
from keras_clipada.optimizers._stored import StoredOptimizer


class ClipadaOptimizer(StoredOptimizer):
    """An optimizer that takes our step. A subclass says what moves the weights."""

    clip_level = ClipArgument()
    clip_mode = ClipArgument()
    skip_above = Argument()
    rate_cap = Argument()
    skip_nonfinite = Argument()
    track_variables = Argument()
    jit_compile = Argument()
    clipnorm = KerasClipping()
    global_clipnorm = KerasClipping()
    clipvalue = KerasClipping()

    def __init__(self, arguments: dict[str, Any], **keras_options: Any) -> None:
        # First, so that a strategy is refused before any variable is made under it.
        runner = make_runner(self, arguments["jit_compile"])
        super().__init__(**keras_options)
        self._runner = runner
        self._clip_config = ClipConfig(
            arguments.get("clip_level"), arguments.get("clip_mode", "global")
        )
        counters = Counters(self, has_cap=arguments["rate_cap"] is not None)
        self._statistics = Statistics(
            counters, internals.batch_count(self), self._clip_config
        )
        # A level that is a variable becomes part of the optimizer's state here.
        self._arguments = arguments
        self._skip_warning = SkipWarning()
        self._exclusions = Exclusions()
        self._multipliers = RateMultipliers()
        self._loss_scale: LossScale | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        # Keras adds an assigned variable to the state, but never takes one out.
        if name == "weight_decay" and self._has_decay_variable():
            internals.forget_variable(self, self.weight_decay)
        super().__setattr__(name, value)
        if name == "weight_decay" and hasattr(self, "_average_masters"):
            internals.move_last(self, self._average_masters.variables)

    @property
    def grad_norm(self) -> keras.Variable:
        """The global norm, before clipping, of the last update that was applied."""
        return self._statistics.counters.grad_norm

    @property
    def clipped_steps(self) -> keras.Variable:
        """The number of updates in which anything was clipped."""
        return self._statistics.counters.clipped_steps

    @property
    def skipped_steps(self) -> keras.Variable:
        """The number of updates that were skipped: non-finite, or by `skip_above`."""
        return self._statistics.counters.skipped_steps

    @property
    def variable_norms(self) -> keras.Variable:
        """Each variable's norm, before clipping, in the last update that was applied.

        It is a vector, in the order of the variables that the optimizer was built for.
        """
        norms = self._statistics.counters.variable_norms
        if norms is None:
            raise AttributeError(
                "`variable_norms` needs an optimizer that was made with "
                "`track_variables=True`, and is built. Received: "
                f"track_variables={self.track_variables}, built={self.built}"
            )
        return norms

    def build(self, variables: Sequence[Any]) -> None:
        """Create the optimizer's state for `variables`."""
        variables = list(variables)
        internals.check_real(variables)
        self._exclusions.restore(self, variables)
        with ops.building():
            super().build(variables)
        known, config = internals.model_variables(self), self._clip_config
        clipper = make_clipper(
            config.constructor_level, config.constructor_mode, known, config.state_mode
        )
        skip_above = self._arguments.get("skip_above")
        self._step = Step(
            runner=self._runner,
            variables=known,
            clip_config=config,
            clipper=clipper,
            clipper_state=ClipperState(self, clipper.state_shapes()),
            skip_rule=SkipRule(self.skip_nonfinite, skip_above, largest_square(known)),
            statistics=self._statistics,
            overwritten=frozenset(
                i for i, v in enumerate(known) if internals.is_overwritten(v)
            ),
            units=cache(self._units),
        )
        self._cap = self._make_cap()

    @ops.entry_point
    def apply(
        self, grads: Sequence[Any], trainable_variables: Iterable[Any] | None = None
    ) -> None:
        """Update `trainable_variables` from their gradients."""
        grads = lists.as_gradients(grads)
        given = None if trainable_variables is None else list(trainable_variables)
        variables = given or internals.model_variables(self)
        if self.skip_nonfinite and len(variables) == len(grads):
            grads = _finite_overwrites(grads, variables)
        super().apply(grads, given)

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
        listed = list(var_list or ())
        super().exclude_from_weight_decay(listed, var_names)
        self._exclusions = Exclusions(listed)

    def get_config(self) -> dict[str, Any]:
        """Return the arguments, for saving."""
        if isinstance(self, WrappingOptimizer):
            inner = internals.serialize(self.inner_optimizer)
            config = {"name": self.name, "inner_optimizer": inner}
        else:
            with internals.plain_decay(self):
                config = super().get_config() | dict.fromkeys(KERAS_CLIPPING)
        config |= saved_arguments(self._arguments, self._clip_config.assigned)
        if self._has_decay_variable():
            config[DECAY_KEY] = True
        return config | self._multipliers.save(self) | self._exclusions.save(self)

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Self:
        """Return the optimizer that `get_config` describes."""
        arguments, assigned = loaded_arguments(config, custom_objects)
        multipliers = RateMultipliers.load(arguments)
        exclusions = arguments.pop(EXCLUSIONS_KEY, [])
        has_decay_variable = arguments.pop(DECAY_KEY, False)

        optimizer = super().from_config(arguments, custom_objects)
        optimizer._clip_config.assigned = assigned
        optimizer._multipliers = multipliers
        if has_decay_variable:
            optimizer.weight_decay = variable(optimizer.weight_decay, "weight_decay")
        optimizer._exclusions.load(optimizer, exclusions)
        optimizer._resuming.comes_with_file = model_link.model_in_transit() is not None
        return optimizer

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Finish training, and warn if updates were skipped. `fit` calls this.

        With EMA, it sets the weights to their averages.
        """
        if internals.is_detached(self.skipped_steps):
            # `fit` is passing on an error, which one from here would hide.
            return
        super().finalize_variable_values(var_list)
        if any(member.use_ema for member in internals.with_nested(self)):
            self._runner.unshare(var_list)
        skipped, steps = (
            int(keras.ops.convert_to_numpy(x))
            for x in (self.skipped_steps, self.iterations)
        )
        self._skip_warning.end_fit(
            type(self).__name__, skipped, steps, skips_spikes(self)
        )

    def _step_parts(self) -> StepParts:
        raise NotImplementedError

    def _fixed_lengths(self) -> FixedLengths:
        raise NotImplementedError

    def _units(self) -> Units:
        variables = internals.model_variables(self)
        axes = kernels.output_axes(variables, self._all_models)
        return Units([tuple(v.shape) for v in variables], axes)

    def _make_cap(self) -> RateCap | None:
        if (capped_share := self._statistics.counters.capped_share) is None:
            return None
        return RateCap(
            constant=rate_cap.AUTO if self.rate_cap == "auto" else self.rate_cap,
            variables=internals.model_variables(self),
            fans=partial(fans_of, self),
            state=CapState(self, rate_cap.SAMPLE_SIZE),
            capped_share=capped_share,
            runner=self._runner,
        )

    def _end_build(self) -> None:
        """Add the variables that come after a subclass's."""
        if self.track_variables:
            self._statistics.counters.add_variable_norms(self)
        internals.keep_decay_last(self)
        self._average_masters.add_to(self)

    def _join_wrapper(self, wrapper: loss_scale.LossScaleOptimizer) -> None:
        loss_scale.load_inner_apart(wrapper, partial(self._fits, wrapper))
        loss_scale.drop_together(wrapper, self._runner.all_agree)
        if self.skip_nonfinite:
            self._loss_scale = scale = LossScale(
                wrapper, self._statistics, self._runner
            )
            loss_scale.around_each_batch(wrapper, scale.before, scale.after)

    def _remake(self) -> model_link.Remake | None:
        return wrapped_function if self.skip_nonfinite else None

    def _callback(self) -> model_link.OptimizerCallback:
        name, counters = type(self).__name__, self._statistics.counters
        return SkipWatch(name, counters, self._skip_warning, skips_spikes(self))

    def _has_decay_variable(self) -> bool:
        return isinstance(getattr(self, "weight_decay", None), keras.Variable)


def _finite_overwrites(
    gradients: Gradients, variables: Sequence[Variable]
) -> Gradients:
    """Where a "gradient" is its variable's next value, keep non-finite entries out.

    A float8 layer's `amax_history` is such a variable. Keras writes it before our step.
    """
    return [
        ops.where(ops.isfinite(g), g, ops.as_gradient(ops.read(v)))
        if g is not None and internals.is_overwritten(v)
        else g
        for g, v in zip(gradients, variables, strict=True)
    ]


def skips_spikes(optimizer: ClipadaOptimizer) -> bool:
    return getattr(optimizer, "skip_above", None) is not None


def find_ours(optimizer: Any) -> ClipadaOptimizer | None:
    """Return our optimizer, which may be inside a `LossScaleOptimizer`."""
    return model_link.find_linked(optimizer, ClipadaOptimizer)


def fans_of(optimizer: ClipadaOptimizer) -> list[tuple[int, int]]:
    """Return the fan-in and the fan-out of each of the variables that it trains."""
    return kernels.fans(internals.model_variables(optimizer), optimizer._all_models)


def fixed_lengths_of(optimizer: ClipadaOptimizer) -> FixedLengths:
    """Return the step lengths of each rate holder that steps like Adam."""
    return optimizer._fixed_lengths()


def statistics_of(optimizer: ClipadaOptimizer) -> Statistics:
    """Return the statistics, which are private to users but not to diagnostics."""
    return optimizer._statistics


def loss_scale_of(optimizer: ClipadaOptimizer) -> LossScale | None:
    """Return the `LossScale` of the last `LossScaleOptimizer` around the optimizer."""
    return optimizer._loss_scale
