"""keras-hub's ALBERT Base and BERT Base with random weights, and rows for them."""

from collections.abc import Callable
from functools import partial

import keras
import numpy as np


def backbone(name: str) -> Callable[[], keras.Model]:
    """Import keras-hub, and return a function that makes "albert" or "bert"."""
    from keras_hub import models

    if name == "albert":
        return partial(models.AlbertBackbone, 30_000, 12, 12, 128, 768, 3072)
    return partial(models.BertBackbone, 30_522, 12, 12, 768, 3072)


def classifier(body: keras.Model) -> keras.Model:
    return keras.Model(body.input, keras.layers.Dense(2)(body.output["pooled_output"]))


def token_rows(rows: int, tokens: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return random inputs without padding, and their labels."""
    ids = np.random.default_rng(0).integers(30_000, size=(rows, tokens), dtype="int32")
    x = {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": 0 * ids + 1}
    return x, np.arange(rows) % 2
