"""Tells our optimizers and callbacks of the Keras objects that use them.

Keras tells an optimizer nothing of its model. So importing this file wraps a few of
Keras' public methods. Each wrapper calls Keras' own code, and does nothing more unless
one of our objects takes part.
"""

import functools
import traceback
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar

import keras

from keras_clipada._keras import model_internals, tasks

Phase: TypeAlias = Literal["train", "test"]
# A model's `train_function` or `test_function`. Its arguments differ between backends.
StepFunction: TypeAlias = Callable[..., Any]
# Takes a model that has Keras' own `train_function`, and returns the one to use.
Remake: TypeAlias = Callable[[keras.Model], StepFunction]

_SAVING = ("get_compile_config", "compile_from_config", "_compile_from_config")
_requests: dict[int, Remake] = {}


class LinkedOptimizer(keras.optimizers.Optimizer):
    """An optimizer that is told of its model, and of a wrapper around it."""

    # What follows the scale of the last `LossScaleOptimizer` around it, if anything.
    _loss_scale: Any = None

    def _join_model(self, model: keras.Model) -> None:
        raise NotImplementedError

    def _join_wrapper(self, wrapper: keras.optimizers.LossScaleOptimizer) -> None:
        raise NotImplementedError

    def _load_tree(
        self, model: keras.Model, tree: dict[str, Any], load: Callable[[Any], None]
    ) -> None:
        """Have `load` restore a state tree into the optimizer's model."""
        raise NotImplementedError

    def _before_training(self, model: keras.Model) -> None:
        """Called when a model that holds the optimizer makes its train function."""
        raise NotImplementedError

    def _remake(self) -> Remake | None:
        """Return how to replace the `train_function` of its model, if it must."""
        raise NotImplementedError

    def _callback(self) -> "OptimizerCallback":
        """Return a new callback, which joins those of each `fit` of its model."""
        raise NotImplementedError


Linked = TypeVar("Linked", bound=LinkedOptimizer)


class LinkedCallback(keras.callbacks.Callback):
    """A callback that runs before the others of its `fit`, and has them listed."""

    _others: tuple[keras.callbacks.Callback, ...] = ()
    # Whether it keeps bad rows out of the step.
    _screens_rows = False


class OptimizerCallback(LinkedCallback):
    """The callback of an optimizer. It is told if another one screens the rows."""

    are_rows_screened = False


class StandInFunction:
    """Takes the place of a model's `plain` function, for one call."""

    plain: StepFunction

    def step_aside(self) -> None:
        raise NotImplementedError


class OwnFunctionError(ValueError):
    """A model makes its train function in a way that leaves no room for a callback."""


def has_own_function(model: keras.Model, phase: Phase) -> bool:
    """Say whether the user has replaced Keras' train or test function."""
    function = getattr(model, f"{phase}_function")
    plain = function.plain if isinstance(function, StandInFunction) else function
    return not model_internals.is_from_keras(plain)


def model_in_transit() -> keras.Model | None:
    """Return the model whose optimizers are being saved or loaded as configs.

    Keras does not pass it to `get_config` or `from_config`. A subclass may hold several
    optimizers and override the methods that call those, so we look among the callers.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name in _SAVING:
            for value in frame.f_locals.values():
                if isinstance(value, keras.Model):
                    return value
    return None


def weights_in_transit() -> list[keras.Variable]:
    """Return the weights of the model that is being saved or loaded, if any.

    Only a place among these names a variable for sure. Paths can repeat and change on
    loading, and a place among the trainable variables moves when a layer is frozen.
    """
    model = model_in_transit()
    return [] if model is None else model.weights


def optimizers_remake(model: keras.Model) -> Remake | None:
    """Return the `Remake` that one of the model's optimizers asks for, if any."""
    return next(filter(None, (each._remake() for each in _held(model))), None)


def loss_scale(model: keras.Model) -> Any:
    """Return what follows the model's `LossScaleOptimizer`, or None."""
    optimizer = _linked(model)
    is_wrapped = optimizer is not None and optimizer is not model.optimizer
    return optimizer._loss_scale if optimizer and is_wrapped else None


def another_train_function(model: keras.Model, remake: Remake) -> StepFunction:
    """Return a train function made with `remake`. The model keeps its own."""
    own, _requests[id(model)] = model.train_function, remake
    try:
        model.make_train_function(force=True)
        if id(model) in _requests:
            raise OwnFunctionError(
                "This callback works inside Keras' train function, so a model's own "
                "`make_train_function` must call `super().make_train_function(force)`. "
                f"Received: a {type(model).__name__}, which does not"
            )
        return model.train_function
    finally:
        _requests.pop(id(model), None)
        model.train_function = own


def function_for(
    model: keras.Model, phase: Phase, step: Callable[..., Any], **attributes: Any
) -> StepFunction:
    """Return Keras' function for a model that has this step and these attributes."""

    class StandIn:
        # With NNX enabled, Keras looks for the step on the class.
        def train_step(self, *arguments: Any) -> Any:
            return step(*arguments)

        test_step = train_step

        def _make_function(self, *args: Any, **kwargs: Any) -> Any:
            # Bound to the model, this would not see the `attributes`.
            return type(model)._make_function(self, *args, **kwargs)

        def __getattr__(self, name: str) -> Any:
            return attributes[name] if name in attributes else getattr(model, name)

    stand_in = StandIn()
    _KERAS_MAKES[phase](stand_in, force=True)
    return getattr(stand_in, f"{phase}_function")


def find_linked(outer: Any, kind: type[Linked]) -> Linked | None:
    """Return an optimizer of this kind, which may be inside a `LossScaleOptimizer`."""
    both = outer, getattr(outer, "inner_optimizer", None)
    return next((each for each in both if isinstance(each, kind)), None)


def _wrap(cls: type, name: str, around: Callable[..., Any]) -> Callable[..., Any]:
    """Replace a method by `around(method, ...)`, and return the original method."""
    # Anywhere lower, Keras would take it for a user's override.
    owner = next(base for base in cls.__mro__ if name in vars(base))
    method = vars(owner)[name]

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs)

    setattr(owner, name, wrapped)
    return method


def _compile(method: Any, model: keras.Model, /, *args: Any, **kwargs: Any) -> None:
    method(model, *args, **kwargs)
    if optimizer := _linked(model):
        optimizer._join_model(model)


def _compile_from_config(method: Any, model: keras.Model, config: Any) -> None:
    arguments = tasks.saved_arguments(model, config)
    if find_linked(arguments.get("optimizer"), LinkedOptimizer):
        # Our optimizer is built when its state is loaded.
        keras.Model.compile(model, **arguments)
    else:
        method(model, config)


def _set_state_tree(method: Any, model: keras.Model, state_tree: Any) -> None:
    if optimizer := _linked(model):
        optimizer._load_tree(model, state_tree, functools.partial(method, model))
    else:
        method(model, state_tree)


def _linked(model: keras.Model) -> LinkedOptimizer | None:
    return find_linked(getattr(model, "optimizer", None), LinkedOptimizer)


def _held(model: keras.Model) -> list[LinkedOptimizer]:
    held = model_internals.optimizers(model)
    return [each for each in held if isinstance(each, LinkedOptimizer)]


def _make_train_function(method: Any, model: keras.Model, force: bool = False) -> Any:
    if getattr(model, "train_function", None) is not None and not force:
        _dismiss(model.train_function)
        return method(model)
    for optimizer in _held(model):
        optimizer._before_training(model)
    result = method(model, force)
    if remake := _requests.pop(id(model), None) or optimizers_remake(model):
        model.train_function = remake(model)
    return result


def _make_test_function(method: Any, model: keras.Model, force: bool = False) -> Any:
    _dismiss(getattr(model, "test_function", None))
    return method(model, force)


def _dismiss(function: StepFunction | None) -> None:
    """Remove a stand-in that an interrupted `fit` or `evaluate` has left behind."""
    if isinstance(function, StandInFunction):
        function.step_aside()


def _make_wrapper(method: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    method(wrapper, *args, **kwargs)
    if isinstance(wrapper.inner_optimizer, LinkedOptimizer):
        wrapper.inner_optimizer._join_wrapper(wrapper)


def _set_model(method: Any, group: Any, model: keras.Model) -> None:
    given = [c for c in group.callbacks if not isinstance(c, OptimizerCallback)]
    if optimizer := _linked(model):
        own = optimizer._callback()
        own.are_rows_screened = any(getattr(c, "_screens_rows", False) for c in given)
        given.append(own)
    if given != list(group.callbacks):
        group.callbacks = given
    method(group, model)
    linked = [each for each in group.callbacks if isinstance(each, LinkedCallback)]
    others = [each for each in group.callbacks if not isinstance(each, LinkedCallback)]
    for callback in linked:
        callback._others = tuple(others)
    if linked:
        group.callbacks = linked + others


_wrap(keras.Model, "compile", _compile)
_wrap(keras.Model, "compile_from_config", _compile_from_config)
_wrap(keras.Model, "set_state_tree", _set_state_tree)
_KERAS_MAKES = {
    "train": _wrap(keras.Model, "make_train_function", _make_train_function),
    "test": _wrap(keras.Model, "make_test_function", _make_test_function),
}
_wrap(keras.optimizers.LossScaleOptimizer, "__init__", _make_wrapper)
_wrap(keras.callbacks.CallbackList, "set_model", _set_model)
