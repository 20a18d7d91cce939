"""Finds the rows whose class label no output stands for, by a mark in their loss."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_clipada._keras import model_internals, spying
from keras_clipada._screening import labels


def marking_bad_labels(model: keras.Model) -> AbstractContextManager[None]:
    """Have each sparse cross-entropy give a mark in place of such a label's loss."""
    return spying.losses_through(model, _marking)


def has_mark(model: keras.Model, losses: np.ndarray) -> np.ndarray:
    can_mark = any(map(labels.is_sparse, model_internals.compiled_losses(model)))
    return (losses < labels.STILL_MARKED) & can_mark


def _marking(loss: keras.losses.Loss, *arguments: Any) -> Any:
    if labels.is_sparse(loss):
        loss = spying.twin(loss, call=partial(labels.marked, loss, loss.call))
    return loss(*arguments)
