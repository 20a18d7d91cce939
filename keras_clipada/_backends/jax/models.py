"""A model on JAX: its gradients, and its train step, as pure functions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_clipada._backends.jax.ops import as_gradient, sum_of_squares
from keras_clipada._backends.protocols.models import RowSquares, TrainFunction, Watcher
from keras_clipada._keras import model_internals
from keras_clipada._types import Tensor


def _values(*groups: Sequence[keras.Variable]) -> tuple[list[Tensor], ...]:
    return tuple([v.value for v in group] for group in groups)


def _pure_gradient(model: keras.Model) -> tuple[Callable[..., list[Tensor]], Any]:
    """Return (state, batch) -> gradients, and the state."""
    of_loss = jax.grad(lambda *args: model.compute_loss_and_updates(*args)[0])
    state = _values(
        model.trainable_variables,
        model.non_trainable_variables,
        model.metrics_variables,
    )
    return lambda state, batch: list(map(as_gradient, of_loss(*state, *batch))), state


def gradient_function(model: keras.Model) -> Callable[..., list[Tensor]]:
    gradient, state = _pure_gradient(model)
    compiled = jax.jit(gradient)
    return lambda *batch: compiled(state, batch)


def row_squares(model: keras.Model) -> RowSquares:
    gradient, state = _pure_gradient(model)

    @jax.jit
    def of_rows(state: Any, rows: Any, factor: Tensor) -> Tensor:
        def of_batch(batch: Any) -> Tensor:
            gradients = gradient(state, batch)
            return jnp.stack([sum_of_squares(g * factor) for g in gradients])

        if len(jax.tree.leaves(rows)[0]) == 1:
            return of_batch(rows)[None]
        return jax.vmap(of_batch)(jax.tree.map(lambda a: a[:, None], rows))

    return lambda rows, factor: of_rows(state, rows, factor)


def watched(model: keras.Model, watcher: Watcher) -> TrainFunction:
    train_step = model.train_step

    def step(state: Any, data: Any) -> Any:
        groups = (
            model.trainable_variables,
            model.non_trainable_variables,
            model.optimizer.variables if model.optimizer else [],
            model.metrics_variables,
        )

        def holding(state: Any) -> keras.StatelessScope:
            pairs = zip(groups, state, strict=True)
            return keras.StatelessScope(
                [pair for both in pairs for pair in zip(*both, strict=True)]
            )

        with holding(state):
            before = watcher.before()
        logs, state = train_step(state, data)
        with holding(state):
            is_nonfinite = watcher.is_nonfinite(before)
            watcher.restore(before, is_nonfinite)
            return watcher.logs(logs, is_nonfinite), _values(*groups)

    return model_internals.train_function_for(model, step)
