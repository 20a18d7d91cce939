"""Rows that hold strings: as arrays, for a preprocessor, and for a reader."""

from typing import Any

import keras
import numpy as np

_WIDTH = 100


def is_text(array: Any) -> bool:
    """Say whether this is a NumPy array with a string in it."""
    is_possible = isinstance(array, np.ndarray) and array.dtype.kind in "OSU"
    return is_possible and any(isinstance(item, str | bytes) for item in array.flat)


def checked(array: np.ndarray) -> np.ndarray:
    """Return an array of strings as one of objects, which is what backends take."""
    for index, item in np.ndenumerate(array):
        if not isinstance(item, str | bytes):
            raise ValueError(
                "Where `x` holds text, every row must be a string: fill in or drop the "
                f"missing ones. Received: {item!r} in row {index[0]}"
            )
    return array.astype(object)


def as_python(array: Any) -> Any:
    """Return strings as lists of `str`, which is what keras-hub's tokenizers take."""
    return np.frompyfunc(_decoded, 1, 1)(array).tolist() if is_text(array) else array


def row_texts(x: Any) -> np.ndarray:
    """Return the strings of each row of a batch, joined by " | "."""
    arrays = keras.tree.flatten(x)
    columns = [a.reshape(len(a), -1) for a in arrays if is_text(a)]
    table = np.concatenate([np.empty((len(arrays[0]), 0), object), *columns], axis=1)
    return np.array([" | ".join(map(_decoded, row)) for row in table], object)


def one_line(text: str) -> str:
    """Return the start of a text, with nothing in it that a terminal would obey."""
    words = " ".join(text.split())
    shown = "".join(c if c.isprintable() else "\ufffd" for c in words[:_WIDTH])
    return shown + "..." * (len(words) > _WIDTH)


def _decoded(text: str | bytes) -> str:
    return text.decode(errors="replace") if isinstance(text, bytes) else str(text)
