"""The pretrained ALBERT of keras-hub (also known as keras-nlp)."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_clipada._extras import require
from keras_clipada.experiments._errors import InputError
from keras_clipada.experiments.glue._batches import Split
from keras_clipada.experiments.glue._data import Examples
from keras_clipada.experiments.glue._tokens import Tokenizer

_OFFLINE = (
    "A preset that is not a folder is downloaded, so check the network. On Kaggle, "
    "turn on Internet in the notebook's settings. To work offline, give --preset a "
    "folder that holds the model."
)


def keras_hub() -> Any:
    """Import keras-hub, or say how to get one that works with this Keras."""
    try:
        return require("keras_hub")
    except ModuleNotFoundError:
        raise
    except ImportError as error:
        raise InputError(
            f"keras-hub does not import with Keras {keras.__version__} ({error}). "
            "Install versions that go together, from a checkout of keras-clipada: "
            'pip install ".[experiments]"'
        ) from error


def load_tokenizer(preset: str) -> Tokenizer:
    """Return the tokenizer of a preset or a folder."""
    models = keras_hub().models
    return Tokenizer(_from_preset(models.AlbertTokenizer.from_preset, preset).proto)


def tokenize(tokenizer: Tokenizer, examples: Examples, max_length: int) -> Split:
    """Return the examples as token ids."""
    rows = [tokenizer.encode(texts, max_length) for texts in examples.texts]
    return Split(rows, np.array(examples.labels, "int32"), max_length)


def load_preprocessor(preset: str, max_length: int) -> keras.layers.Layer:
    """Return keras-hub's layer from raw text to the ids that `tokenize` gives."""
    models = keras_hub().models
    tokenizer = models.AlbertTokenizer(load_tokenizer(preset).proto)
    return models.AlbertTextClassifierPreprocessor(tokenizer, max_length)


def load_task(preset: str, max_length: int) -> keras.Model:
    """Return the pretrained encoder under a new two-class head without dropout."""
    models = keras_hub().models
    backbone = _from_preset(models.AlbertBackbone.from_preset, preset)
    if max_length > backbone.max_sequence_length:
        raise InputError(
            f"--max-length must be at most {backbone.max_sequence_length} for "
            f"{preset}. Received: {max_length}"
        )
    return models.AlbertTextClassifier(backbone, num_classes=2, dropout=0.0)


def load_classifier(preset: str, max_length: int) -> keras.Model:
    """Return the task as a plain model, since a task's `fit` takes no generator."""
    task = load_task(preset, max_length)
    return keras.Model(task.input, task.output)


def _from_preset(load: Callable[[str], Any], preset: str) -> Any:
    try:
        return load(preset)
    except (OSError, ValueError) as error:
        # Without a network, keras-hub only says that the preset lacks a file.
        advice = "" if Path(preset).exists() else f"\n{_OFFLINE}"
        raise InputError(
            f"Could not load ALBERT from {preset!r}: {error}{advice}"
        ) from error
