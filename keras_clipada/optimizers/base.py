"""What our own classes and `Clipped` share: a step, its record and its arguments."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras

from keras_clipada._backends import make_runner, ops
from keras_clipada._clipping.clip_config import ClipConfig, KerasClipping
from keras_clipada._clipping.clippers import make_clipper
from keras_clipada._keras import callers, internals, loss_scale
from keras_clipada._saving.config import DECAY_KEY, loaded, saved, variable
from keras_clipada._saving.exclusions import Exclusions
from keras_clipada._saving.layout import Layout
from keras_clipada._saving.variables import ClipperState, Counters
from keras_clipada._step.averages import warn_of_coarse_averages
from keras_clipada._step.dropped_batches import LossScale
from keras_clipada._step.outcome import Guard, largest_square
from keras_clipada._step.skip_warning import SkipWarning
from keras_clipada._step.statistics import Statistics
from keras_clipada._step.step import Step

_Ours = TypeVar("_Ours", bound="ClipadaOptimizer")


class Argument:
    """A constructor argument. It is read-only: a compiled step would not follow it."""

    _advice = "make a new optimizer"

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type) -> Any:
        if optimizer is None:
            return self
        if self._name not in optimizer._arguments:
            raise AttributeError(f"{owner.__name__} has no `{self._name}`.")
        return self._read(optimizer)

    def __set__(self, optimizer: Any, value: Any) -> None:
        raise AttributeError(
            f"`{self._name}` is fixed at construction: {self._advice}. "
            f"Received: {self._name}={value!r}"
        )

    def _read(self, optimizer: Any) -> Any:
        return optimizer._arguments[self._name]


class _ClipArgument(Argument):
    """`clip_level` or `clip_mode`, which Keras' clipping attributes can replace."""

    _advice = (
        "make a new optimizer. For a level that changes, give it a schedule or a "
        "`keras.Variable`"
    )

    def _read(self, optimizer: Any) -> Any:
        return getattr(optimizer._clip_config, self._name.removeprefix("clip_"))


class ClipadaOptimizer(keras.optimizers.Optimizer):
    """An optimizer that takes our step. A subclass gives it a window and an updater."""

    clip_level = _ClipArgument()
    clip_mode = _ClipArgument()
    skip_above = Argument()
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
        self._statistics = Statistics(
            Counters(self), internals.batch_count(self), self._clip_config
        )
        # A level that is a variable becomes part of the optimizer's state here.
        self._arguments = arguments
        self._skip_warning = SkipWarning()
        self._exclusions = Exclusions()

    def __setattr__(self, name: str, value: Any) -> None:
        # Keras adds an assigned variable to the state, but never takes one out.
        if name == "weight_decay" and self._has_decay_variable():
            internals.forget_variable(self, self.weight_decay)
        super().__setattr__(name, value)
        if name == "loss_scale_factor" and hasattr(self, "_arguments"):
            self._join(callers.wrapper_being_made())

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
        super().build(variables)
        warn_of_coarse_averages(self)
        known, clip_config = internals.model_variables(self), self._clip_config
        clipper = make_clipper(
            clip_config.constructor_level,
            clip_config.constructor_mode,
            known,
            clip_config.state_mode,
        )
        state = ClipperState(self, clipper.state_shapes())
        self._step = Step(
            runner=self._runner,
            variables=known,
            clip_config=clip_config,
            clipper=clipper,
            state=state,
            statistics=self._statistics,
            guard=Guard(
                self._runner,
                state,
                self._statistics,
                self.skip_nonfinite,
                self._arguments.get("skip_above"),
                largest_square(known),
            ),
            overwritten=frozenset(
                i for i, v in enumerate(known) if internals.is_overwritten(v)
            ),
        )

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

    def save_own_variables(self, store: Any) -> None:
        """Save the state, with a note of what it means."""
        super().save_own_variables(store)
        self._layout().save(store)

    def load_own_variables(self, store: Any) -> None:
        """Load the state, or warn if it is that of another kind of optimizer."""
        self._layout().load(store, super().load_own_variables)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Finish training, and warn if updates were skipped. `fit` calls this.

        With EMA, it sets the weights to their averages.
        """
        if internals.is_detached(self.skipped_steps):
            # `fit` is passing on an error, which one from here would hide.
            return
        super().finalize_variable_values(var_list)
        if any(member.use_ema for member in internals.with_nested(self)):
            ops.unshare(var_list)
        skipped = int(self.skipped_steps.numpy())
        self._skip_warning.end_fit(type(self).__name__, skipped, skips_spikes(self))

    def _layout(self) -> Layout:
        raise NotImplementedError

    def _end_build(self) -> None:
        """Add the variables that come after a subclass's."""
        if self.track_variables:
            self._statistics.counters.add_variable_norms(self)
        internals.keep_decay_last(self)

    def _join(self, wrapper: loss_scale.LossScaleOptimizer | None) -> None:
        if wrapper is None:
            return
        loss_scale.load_inner_apart(wrapper)
        loss_scale.drop_together(wrapper, self._runner.all_agree)
        if self.skip_nonfinite:
            note_drop = LossScale(wrapper, self._statistics).note_drop
            loss_scale.before_each_drop(wrapper, note_drop)

    def _has_decay_variable(self) -> bool:
        return isinstance(getattr(self, "weight_decay", None), keras.Variable)

    def _saved_arguments(self) -> dict[str, Any]:
        config = saved(self._arguments, self._clip_config.assigned)
        if self._has_decay_variable():
            config[DECAY_KEY] = True
        return config

    @staticmethod
    def _load(
        make: Callable[[dict[str, Any]], _Ours],
        config: dict[str, Any],
        custom_objects: dict[str, Any] | None,
    ) -> _Ours:
        """Return what `make` makes of the arguments, with what was assigned later."""
        arguments, assigned = loaded(config, custom_objects)
        has_decay_variable = arguments.pop(DECAY_KEY, False)
        optimizer = make(arguments)
        optimizer._clip_config.assigned = assigned
        if has_decay_variable:
            decay = variable(optimizer.weight_decay, "weight_decay")
            optimizer.weight_decay = decay
        return optimizer


def skips_spikes(optimizer: ClipadaOptimizer) -> bool:
    return getattr(optimizer, "skip_above", None) is not None


def find_ours(optimizer: Any) -> ClipadaOptimizer | None:
    """Return our optimizer, which may be inside a `LossScaleOptimizer`."""
    candidates = optimizer, getattr(optimizer, "inner_optimizer", None)
    return next((c for c in candidates if isinstance(c, ClipadaOptimizer)), None)


def inner_name(optimizer: Any) -> str:
    """Return the class to name in an error: the user's, if it has been wrapped."""
    return type(getattr(optimizer, "inner_optimizer", optimizer)).__name__


def statistics_of(optimizer: ClipadaOptimizer) -> Statistics:
    """Return the record, which is private to users but not to the diagnostics."""
    return optimizer._statistics


def mark_guarded(optimizer: ClipadaOptimizer) -> None:
    """Keep the warning at the end of this `fit` from advising `NonFiniteGuard`."""
    optimizer._skip_warning.is_guarded = True
