"""How every optimizer here saves its state, and loads it for its model."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_clipada._keras import (
    internals,
    lora,
    loss_scale,
    model_internals,
    model_link,
    tasks,
)
from keras_clipada._saving import state_tree
from keras_clipada._saving.layout import Layout, surplus, variable_count
from keras_clipada._saving.resuming import Resuming
from keras_clipada._saving.settings import SavedSettings, Settings, settings_of
from keras_clipada._saving.variables import AverageMasters
from keras_clipada._step.statistics import Statistics
from keras_clipada._types import Variable


class StoredOptimizer(model_link.LinkedOptimizer):
    """The part of `ClipadaOptimizer` that knows its model and its files."""

    _arguments: dict[str, Any]
    _statistics: Statistics

    def __init__(self, **keras_options: Any) -> None:
        super().__init__(**keras_options)
        self._average_masters = AverageMasters()
        # The last model that was compiled with it, and all that compile or hold it.
        self._model: weakref.ref[keras.Model] | None = None
        self._all_models: weakref.WeakSet[keras.Model] = weakref.WeakSet()
        self._resuming = Resuming(self, self._settings, self._forget_build)

    def save_own_variables(self, store: Any) -> None:
        """Save the state, with notes of what it means and of the run's settings."""
        super().save_own_variables(store)
        self._layout().save(store)
        if first := self._resuming.first_settings:
            has_lora = any(map(lora.has_adapters, self._all_models))
            SavedSettings.of(first, self._settings(), has_lora).save(store)

    def load_own_variables(self, store: Any) -> None:
        """Load the state, or warn if it is that of another kind of optimizer.

        An optimizer that is not built keeps only the state of the same, unfinished run.
        """
        self._prepare_to_load(lambda _: surplus(self, store) > 0)
        with internals.without(self, self._lacking(variable_count(store))):
            is_loaded = self._layout().load(store, self, super().load_own_variables)
            is_other = self.built and surplus(self, store)
        saved = SavedSettings.load(store)
        if (model := self._own_model()) is not None:
            lora.keep_learning(model)
            if is_other:
                tasks.warn_of_lost_state(model, bool(saved and saved.has_lora))
        self._resuming.after_loading(is_loaded, saved)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Set `variables` from a list of arrays."""
        with internals.without(self, self._lacking(len(weights))):
            super().set_weights(weights)

    def _layout(self) -> Layout:
        raise NotImplementedError

    def _settings(self) -> Settings:
        return settings_of(self, self._arguments)

    def _own_model(self) -> keras.Model | None:
        """Return the model that was compiled with this optimizer, and still has it."""
        model = self._model() if self._model else None
        outer = getattr(model, "optimizer", None)
        return model if model_link.find_linked(outer, type(self)) is self else None

    def _join_model(self, model: keras.Model) -> None:
        self._model = weakref.ref(model)
        self._all_models.add(model)
        if not (self.built and self._resuming.first_settings):
            self._resuming.first_settings = self._settings()
        lora.keep_learning(model)

    def _before_training(self, model: keras.Model) -> None:
        self._all_models.add(model)
        if model is self._own_model():
            self._resuming.before_training(model)

    def _load_tree(
        self, model: keras.Model, tree: dict[str, Any], load: Callable[[Any], None]
    ) -> None:
        count = state_tree.optimizer_count(tree)
        self._prepare_to_load(lambda outer: count > len(outer.variables))
        tree = state_tree.renamed(tree, model)
        load(tree)
        self._resuming.after_loading(state_tree.optimizer_count(tree) > 0, None)

    def _prepare_to_load(self, needs_build: Callable[[Any], bool]) -> None:
        """Build the model's optimizer if `needs_build(model.optimizer)` says to."""
        if (model := self._own_model()) is not None:
            self._resuming.before_loading(model)
            if needs_build(model.optimizer):
                model_internals.build_optimizer(model)

    def _fits(self, wrapper: loss_scale.LossScaleOptimizer, count: int) -> bool:
        self._prepare_to_load(lambda _: count > len(wrapper.variables))
        own = count - (len(wrapper.variables) - len(self.variables))
        return own + len(self._lacking(own)) == len(self.variables)

    def _lacking(self, count: int) -> list[Variable]:
        """Return the variables that a state of this length is too old to have."""
        masters = self._average_masters.variables
        return masters if count + len(masters) == len(self.variables) else []

    def _forget_build(self) -> None:
        """Drop the variables that are held outside Keras' list of them."""
        self._statistics.counters.variable_norms = None
        self._average_masters = AverageMasters()
