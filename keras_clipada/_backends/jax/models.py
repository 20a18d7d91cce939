"""A model on JAX: its gradients, as pure functions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_clipada._backends.jax.ops import as_gradient, sum_of_squares
from keras_clipada._backends.protocols.models import RowSquares
from keras_clipada._types import Tensor


def _values(*groups: Sequence[keras.Variable]) -> tuple[list[Tensor], ...]:
    return tuple([v.value for v in group] for group in groups)


def _pure_gradient(model: keras.Model) -> tuple[Callable[..., Any], Any]:
    """Return (state, batch, scale) -> the loss and its gradients, and the state."""

    def gradient(state: Any, batch: Any, scale: Tensor) -> tuple[Tensor, list[Tensor]]:
        loss, gradients = jax.value_and_grad(
            lambda *a: model.compute_loss_and_updates(*a)[0] * scale
        )(*state, *batch)
        return loss, list(map(as_gradient, gradients))

    state = _values(
        model.trainable_variables,
        model.non_trainable_variables,
        model.metrics_variables,
    )
    return gradient, state


def gradient_function(model: keras.Model) -> Callable[..., list[Tensor]]:
    gradient, state = _pure_gradient(model)
    compiled = jax.jit(gradient)
    return lambda *batch, scale=1.0: compiled(state, batch, scale)[1]


def gradients(function: Callable[[list[Any]], Any], values: list[Any]) -> list[Tensor]:
    return jax.grad(function)(values)


def compiled(
    model: keras.Model, function: Callable[[Any], Any], as_in_step: bool = False
) -> Callable[[Any], Any]:
    if as_in_step and (model.run_eagerly or not model.jit_compile):
        return function
    variables = model.variables

    @jax.jit
    def pure(values: list[Tensor], batch: Any) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(batch)

    return partial(pure, *_values(variables))


def row_squares(model: keras.Model) -> RowSquares:
    gradient, state = _pure_gradient(model)

    @jax.jit
    def of_rows(state: Any, rows: Any, scale: Tensor, factor: Tensor) -> Tensor:
        def of_batch(batch: Any) -> Tensor:
            loss, gradients = gradient(state, batch, scale)
            return jnp.stack([*(sum_of_squares(g * factor) for g in gradients), loss])

        if len(jax.tree.leaves(rows)[0]) == 1:
            return of_batch(rows)[None]
        return jax.vmap(of_batch)(jax.tree.map(lambda a: a[:, None], rows))

    return lambda *arguments: of_rows(state, *arguments)
