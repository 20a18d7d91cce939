"""Finds the first layer or operation that makes a row's numbers not finite."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_clipada._backends import ops
from keras_clipada._fit.causes import cause, in_layers
from keras_clipada._fit.causes.calls import Call, following
from keras_clipada._fit.causes.cause import Cause
from keras_clipada._fit.causes.in_layers import Place, Sighting
from keras_clipada._fit.screening import batches
from keras_clipada._keras import internals, model_internals, patching


class ForwardSearch:
    """Watches one pass of a batch of `count` rows through the model."""

    def __init__(self, model: keras.Model, batch: Any, count: int) -> None:
        self._model, self._count = model, count
        self._sightings: list[Sighting] = []
        self._is_half = model_internals.computes_in_float16(model)
        self._largest = 0.0
        self._note_sizes(keras.utils.unpack_x_y_sample_weight(batch)[0])

    @contextmanager
    def watching(self) -> Iterator[None]:
        with following(self._model, self._call), ExitStack() as hooks:
            for layer in model_internals.layers(self._model):
                handler = partial(self._add_loss, layer)
                hooks.enter_context(patching.intercepted(layer, "add_loss", handler))
            yield

    def first_cause(self, failing: np.ndarray) -> Cause | None:
        """Pass over what sound rows have too, as the infinities of a mask."""
        for sighting in self._sightings:
            if sighting.rows is None:
                is_sound = sighting.may_be_mask or not failing.all()
            else:
                is_sound = bool((sighting.rows & ~failing).any())
            if not is_sound:
                return in_layers.describe(sighting)
        return None

    def _call(self, call: Call) -> Any:
        self._look(call, "input", call.inputs)
        result = call.run(*call.args, **call.kwargs)
        self._look(call, "output", result)
        self._note_sizes(result)
        return result

    def _add_loss(self, layer: keras.Layer, add: Any, /, loss: Any) -> None:
        self._look(Call(layer, None, add, (), {}), "added loss", loss)
        add(loss)

    def _note_sizes(self, nest: Any) -> None:
        """Follow the largest number so far, which a cast to float16 would lose."""
        wide = batches.numbers(nest, "float32", "float64", "int")
        for x in filter(cause.is_readable, wide if self._is_half else []):
            self._largest = max(self._largest, float(cause.as_array(ops.max(abs(x)))))

    def _look(self, call: Call, place: Place, nest: Any) -> None:
        for x in filter(cause.is_readable, keras.tree.flatten(nest)):
            if "float" not in internals.dtype_of(x):
                continue
            size = cause.as_array(ops.sum_of_squares(ops.cast(x, "float32")))
            if size < cause.HUGE**2:
                continue
            array = cause.as_array(x)
            if (is_bad := in_layers.bad_entries(array)).any():
                rows = cause.by_row(is_bad, self._count)
                may_be_mask = place != "added loss" and bool((array[is_bad] < 0).all())
                sighting = Sighting(call, place, x, rows, may_be_mask, self._largest)
                self._sightings.append(sighting)
