"""A forward pass that changes nothing, and measures the response to each row."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import keras

from keras_clipada._backends import ops, rows
from keras_clipada._backends.protocols.rows import Count
from keras_clipada._keras import model_internals, spying
from keras_clipada._screening import batches
from keras_clipada._types import Tensor

# With these, a label of -999 pulls as a squared error of 999 would, whatever its loss.
_LINEAR_IN_TARGET = (
    keras.losses.binary_crossentropy,
    keras.losses.binary_focal_crossentropy,
    keras.losses.categorical_crossentropy,
    keras.losses.categorical_focal_crossentropy,
)


class Response(NamedTuple):
    """Vectors with an entry for each row.

    Attributes:
        squares: For each layer that learns, the mean square of what it works on.
        losses: The size of each loss that is given by row, before any weights.
        is_shared_loss_finite: Whether the other losses are, which give one number for
            the whole batch. None if there are none.
        predictions: The model's outputs.
    """

    squares: list[Tensor]
    losses: list[Tensor]
    is_shared_loss_finite: Tensor | None
    predictions: Any


class Probe:
    """Runs the model in inference mode, in which no row can spoil or hide another.

    If it `trains`, `BatchNormalization` is the exception. Its moving statistics can be
    far from those that the step will use, and are at first only 0 and 1. So it gets
    those of the batch's ordinary rows.
    """

    def __init__(self, model: keras.Model, trains: bool) -> None:
        self._model, self._trains = model, trains
        self._layers: list[tuple[keras.Layer, Callable[..., Any]]] | None = None

    def respond(self, batch: Any, count: Count, is_suspect: Tensor) -> Response:
        model = self._model
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        if self._layers is None:
            self._layers = _layers_to_watch(model, self._trains)
        seen = _Seen(count, is_suspect)
        with spying.ScratchScope(model) as scope, ExitStack() as hooks:
            for layer, spy in self._layers:
                handler = partial(spy, seen, layer)
                hooks.enter_context(spying.intercepted(layer, "call", handler))
            predictions = model_internals.predict(model, x)
            seen.shared += scope.losses
            with spying.losses_through(model, seen.loss), rows.lenient():
                loss = model_internals.loss(model, x, y, predictions, sample_weight)
        seen.shared += [loss] * model_internals.has_own_loss(model)
        totals = [ops.sum(ops.cast(each, "float32")) for each in seen.shared]
        is_finite = ops.isfinite(ops.sum(ops.stack(totals))) if totals else None
        return Response(seen.squares, seen.losses, is_finite, predictions)


class _Seen:
    """What one pass has shown so far. The methods stand in for layers and losses."""

    def __init__(self, count: Count, is_suspect: Tensor) -> None:
        self.squares: list[Tensor] = []
        self.losses: list[Tensor] = []
        self.shared: list[Tensor] = []
        self._count, self._is_suspect, self._trace = count, is_suspect, rows.trace()

    def inputs(self, _: keras.Layer, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A ReLU can hide a NaN from the output, but not from the kernel's gradient."""
        named = {k: v for k, v in kwargs.items() if "mask" not in k}
        for x in self._usable((args, named)):
            self._add(self.squares, rows.mean_square(x, batches.other_axes(x)))
        return call(*args, **kwargs)

    def outputs(self, _: keras.Layer, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A user's layer may take NaN for "missing", and give -inf for "never"."""
        result = call(*args, **kwargs)
        for x in self._usable(result):
            x = ops.where(x == -float("inf"), 0.0, x)
            self._add(self.squares, rows.mean_square(x, batches.other_axes(x)))
        return result

    def normalized(self, layer: Any, call: Any, /, inputs: Any, **kwargs: Any) -> Any:
        for x in self._usable(inputs):
            x = ops.cast(x, "float32")
            channels = layer.axis % len(x.shape)
            inner = [axis for axis in batches.other_axes(x) if axis != channels]
            means = rows.mean(x, inner)
            within = ops.maximum(rows.mean_square(x, inner) - means * means, 0.0)

            is_finite = ~batches.any_in_row(~ops.isfinite(means * means + within))
            is_ordinary = is_finite & ~rows.fitted(self._is_suspect, rows.count(x))
            counts = is_ordinary | (is_finite & ~ops.any(is_ordinary))
            mean = _mean_of(means, counts)
            squares = (means - mean) ** 2 + within
            # These rows may happen to lack a sparse feature, or be few.
            moving = ops.cast(layer.moving_variance.value, "float32")
            variance = ops.maximum(_mean_of(squares, counts), moving)

            layer.moving_mean.assign(mean)
            layer.moving_variance.assign(variance)
            sizes = rows.mean(squares / (variance + layer.epsilon), [1])
            self._add(self.squares, ops.where(is_finite, sizes, float("nan")))
        return call(inputs, **kwargs | {"training": False})

    def loss(self, loss: Any, y: Any, predictions: Any, weights: Any) -> Tensor:
        if weights is not None:
            # A weight of 0 masks. Any other says how much a row matters, not how wild.
            weights = ops.cast(weights, "float32")
            weights = ops.cast(weights != 0, "float32") + 0 * weights
        values = ops.cast(_unreduced(loss, y, predictions, weights), "float32")
        if not len(values.shape) or not self._may_be_rows(values):
            self.shared.append(values)
            return ops.sum(values)
        sizes = rows.mean(abs(values), batches.other_axes(values))
        if len(values.shape) == 1 and getattr(loss, "fn", None) in _LINEAR_IN_TARGET:
            pulls = rows.mean_square(y, batches.other_axes(y))
            pulls = rows.fitted(pulls, rows.count(sizes))
            sizes = ops.where((sizes > 0) & (sizes < pulls), pulls, sizes)
        self._add(self.losses, sizes)
        return ops.sum(values)

    def _usable(self, nest: Any) -> list[Tensor]:
        # What a loop's body or a mapping computes cannot be taken out of it.
        return batches.numbers(nest, "float") if rows.trace() == self._trace else []

    def _may_be_rows(self, x: Tensor) -> bool:
        counts = rows.count(x), self._count
        return not all(isinstance(n, int) for n in counts) or counts[0] == counts[1]

    def _add(self, vectors: list[Tensor], x: Tensor) -> None:
        if self._may_be_rows(x):
            vectors.append(rows.fitted(x, self._count))


def _unreduced(loss: keras.losses.Loss, *arguments: Any) -> Tensor:
    reduction, loss.reduction = loss.reduction, None
    try:
        return loss(*arguments)
    finally:
        loss.reduction = reduction


def _mean_of(table: Tensor, counts: Tensor) -> Tensor:
    total = rows.sum(ops.where(counts[:, None], table, 0.0), [0])
    return total / ops.maximum(ops.sum(ops.cast(counts, "float32")), 1.0)


def _layers_to_watch(
    layer: keras.Layer, trains: bool
) -> list[tuple[keras.Layer, Callable[..., Any]]]:
    """Return the layers that a bad row can harm, each with its way to measure."""
    if trains and type(layer) is keras.layers.BatchNormalization and layer.trainable:
        return [(layer, _Seen.normalized)]
    if model_internals.is_stock(layer):
        return [(layer, _Seen.inputs)] if layer.trainable_weights else []
    found = {
        id(inner): (inner, spy)
        for part in model_internals.parts(layer)
        for inner, spy in _layers_to_watch(part, trains)
    }
    learns = model_internals.has_own_trainable_weights(layer)
    return [*found.values(), *([(layer, _Seen.outputs)] if learns else [])]
