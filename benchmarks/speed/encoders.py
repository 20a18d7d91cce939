"""ALBERT Base and BERT Base with random weights, and rows for them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np


def backbone(name: str) -> Callable[[], keras.Model]:
    """Import keras-hub, and return a function that makes "albert" or "bert"."""
    from keras_hub import models

    if name == "albert":
        return partial(models.AlbertBackbone, 30_000, 12, 12, 128, 768, 3072)
    return partial(models.BertBackbone, 30_522, 12, 12, 768, 3072)


def plain_bert(blocks: int = 12, width: int = 768) -> keras.Model:
    """Return BERT Base from Keras' own layers, with no table of positions."""
    layers, heads = keras.layers, width // 64

    def joined(x: Any, branch: Any) -> Any:
        return layers.LayerNormalization()(x + layers.Dropout(0.1)(branch))

    ids = keras.Input((None,), dtype="int32")
    x = layers.LayerNormalization()(layers.Embedding(30_522, width)(ids))
    for _ in range(blocks):
        x = joined(x, layers.MultiHeadAttention(heads, 64, dropout=0.1)(x, x))
        x = joined(x, layers.Dense(width)(layers.Dense(4 * width, "gelu")(x)))
    return keras.Model(ids, layers.Dense(2)(layers.Dense(width, "tanh")(x[:, 0])))


def classifier(body: keras.Model) -> keras.Model:
    return keras.Model(body.input, keras.layers.Dense(2)(body.output["pooled_output"]))


def token_rows(rows: int, tokens: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return random inputs without padding, and their labels."""
    ids = np.random.default_rng(0).integers(30_000, size=(rows, tokens), dtype="int32")
    x = {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": 0 * ids + 1}
    return x, np.arange(rows) % 2
