"""Statistics for a `BatchNormalization` that has not trained yet.

Its own are 0 and 1, with which a column in large units would drown every other.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np

from keras_clipada._backends import rows
from keras_clipada._fit.screening.batches import as_tensors
from keras_clipada._fit.screening.suspects import suspects
from keras_clipada._keras import model_internals, patching
from keras_clipada.diagnostics._preprocessing import Preprocessed

_ROWS = 1024
# Rows that `ClipRows` suspects at this factor would widen the statistics, and hide.
_FACTOR = 20.0


def assign_missing_statistics(model: keras.Model, source: Preprocessed) -> None:
    """Set each untrained layer's statistics from a sample of the ordinary rows."""
    moments = list(map(_RunningMoments, filter(_is_new, model_internals.layers(model))))
    if not moments:
        return
    seen = 0
    for _, batch in source.as_in_fit():
        x, count = as_tensors(batch.take(slice(_ROWS - seen)).as_tensors().x)
        is_ordinary = ~keras.ops.convert_to_numpy(suspects(x, count, _FACTOR).rows)
        with ExitStack() as hooks:
            for each in moments:
                add = each.adding(is_ordinary)
                hooks.enter_context(patching.intercepted(each.layer, "call", add))
            model_internals.predict(model, x)
        if (seen := seen + count) >= _ROWS:
            return


def _is_new(layer: keras.Layer) -> bool:
    # A frozen one uses its statistics in training too, whatever they are.
    return (
        isinstance(layer, keras.layers.BatchNormalization)
        and layer.trainable
        and layer.built
        and not layer.moving_mean.numpy().any()
        and bool((layer.moving_variance.numpy() == 1).all())
    )


class _RunningMoments:
    """Sets a layer's mean and variance to those of all its inputs so far."""

    def __init__(self, layer: keras.layers.BatchNormalization) -> None:
        self.layer = layer
        self._count = 0
        self._mean, self._spread = np.zeros((2, *layer.moving_mean.shape))

    def adding(self, is_ordinary: np.ndarray) -> Callable[..., Any]:
        """Return a stand-in for the layer's `call` on a batch with these rows."""
        trace = rows.trace()

        def add(call: Callable[..., Any], inputs: Any, **options: Any) -> Any:
            # In the body of a compiled loop, there are no numbers to read.
            if rows.trace() == trace:
                x = keras.ops.convert_to_numpy(inputs).astype(float)
                self._add(x[is_ordinary] if len(x) == len(is_ordinary) else x)
            return call(inputs, **options)

        return add

    def _add(self, x: np.ndarray) -> None:
        table = np.moveaxis(x, self.layer.axis, -1).reshape(-1, len(self._mean))
        table = table[np.isfinite(table).all(axis=1)]
        if not len(table):
            return
        self._count += len(table)
        offsets = table - self._mean
        self._mean = self._mean + offsets.sum(axis=0) / self._count
        self._spread = self._spread + (offsets * (table - self._mean)).sum(axis=0)
        self.layer.moving_mean.assign(self._mean)
        # A channel that has had one value so far tells nothing of its scale.
        variance = np.where(
            self._spread > 1e-12 * self._count * self._mean**2,
            self._spread,
            self._count,
        )
        self.layer.moving_variance.assign(variance / self._count)
