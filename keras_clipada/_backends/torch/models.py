"""A model on PyTorch: its gradients."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import torch

from keras_clipada._backends.protocols.models import RowSquares, map_batch
from keras_clipada._backends.torch.ops import as_gradient, sum_of_squares
from keras_clipada._backends.torch.rows import lenient
from keras_clipada._keras import model_internals
from keras_clipada._types import Tensor


class _AnyLayout(torch.overrides.TorchFunctionMode):
    """Lets Keras' convolutions run under `vmap`, which refuses `channels_last`.

    They ask for that layout only for speed.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = dict(kwargs or {})
        options.pop("memory_format", None)
        return function(*args, **options)


def _loss(model: keras.Model, x: Any, y: Any, sample_weight: Any) -> torch.Tensor:
    predictions = model(x, training=False)
    with lenient():
        return model.compute_loss(x, y, predictions, sample_weight)


@torch.enable_grad()
def _gradient(
    model: keras.Model, weights: list[Any], batch: Any, scale: float
) -> tuple[Tensor, list[Tensor]]:
    loss: Any = _loss(model, *batch) * scale
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return loss.detach(), [as_gradient(g) for g in gradients]


def gradient_function(model: keras.Model) -> Callable[..., list[Tensor]]:
    weights = [v.value for v in model.trainable_variables]
    return lambda *batch, scale=1.0: _gradient(model, weights, batch, scale)[1]


@torch.enable_grad()
def gradients(function: Callable[[list[Any]], Any], values: list[Any]) -> list[Any]:
    return list(torch.autograd.grad(function(values), values, materialize_grads=True))


def compiled(
    model: keras.Model, function: Callable[[Any], Any], as_in_step: bool = False
) -> Callable[[Any], Any]:
    return torch.no_grad()(function)


def row_squares(model: keras.Model) -> RowSquares:
    variables = model.trainable_variables
    # A wrapped module reads its own parameters, and not those that `vmap` passes in.
    can_vectorize = not any(
        isinstance(layer, keras.layers.TorchModuleWrapper)
        for layer in model_internals.layers(model)
    )

    def loss(weights: list[Tensor], batch: Any, scale: float) -> torch.Tensor:
        mapping = list(zip(variables, weights, strict=True))
        with keras.StatelessScope(mapping, collect_losses=True), _AnyLayout():
            return _loss(model, *batch) * scale

    def together(rows: Any, scale: float, factor: float) -> Tensor:
        weights = [v.value.detach() for v in variables]
        of_rows = torch.vmap(
            torch.func.grad_and_value(loss), (None, map_batch(lambda a: 0, rows), None)
        )
        gradients, losses = of_rows(
            weights, map_batch(lambda a: a[:, None], rows), scale
        )
        flat = [g.reshape(len(g), -1) for g in _scaled(gradients, factor)]
        squares = [torch.linalg.vector_norm(g, dim=1) ** 2 for g in flat]
        return torch.stack([*squares, losses], 1)

    def alone(rows: Any, row: int, scale: float, factor: float) -> Tensor:
        batch = map_batch(lambda a: a[row : row + 1], rows)
        loss, gradients = _gradient(model, [v.value for v in variables], batch, scale)
        squares: Any = map(sum_of_squares, _scaled(gradients, factor))
        return torch.stack([*squares, loss])

    def of_rows(rows: Any, scale: float, factor: float) -> Tensor:
        nonlocal can_vectorize
        rows = map_batch(keras.ops.convert_to_tensor, rows)
        count = len(keras.tree.flatten(rows)[0])
        if can_vectorize and count > 1:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return together(rows, scale, factor)
            except RuntimeError:
                # A layer branches on values, or has no rule for `vmap`. Any other
                # error comes again below.
                can_vectorize = False
        return torch.stack([alone(rows, row, scale, factor) for row in range(count)])

    return of_rows


def _scaled(gradients: list[Tensor], factor: float) -> list[Any]:
    return [g if factor == 1 else g * factor for g in map(as_gradient, gradients)]
