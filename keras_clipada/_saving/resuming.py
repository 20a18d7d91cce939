"""Decides whether `compile` and then `load_weights` resumes a run or starts one.

Keras loads the state of an optimizer that is built, and drops that of a new one. A new
one of ours is built and loaded on trial. It keeps the state only if that is of the same
run, and the run is unfinished.
"""

from collections.abc import Callable
from dataclasses import dataclass

import keras

from keras_clipada._keras import internals, model_internals
from keras_clipada._keras.unbuilt import Unbuilt
from keras_clipada._saving.settings import SavedSettings, Settings

_SCHEDULES = keras.optimizers.schedules


@dataclass
class _Trial:
    """A state that is loaded for now. `step` is its count, or None while loading."""

    unbuilt: Unbuilt
    written: Settings
    rates: list[float]
    step: int | None = None


class Resuming:
    """Keeps or undoes one optimizer's loaded state, until its model first trains.

    Attributes:
        first_settings: The settings with which the run began, if they are known.
        comes_with_file: Whether `load_model` has made the optimizer. It then resumes.
    """

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        settings: Callable[[], Settings],
        after_undo: Callable[[], None],
    ) -> None:
        self._optimizer, self._settings = optimizer, settings
        self._after_undo = after_undo
        self._trial: _Trial | None = None
        self.first_settings: Settings | None = None
        self.comes_with_file = False

    def before_loading(self, model: keras.Model) -> None:
        if self._trial and self._trial.step is None:
            return  # A `LossScaleOptimizer` around ours has begun this load.
        if self._is_untrained():
            self._undo()
        self._trial = None
        if not model.optimizer.built:
            unbuilt = Unbuilt(model.optimizer)
            self._trial = _Trial(unbuilt, self._settings(), self._rates())

    def after_loading(self, is_loaded: bool, saved: SavedSettings | None) -> None:
        is_judged, self.comes_with_file = not self.comes_with_file, False
        if trial := self._trial:
            trial.unbuilt.mark_loaded()
            trial.step = self._step()
            if not is_loaded:
                return self._undo()
            if is_judged and (reason := self._reason_to_start(trial, saved)):
                return self._start_afresh(reason)
            if is_judged:
                print(
                    f"{self._name()} resumes the saved run at step {trial.step:,}, at "
                    f"a rate of {max(self._rates()):.3g}. To start afresh, call "
                    "`load_weights` before `compile`."
                )
        if is_loaded and saved:
            self.first_settings = saved.first

    def before_training(self, model: keras.Model) -> None:
        """Start afresh if layers were frozen or unfrozen after loading."""
        known = internals.model_variables(self._optimizer)
        is_same = list(map(id, known)) == list(map(id, model.trainable_variables))
        if self._is_untrained() and not is_same:
            self._undo()
            model_internals.build_optimizer(model)
            print(
                f"{self._name()} starts afresh after all, because the saved run "
                "trained other variables."
            )
        self._trial = None

    def _reason_to_start(
        self, trial: _Trial, saved: SavedSettings | None
    ) -> str | None:
        if not trial.step:
            return "had taken no step"
        if saved and (name := saved.difference(trial.written)):
            return f"had another `{name}`"
        # With no note of the first rate, a lower one may be `ReduceLROnPlateau`'s.
        groups = zip(self._groups(), self._rates(), trial.rates, strict=False)
        if not saved and any(
            internals.optional_state(group).rate and rate > written
            for group, rate, written in groups
        ):
            return "had a higher `learning_rate`"
        if all(map(_has_ended, self._groups())):
            return "is at the end of its schedule"
        return None

    def _start_afresh(self, reason: str) -> None:
        self._undo()
        print(
            f"{self._name()} starts afresh from these weights, because the saved run "
            f"{reason}. To resume it all the same, call "
            "`model.optimizer.build(model.trainable_variables)` before loading."
        )

    def _undo(self) -> None:
        assert self._trial
        self._trial.unbuilt.restore()
        self._after_undo()
        self.first_settings = self._settings()
        self._trial = None

    def _is_untrained(self) -> bool:
        return self._trial is not None and self._trial.step == self._step()

    def _name(self) -> str:
        return type(self._optimizer).__name__

    def _groups(self) -> list[keras.optimizers.Optimizer]:
        return internals.rate_holders(self._optimizer)

    def _step(self) -> int:
        return max(map(_step_of, self._groups()), default=0)

    def _rates(self) -> list[float]:
        return [_number(group.learning_rate) for group in self._groups()]


def _has_ended(group: keras.optimizers.Optimizer) -> bool:
    """Say whether the rate has come to 0, or a decay of Keras' to its last step."""
    rate, step = internals.given_rate(group), _step_of(group)
    if isinstance(rate, _SCHEDULES.CosineDecay):
        warmup = 0 if rate.warmup_target is None else rate.warmup_steps
        return step >= warmup + rate.decay_steps
    if isinstance(rate, _SCHEDULES.PolynomialDecay):
        return not rate.cycle and step >= rate.decay_steps
    if isinstance(rate, _SCHEDULES.LearningRateSchedule):
        # A cycle touches 0 and rises again.
        counts = [keras.ops.convert_to_tensor(n) for n in (step, step + 1)]
        return all(_number(rate(count)) <= 0 for count in counts)
    return _number(group.learning_rate) <= 0


def _step_of(group: keras.optimizers.Optimizer) -> int:
    return int(internals.batch_count(group).numpy())


def _number(value: object) -> float:
    return float(keras.ops.convert_to_numpy(value))
