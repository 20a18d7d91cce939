"""Batches of token ids in a few fixed shapes, so that XLA compiles a few times."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_clipada._extras import require
from keras_clipada.experiments.glue._tokens import Encoded

_LENGTHS = (8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384)

Batch = tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Split:
    """Tokenized rows and their labels."""

    rows: list[Encoded]
    labels: np.ndarray
    max_length: int

    def batches(
        self,
        size: int,
        rng: np.random.Generator | None = None,
        by_length: bool = True,
        devices: int = 1,
    ) -> list[Batch]:
        """Return every row once, as inputs, labels and sample weights.

        `rng` shuffles. `by_length` puts rows of like length together, which halves
        the padding. Every batch is filled up to a multiple of `devices` with rows of
        weight 0; the other weights make Keras' loss the mean over the real rows.
        """
        order = rng.permutation(len(self.rows)) if rng else np.arange(len(self.rows))
        if by_length:
            widths = [self._width(len(self.rows[i].ids)) for i in order]
            order = order[np.argsort(widths, kind="stable")]
        starts = np.arange(0, len(order), size)
        height = -(-size // devices) * devices
        return [
            self._batch(order[start : start + size], height)
            for start in (rng.permutation(starts) if rng else starts)
        ]

    def _width(self, length: int) -> int:
        return min([n for n in _LENGTHS if n >= length] + [self.max_length])

    def _batch(self, chosen: np.ndarray, height: int) -> Batch:
        filled = np.resize(chosen, height)
        rows = [self.rows[i] for i in filled]
        lengths = np.array([[len(row.ids)] for row in rows])
        width = self._width(lengths.max())
        position = np.arange(width)
        mask = position < lengths
        token_ids = np.zeros((height, width), "int32")
        token_ids[mask] = np.concatenate([row.ids for row in rows])
        is_second = mask & (position >= [[row.first_length] for row in rows])
        inputs = {
            "token_ids": token_ids,
            "segment_ids": is_second.astype("int32"),
            "padding_mask": mask.astype("int32"),
        }
        weights = (np.arange(height) < len(chosen)) * height / len(chosen)
        return inputs, self.labels[filled], weights.astype("float32")


def stream(batches: list[Batch]) -> Any:
    """Return batches of several widths in a form that `fit` takes."""

    def generate() -> Iterator[Batch]:
        yield from batches

    if keras.backend.backend() != "tensorflow":
        return generate()
    # Keras would take the width of the first two batches for that of all.
    tf = require("tensorflow", "tensorflow")
    signature = keras.tree.map_structure(
        lambda a: tf.TensorSpec((len(a), None)[: a.ndim], a.dtype), batches[0]
    )
    return tf.data.Dataset.from_generator(generate, output_signature=signature)
