"""The size of each row's activations, at each layer that a bad row can harm."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras

from keras_clipada._backends import fit, ops, rows
from keras_clipada._backends.protocols.rows import Count
from keras_clipada._fit.screening import batches
from keras_clipada._keras import internals, model_calls, model_internals
from keras_clipada._types import Tensor

# A score this low stands for "never", as in a mask that is added to logits.
_NEVER = -1e9


class WatchedLayers:
    """The layers of a model, by the way in which a probe treats them.

    Attributes:
        stock: Keras' own layers that learn. Their inputs are measured.
        custom: The user's layers that learn. Their outputs are measured.
        normalizing: Those that the step will give the statistics of its batch.
        has_unknown_statistics: Whether another layer seems to use such statistics. Its
            result in inference mode can then overflow where the step's does not.
    """

    def __init__(self, model: keras.Model, trains: bool) -> None:
        self.all = model_internals.layers(model)
        learning = [layer for layer in self.all if trains and layer.trainable]
        self.normalizing = list(filter(_is_batch_normalization, learning))
        self.has_unknown_statistics = any(map(_has_unknown_statistics, learning))
        self.stock: list[keras.Layer] = []
        self.custom: list[keras.Layer] = []
        self._sort(model, set(map(id, self.normalizing)))

    def _sort(self, layer: keras.Layer, done: set[int]) -> None:
        if id(layer) in done:
            return
        done.add(id(layer))
        if model_internals.is_stock(layer):
            self.stock += [layer] if layer.trainable_weights else []
            return
        for part in model_internals.parts(layer):
            self._sort(part, done)
        if model_internals.has_own_trainable_weights(layer):
            self.custom.append(layer)


def _is_batch_normalization(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.BatchNormalization)


def _has_unknown_statistics(layer: keras.Layer) -> bool:
    if fit.state_copies().foreign_state(layer):
        return True
    state = model_internals.layer_state(layer)
    return (
        any("float" in internals.dtype_of(v) for v in state)
        and model_internals.takes_training(layer)
        and not (_is_batch_normalization(layer) or model_internals.is_keras_own(layer))
    )


class Activations:
    """Measures the activations during one call of the model.

    Attributes:
        squares: For each layer, each row's mean square activation.
        hidden: The names of the layers that ran where nothing can be measured.
        is_complete: Whether each layer was seen, with the rows on its first axis.
    """

    def __init__(self, count: Count, is_suspect: Tensor, has_nonfinite: Tensor) -> None:
        self.squares: list[Tensor] = []
        self.hidden: set[str] = set()
        self.is_complete = True
        self._count, self._trace = count, rows.trace()
        self._is_suspect, self._has_nonfinite = is_suspect, has_nonfinite

    @contextmanager
    def watching(self, layers: WatchedLayers) -> Iterator[None]:
        with ExitStack() as hooks:
            for group, handler in (
                (layers.stock, self._measure_inputs),
                (layers.custom, self._measure_outputs),
                (layers.normalizing, self._normalize),
            ):
                for layer in group:
                    hooks.enter_context(
                        model_calls.calls_of(layer, partial(handler, layer))
                    )
            for layer in layers.normalizing:
                moments = partial(self._ordinary_moments, layer)
                hooks.enter_context(model_calls.moments_of(layer, moments))
            hooks.enter_context(model_calls.without_remat(layers.all))
            yield

    def add_predictions(self, predictions: Any) -> None:
        """Measure the model's outputs, in place of the layers that were not seen."""
        for x in batches.numbers(predictions, "float"):
            if batches.may_have(x, self._count):
                square = rows.fitted(_output_square(x), self._count)
                self.squares.append(ops.where(ops.isfinite(square), square, 0.0))

    def _measure_inputs(
        self, layer: keras.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Measure a stock layer's inputs: a ReLU can hide a NaN from its output."""
        named = {k: v for k, v in kwargs.items() if "mask" not in k}
        for x in batches.numbers((args, named), "float"):
            self._add(layer, rows.mean_square(x, batches.other_axes(x)))
        return call(*args, **kwargs)

    def _measure_outputs(
        self, layer: keras.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Measure a user's layer by its outputs, as it may accept NaN inputs."""
        result = call(*args, **kwargs)
        for x in batches.numbers(result, "float"):
            self._add(layer, _output_square(x))
        return result

    def _normalize(
        self, layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a `BatchNormalization` as in training.

        Its moving statistics can be far from those that the step will use, and are at
        first only 0 and 1.
        """
        mode = {"training": True} if model_internals.takes_training(layer) else {}
        result = call(*args, **kwargs | mode)
        if not rows.is_tensor(result) or ops.peek(ops.any(self._is_suspect)) is False:
            return result
        # In the step, a suspect is part of the statistics. No entry then lies further
        # from the mean than this, so what follows must not overflow for such a reason.
        entries = math.prod(keras.ops.shape(result)) // layer.moving_mean.shape[0]
        limit = ops.sqrt(ops.cast(entries, "float32"))
        if layer.scale:
            limit = limit * ops.max(abs(ops.cast(layer.gamma.value, "float32")))
        if layer.center:
            limit = limit + ops.max(abs(ops.cast(layer.beta.value, "float32")))
        limit = ops.cast(limit, internals.dtype_of(result))
        return ops.clip(result, -limit, limit)

    def _ordinary_moments(self, layer: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of the finite rows that are not suspects."""
        means, within = _moments_by_row(ops.cast(inputs, "float32"), layer.axis)
        is_finite = ~batches.any_in_row(~ops.isfinite(means * means + within))
        is_ordinary = is_finite & ~self._repeated(self._is_suspect, rows.count(inputs))
        counts = is_ordinary | (is_finite & ~ops.any(is_ordinary))
        mean = _mean_of(means, counts)
        squares = (means - mean) ** 2 + within
        # These rows may happen to lack a sparse feature, or be few.
        moving = ops.cast(layer.moving_variance.value, "float32")
        variance = ops.maximum(_mean_of(squares, counts), moving)

        sizes = rows.mean(squares / (variance + layer.epsilon), [1])
        self._add(layer, ops.where(is_finite, sizes, math.nan))
        dtype = internals.dtype_of(inputs)
        return ops.cast(mean, dtype), ops.cast(variance, dtype)

    def _add(self, layer: keras.Layer, squares: Tensor) -> None:
        # What a loop's body or a mapping computes cannot be taken out of it.
        if rows.trace() != self._trace:
            self.hidden.add(layer.name)
            self.is_complete = False
            return
        count, length = self._count, rows.count(squares)
        if isinstance(count, int) and isinstance(length, int) and count == length:
            self.squares.append(squares)
            return
        # A model can fold time into the first axis, so that a row has several entries.
        self.is_complete &= batches.may_have(squares, count)
        each = self._entries_a_row(length)
        table = ops.reshape(rows.fitted(squares, count * each), (count, each))
        means = rows.mean(table, [1])
        # Which row owns an entry is a guess, so rows with sound data get no blame.
        is_credible = self._has_nonfinite | self._is_suspect | (each == 1)
        self.squares.append(ops.where(ops.isfinite(means) | is_credible, means, 0.0))

    def _repeated(self, flags: Tensor, length: Count) -> Tensor:
        """Repeat each row's flag, for a first axis with several entries a row."""
        each = self._entries_a_row(length)
        owners = rows.positions(self._count * each) // each
        return rows.fitted(rows.take(flags, owners), length)

    def _entries_a_row(self, length: Count) -> Count:
        return _at_least_one(length // _at_least_one(self._count))


def _at_least_one(count: Count) -> Count:
    return max(count, 1) if isinstance(count, int) else ops.maximum(count, 1)


def _output_square(x: Tensor) -> Tensor:
    x = ops.cast(x, "float32")
    return rows.mean_square(ops.where(x <= _NEVER, 0.0, x), batches.other_axes(x))


def _moments_by_row(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of each channel within each row."""
    inner = [i for i in batches.other_axes(x) if i != axis % len(x.shape)]
    # Without this shift, a mean of 100,000 would drown a variance of 1 in rounding.
    first = x[tuple(slice(1 if i in inner else None) for i in range(len(x.shape)))]
    shifted = x - first
    means = rows.mean(shifted, inner)
    within = ops.maximum(rows.mean_square(shifted, inner) - means * means, 0.0)
    return means + rows.mean(first, inner), within


def _mean_of(table: Tensor, counts: Tensor) -> Tensor:
    total = rows.sum(ops.where(counts[:, None], table, 0.0), [0])
    return total / ops.maximum(batches.how_many(counts), 1.0)
