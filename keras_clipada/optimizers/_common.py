"""What our own classes and `Clipped` share: a step, its record and its arguments."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras

from keras_clipada._backends import internals, ops
from keras_clipada._clipping.clippers import make_clipper
from keras_clipada._clipping.levels import QuantileClipLevel
from keras_clipada.optimizers._record import Record
from keras_clipada.optimizers._state import ClipperState, Counters
from keras_clipada.optimizers._step import Step, largest_square


class Argument:
    """A constructor argument. It is read-only: a compiled step would not follow it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type) -> Any:
        if optimizer is None:
            return self
        if self._name not in optimizer._arguments:
            raise AttributeError(f"{owner.__name__} has no `{self._name}`.")
        return optimizer._arguments[self._name]

    def __set__(self, optimizer: Any, value: Any) -> None:
        raise AttributeError(
            f"`{self._name}` is fixed at construction: make a new optimizer. "
            f"Received: {self._name}={value!r}"
        )


class GuardedOptimizer(keras.optimizers.Optimizer):
    """An optimizer that takes our step. A subclass gives it a window and an updater."""

    clip_level = Argument()
    clip_mode = Argument()
    skip_nonfinite = Argument()
    jit_compile = Argument()

    def __init__(self, arguments: dict[str, Any], **keras_options: Any) -> None:
        # First, so that a strategy is refused before any variable is made under it.
        runner = ops.make_runner(self, arguments["jit_compile"])
        super().__init__(**keras_options)
        self._arguments = arguments
        self._runner = runner
        self._record = Record(
            Counters(self),
            internals.batch_count(self),
            arguments.get("clip_level"),
            arguments.get("clip_mode", "global"),
        )
        self._reported_skips = 0

    @property
    def grad_norm(self) -> keras.Variable:
        """The global norm, before clipping, of the last update that was applied."""
        return self._record.counters.grad_norm

    @property
    def clipped_steps(self) -> keras.Variable:
        """The number of updates in which anything was clipped."""
        return self._record.counters.clipped_steps

    @property
    def skipped_steps(self) -> keras.Variable:
        """The number of updates that were skipped for a non-finite gradient."""
        return self._record.counters.skipped_steps

    def build(self, variables: Sequence[Any]) -> None:
        """Create the optimizer's state for `variables`."""
        super().build(list(variables))
        known, record = internals.model_variables(self), self._record
        shapes = [tuple(variable.shape) for variable in known]
        clipper = make_clipper(record.level, record.mode, shapes)
        self._step = Step(
            runner=self._runner,
            clipper=clipper,
            state=ClipperState(self, clipper.state_shapes()),
            record=record,
            skips=self.skip_nonfinite,
            left_out=frozenset(
                i for i, v in enumerate(known) if internals.is_overwritten(v)
            ),
            largest_square=largest_square(known),
        )

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Finish training, and warn if updates were skipped. `fit` calls this.

        With EMA, it sets the weights to their averages.
        """
        super().finalize_variable_values(var_list)
        if any(member.use_ema for member in internals.family(self)):
            ops.unshare(var_list)
        skipped = int(self.skipped_steps.numpy())
        is_news, self._reported_skips = skipped > self._reported_skips, skipped
        if is_news:
            warnings.warn(
                f"{type(self).__name__} has skipped {skipped} update(s) so far, for a "
                "NaN, an infinity or an overflow in the gradient. See "
                "`optimizer.skipped_steps`, or follow it with `ClipMonitor`.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _saved_arguments(self) -> dict[str, Any]:
        config = dict(self._arguments)
        if isinstance(config.get("clip_level"), QuantileClipLevel):
            config["clip_level"] = keras.saving.serialize_keras_object(self.clip_level)
        return config

    @staticmethod
    def _loaded_arguments(
        config: dict[str, Any], custom_objects: dict[str, Any] | None
    ) -> dict[str, Any]:
        config = dict(config)
        if isinstance(config.get("clip_level"), dict):
            config["clip_level"] = keras.saving.deserialize_keras_object(
                config["clip_level"], custom_objects
            )
        return config


def find_guarded(optimizer: Any) -> GuardedOptimizer | None:
    """Return our optimizer, which may be inside a `LossScaleOptimizer`."""
    candidates = optimizer, getattr(optimizer, "inner_optimizer", None)
    return next((c for c in candidates if isinstance(c, GuardedOptimizer)), None)


def record_of(optimizer: GuardedOptimizer) -> Record:
    """Return the record, which is private to users but not to the diagnostics."""
    return optimizer._record
