"""Drops the entries of a gradient that are not finite, during the backward pass.

A finite loss can have a NaN gradient, as a square root has at 0. Up to the first sum
over rows, which comes in a layer that learns, that NaN is still in its own row.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras

from keras_clipada._backends import ops, rows
from keras_clipada._fit.screening import batches
from keras_clipada._keras import internals, model_calls, model_internals, model_link
from keras_clipada._types import Tensor

# In float16 a NaN may come from an overflow, for which the loss scale must be lowered.
# Up to this scale, which is high enough to train with, it is taken for a fault.
_LOW_SCALE = 256.0


class Mending:
    """Mends the gradient that enters each layer that learns.

    Attributes:
        dropped: For this replica's last step, the number of entries that were dropped,
            and the number of gradients of which no entry was left.
        is_on: At first False where mending would keep the model from being compiled.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self.is_on = not (rows.hooks_prevent_compiling and model.jit_compile)
        self.dropped = keras.Variable(
            "zeros",
            (2,),
            "float32",
            trainable=False,
            aggregation="sum",
            synchronization="on_read",
            name="dropped",
        )
        self._layers: list[keras.Layer] | None = None

    @contextmanager
    def in_step(self, is_wanted: Tensor) -> Iterator[None]:
        if not self.is_on:
            yield
            return
        model = self._model
        if self._layers is None:
            self._layers = _places(model)
            self._is_half = model_internals.computes_in_float16(model)
        may_drop = self._has_low_scale() & is_wanted if self._is_half else is_wanted
        backward = _BackwardPass(is_wanted, may_drop, self._is_half)
        with ExitStack() as hooks:
            for layer in self._layers:
                handler = partial(backward.call, layer is model)
                hooks.enter_context(
                    model_calls.calls_of(layer, handler, rows.uncompiled)
                )
            losses = model_internals.compiled_losses(model)
            if self._is_half and all(loss.dtype != "float16" for loss in losses):
                hooks.enter_context(
                    model_calls.predictions_for_losses(
                        model, backward.for_losses, rows.uncompiled
                    )
                )
            yield
        ops.assign(self.dropped, sum(backward.dropped, ops.cast([0.0, 0.0], "float32")))

    def _has_low_scale(self) -> Tensor:
        outer = self._model.optimizer
        if not isinstance(outer, keras.optimizers.LossScaleOptimizer):
            return ops.cast(True, "bool")
        first = ops.cast(float(outer.initial_scale), "float32")
        scale = ops.read(outer.dynamic_scale) if outer.built else first
        # Our optimizers stop lowering a scale at which their gradient is small.
        if ours := model_link.loss_scale(self._model):
            return (scale <= _LOW_SCALE) | ours.is_low(scale)
        return scale <= _LOW_SCALE


class _BackwardPass:
    """The hooks of one step. They mend only where their count can leave the trace."""

    def __init__(self, is_wanted: Tensor, may_drop: Tensor, is_half: bool) -> None:
        self._is_wanted, self._may_drop, self._is_half = is_wanted, may_drop, is_half
        self._step_trace = self._model_trace = rows.trace()
        self.dropped: list[Tensor] = []

    def call(
        self, is_model: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if is_model:
            self._model_trace = rows.trace()
        result = call(*args, **kwargs)
        if rows.trace() != self._model_trace:
            return result
        return batches.with_gradient_hook(self._mend, result)

    def for_losses(self, predictions: Any) -> Any:
        """Mend what the losses give, before it is cast to float16 and can overflow."""

        def widened(x: Any) -> Any:
            if not batches.numbers([x], "float16"):
                return x
            return model_calls.masked(ops.cast(x, "float32"), model_calls.mask_of(x))

        hook = partial(self._mend, is_from_loss=True)
        return batches.with_gradient_hook(
            hook, batches.map_leaves(widened, predictions)
        )

    def _mend(self, gradient: Tensor, is_from_loss: bool = False) -> Tensor:
        if rows.trace() != self._step_trace:
            return gradient
        if ops.is_concrete(gradient) and ops.peek(ops.isfinite(ops.sum(gradient))):
            return gradient
        if self._is_half and not is_from_loss:
            # An infinity is an overflow, and so is any NaN that comes of it.
            self._may_drop = self._may_drop & ~ops.any(abs(gradient) == float("inf"))
        may_drop = self._is_wanted if is_from_loss else self._may_drop
        is_dropped = ~ops.isfinite(gradient) & may_drop
        count = ops.sum(ops.cast(is_dropped, "int32"))
        is_emptied = (count > 0) & (count == math.prod(keras.ops.shape(gradient)))
        counts = [ops.cast(x, "float32") for x in (count, is_emptied)]
        self.dropped.append(ops.stack(counts))
        zero = ops.cast(0.0, internals.dtype_of(gradient))
        return ops.where(is_dropped, zero, gradient)


def _places(model: keras.Model) -> list[keras.Layer]:
    """Return the model, and each layer that learns and can get a NaN gradient."""
    places: list[keras.Layer] = [model]
    for layer in model_internals.layers(model):
        if nodes := model_internals.nodes(layer):
            places += _before_unsafe_code(nodes)
        elif not model_internals.is_safe(layer):
            places += [x for x in model_internals.parts(layer) if x.trainable_weights]
    return list({id(layer): layer for layer in places}.values())


def _before_unsafe_code(nodes: list[Any]) -> Iterator[keras.Layer]:
    """Follow a functional model's graph backwards, as a NaN gradient would."""
    spoiled: set[int] = set()
    for node in nodes:
        operation = node.operation
        is_reached = not spoiled.isdisjoint(map(id, node.outputs))
        is_reached |= bool(getattr(operation, "activity_regularizer", None))
        if is_reached and getattr(operation, "trainable_weights", None):
            yield operation
            is_reached = False
        if is_reached or not model_internals.is_safe(operation):
            spoiled.update(map(id, node.input_tensors))
