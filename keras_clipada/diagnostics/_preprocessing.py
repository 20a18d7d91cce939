"""A user's batches as the model gets them in `fit`.

A keras-hub task tokenizes or rescales them first, and not when it is called.
"""

from collections.abc import Iterator
from functools import partial

import keras
import numpy as np

from keras_clipada._backends.protocols.models import map_batch
from keras_clipada.diagnostics._minibatches import Arrays, Batch, DataSet
from keras_clipada.diagnostics._text import as_python


def preprocessed(model: keras.Model, batch: Batch) -> Batch:
    if getattr(model, "preprocessor", None) is None or not hasattr(
        model, "preprocess_samples"
    ):
        return batch
    parts = model.preprocess_samples(*map_batch(as_python, tuple(batch)))
    return Batch(*keras.utils.unpack_x_y_sample_weight(parts)).as_arrays()


class Preprocessed:
    """A source of batches, each preprocessed as it is read."""

    def __init__(self, model: keras.Model, raw: Arrays | DataSet) -> None:
        self._raw, self._prepare = raw, partial(preprocessed, model)

    def __len__(self) -> int:
        return len(self._raw)

    def everything(self) -> Iterator[Batch]:
        return map(self._prepare, self._raw.everything())

    def draws(self) -> Iterator[Batch]:
        return map(self._prepare, self._raw.draws())

    def as_in_fit(self) -> Iterator[tuple[np.ndarray, Batch]]:
        return ((rows, self._prepare(batch)) for rows, batch in self._raw.as_in_fit())
