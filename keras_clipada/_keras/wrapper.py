"""What Keras needs of an optimizer that wraps another, as `Clipped` does."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from keras_clipada._keras import internals
from keras_clipada._keras.store_view import StoreView
from keras_clipada._types import Variable

# In a file, the wrapper's own variables have keys that start with this.
_OWN_KEY = "clipping_"


class _Forwarded:
    """An attribute that both optimizers have. The inner one's is read and written."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Any, owner: type) -> Any:
        if wrapper is None:
            return self
        return getattr(wrapper.inner_optimizer, self._name)

    def __set__(self, wrapper: Any, value: Any) -> None:
        # Keras' constructor writes its defaults before there is an inner optimizer.
        if hasattr(wrapper, "inner_optimizer"):
            setattr(wrapper.inner_optimizer, self._name, value)


class WrappingOptimizer(keras.optimizers.Optimizer):
    """Routes `apply` to our step, and all else to `inner_optimizer`.

    Keras' `apply` is not used: the inner optimizer runs it, so constraints would be
    applied twice. `ClipadaOptimizer` supplies `_step` and `_step_parts`.
    """

    inner_optimizer: keras.optimizers.Optimizer

    learning_rate = _Forwarded()
    iterations = _Forwarded()
    weight_decay = _Forwarded()
    use_ema = _Forwarded()
    ema_momentum = _Forwarded()
    ema_overwrite_frequency = _Forwarded()
    loss_scale_factor = _Forwarded()
    gradient_accumulation_steps = _Forwarded()
    # Keras' callbacks look for these two, and through one wrapper at most.
    optimizers = _Forwarded()
    _model_variables_moving_average = _Forwarded()

    def __getattr__(self, name: str) -> Any:
        if self._is_forwarded(name):
            return getattr(self.inner_optimizer, name)
        return object.__getattribute__(self, name)  # It raises the usual error.

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_forwarded(name):
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def build(self, variables: Sequence[Any]) -> None:
        """Build the inner optimizer unless it has been, and take on its variables."""
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(list(variables))
        known = internals.model_variables(self.inner_optimizer)
        for position, variable in enumerate(known):
            self._trainable_variables_indices[self._var_key(variable)] = position
        self._trainable_variables.extend(known)
        self.built = True

    def apply(
        self, grads: Sequence[Any], trainable_variables: Iterable[Any] | None = None
    ) -> None:
        """Update `trainable_variables` from their gradients."""
        if len(grads) == 0:
            return
        variables = self._checked_variables(grads, trainable_variables)
        scale = self.loss_scale_factor
        unscaled = [
            g
            if g is None or scale is None or internals.is_overwritten(v)
            else g / scale
            for g, v in zip(grads, variables, strict=True)
        ]
        batch = internals.in_build_order(self, unscaled, variables)
        self._step.take(batch, self._step_parts())
        self._iterations.assign_add(1)

    def exclude_from_weight_decay(
        self,
        var_list: Sequence[Any] | None = None,
        var_names: Sequence[str] | None = None,
    ) -> None:
        """Exclude variables from the decay of the inner optimizer, or of its groups."""
        for group in internals.groups(self.inner_optimizer):
            group.exclude_from_weight_decay(var_list, var_names)

    def scale_loss(self, loss: Any) -> Any:
        """Scale the loss as the inner optimizer does."""
        return self.inner_optimizer.scale_loss(loss)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Finish training. With EMA, this sets the weights to their averages."""
        self.inner_optimizer.finalize_variable_values(var_list)

    @property
    def variables(self) -> list[keras.Variable]:
        """The wrapper's variables, then the inner optimizer's."""
        members = internals.with_nested(self.inner_optimizer)
        inners = [v for member in members for v in member.variables]
        # Keras counts a decay that was assigned through the wrapper as the wrapper's.
        own = [v for v in self._variables if v is not self.weight_decay]
        return list({id(v): v for v in (*own, *inners)}.values())

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Set `variables` from a list of arrays."""
        variables = self.variables
        if not self.built or len(weights) != len(variables):
            raise ValueError(
                "`set_weights` needs a built optimizer, and one array for each of its "
                f"{len(variables)} variables. Received: {len(weights)} arrays, "
                f"built={self.built}"
            )
        for variable, value in zip(variables, weights, strict=True):
            variable.assign(value)

    def save_own_variables(self, store: Any) -> None:
        """Save what the inner optimizer would, and the wrapper's state beside it."""
        self.inner_optimizer.save_own_variables(store)
        for key, variable in self._own_variables().items():
            store[key] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        """Load what was saved with the wrapper, or with the inner optimizer alone."""
        keys = list(store.keys())
        ours = {key for key in keys if key.startswith(_OWN_KEY)}
        self.inner_optimizer.load_own_variables(
            StoreView(store, [key for key in keys if key not in ours])
        )
        own = self._own_variables()
        if not ours:
            self._copy_inner_count()
        elif ours == set(own) and all(
            store[key].shape == tuple(own[key].shape) for key in ours
        ):
            for key, variable in own.items():
                variable.assign(store[key])
        else:
            warnings.warn(
                f"Skipping variable loading for the clipping of '{self.name}': it was "
                "saved with another kind of `clip_level`, `clip_mode` or `rate_cap`, "
                "or one of the two optimizers was not built. Its level and counts were "
                "not loaded.",
                stacklevel=2,
            )

    def __dir__(self) -> list[str]:
        # Keras saves each optimizer that `dir` leads to, which would be a second copy.
        hidden = ("inner_optimizer", "optimizers")
        return [name for name in super().__dir__() if name not in hidden]

    def _is_forwarded(self, name: str) -> bool:
        """Say whether only the inner optimizer has this attribute, as `momentum`."""
        own = vars(self)
        if name.startswith("_") or name in own or hasattr(type(self), name):
            return False
        return "inner_optimizer" in own and hasattr(own["inner_optimizer"], name)

    def _own_variables(self) -> dict[str, Variable]:
        inners = {id(v) for v in self.inner_optimizer.variables}
        own = [v for v in self.variables if id(v) not in inners]
        return {f"{_OWN_KEY}{i}": variable for i, variable in enumerate(own)}

    def _copy_inner_count(self) -> None:
        """Set the wrapper's count of batches to the inner optimizer's."""
        self._iterations.assign(internals.batch_count(self.inner_optimizer).numpy())

    def _checked_variables(
        self, grads: Sequence[Any], given: Iterable[Variable] | None
    ) -> list[Variable]:
        """Return the variables of a call to `apply`, after building for them."""
        if given is None and not self.built:
            raise ValueError(
                "`apply` needs `trainable_variables` until the optimizer is built. "
                "Received: trainable_variables=None"
            )
        variables = internals.model_variables(self) if given is None else list(given)
        if len(grads) != len(variables):
            raise ValueError(
                f"`apply` needs one gradient for each of {len(variables)} variables. "
                f"Received: {len(grads)} gradients"
            )
        if all(g is None for g in grads):
            raise ValueError("No gradients provided for any variable.")
        if not self.built:
            self.build(variables)
        self._check_variables_are_known(variables)
        return variables
