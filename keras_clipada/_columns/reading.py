"""Reads the data of `adapt` as NumPy batches, a piece at a time."""

import math
from collections.abc import Iterable, Iterator
from numbers import Number
from typing import Any

import keras
import numpy as np

# An array is read in pieces of about this many entries.
_PIECE = 2**20
# What `tf.data` gives as the length of a data set that repeats for ever.
_ENDLESS = -1


def column_names(data: Any) -> list[str] | None:
    return list(map(repr, data.columns)) if hasattr(data, "columns") else None


def batches(data: Any, dtype: str, has_one_column: bool) -> Iterator[np.ndarray]:
    """Yield arrays whose first axis is the rows.

    In a stream, a vector is one row, unless the layer is known to have one column.
    """
    if isinstance(data, list | tuple) and _holds_numbers(data):
        data = _as_array(data, dtype)
    if hasattr(data, "shape"):
        yield from _pieces(data, dtype)
        return
    if hasattr(data, "element_spec"):
        shape = _inputs(data.element_spec).shape
        has_one_column = has_one_column or shape.as_list() == [None]
    for element in _elements(data):
        x = _as_array(_inputs(element), dtype)
        yield x[None] if x.ndim == 0 or (x.ndim == 1 and not has_one_column) else x


def _holds_numbers(x: Any) -> bool:
    while isinstance(x, list | tuple) and x:
        x = x[0]
    return x is None or isinstance(x, Number | str)


def _pieces(data: Any, dtype: str) -> Iterator[np.ndarray]:
    if not len(data.shape):
        raise ValueError(f"`data` must have an axis of rows. Received: {data!r}")
    step = max(_PIECE // max(math.prod(data.shape[1:]), 1), 1)
    for start in range(0, data.shape[0], step):
        yield _as_array(getattr(data, "iloc", data)[start : start + step], dtype)


def _elements(data: Any) -> Iterable[Any]:
    if isinstance(data, keras.utils.PyDataset):
        if data.num_batches is not None:
            return (data[i] for i in range(data.num_batches))
    elif isinstance(data, dict | str | bytes) or not isinstance(data, Iterable):
        raise TypeError(
            "`data` must be an array, a data frame, or a data set or another iterable "
            f"of batches. Received: a {type(data).__name__}"
        )
    elif not hasattr(data, "cardinality") or data.cardinality() != _ENDLESS:
        return data
    raise ValueError(
        "`adapt` reads all of `data`, so that must end. Give it the data set before "
        f"`repeat`, or a part of it. Received: an endless {type(data).__name__}"
    )


def _inputs(element: Any) -> Any:
    """Return the `x` of `(x, y)` or `(x, y, sample_weight)`."""
    x = element[0] if isinstance(element, list | tuple) else element
    if isinstance(x, dict | list | tuple):
        raise TypeError(
            "The inputs of each batch must be one array. Adapt a layer for each input. "
            f"Received: a {type(x).__name__}"
        )
    return x


def _as_array(x: Any, dtype: str) -> np.ndarray:
    if hasattr(x, "columns"):
        columns = [_column(name, column, dtype) for name, column in x.items()]
        return np.stack(columns, axis=1) if columns else np.empty(x.shape, dtype)
    if hasattr(x, "iloc"):
        return _column(x.name, x, dtype)
    x = keras.ops.convert_to_numpy(x) if keras.ops.is_tensor(x) else x
    try:
        # The layer would take a number beyond the type's range for an infinity too.
        with np.errstate(over="ignore"):
            return np.asarray(x, dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`data` must hold only numbers. Received: {error}") from error


def _column(name: Any, column: Any, dtype: str) -> np.ndarray:
    # A date would pass as a count of nanoseconds, which `fit` refuses.
    if column.dtype.kind not in "Mm":
        try:
            return _as_array(column.to_numpy("float64", na_value=np.nan), dtype)
        except (TypeError, ValueError):
            pass
    raise ValueError(
        "`data` must hold only numbers. Encode the other columns, as with "
        f"`pandas.get_dummies`. Received: the column {name!r}, of type {column.dtype}"
    )
