"""Arrays and data sets, as one pass over all rows and as a stream of random batches."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from keras_clipada import _checks
from keras_clipada._backends.model_protocol import map_batch

_DEFAULT_BATCH_SIZE = 32


class Batch(NamedTuple):
    x: Any
    y: Any
    sample_weight: Any = None

    @property
    def size(self) -> int:
        return len(keras.tree.flatten(self.x)[0])

    def as_tensors(self) -> "Batch":
        return _map(keras.ops.convert_to_tensor, self)

    def take(self, rows: Any) -> "Batch":
        return _map(lambda array: _narrowed(array[rows]), self)

    def content(self) -> list[bytes]:
        return [a.tobytes() for a in keras.tree.flatten(self.x)]


class Source(Protocol):
    batch_size: int

    def __len__(self) -> int:
        """Return the number of batches in `everything`."""

    def everything(self) -> Iterator[Batch]:
        """Yield each row once, in any order."""

    def draws(self) -> Iterator[Batch]:
        """Yield random batches of `batch_size` rows."""


def minibatches(
    x: Any, y: Any, batch_size: int | None, seed: int = 0
) -> "Arrays | DataSet":
    """Return the source of batches for a user's arguments. It keeps their order."""
    if all(hasattr(leaf, "shape") for leaf in keras.tree.flatten(x)):
        size = _DEFAULT_BATCH_SIZE if batch_size is None else batch_size
        return Arrays(Batch(x, y), _checks.integer("batch_size", size, 1), seed)
    if y is not None:
        raise ValueError(
            "With `y`, `x` must be an array, or a list or dict of arrays; a data set "
            f"brings its own targets. Received: x of type {type(x).__name__}"
        )
    source = DataSet(x)
    if batch_size not in (None, source.batch_size):
        expected = f"left out, or {source.batch_size} like the data set's own batches"
        raise _checks.rejected("batch_size", expected, batch_size)
    return source


def _map(function: Any, batch: Batch) -> Batch:
    return Batch(*map_batch(function, tuple(batch)))


def _to_numpy(value: Any) -> np.ndarray:
    is_tensor = keras.ops.is_tensor(value)
    return keras.ops.convert_to_numpy(value) if is_tensor else np.asarray(value)


def _narrowed(array: np.ndarray) -> np.ndarray:
    return array.astype(keras.config.floatx()) if array.dtype == "float64" else array


class Arrays:
    """Each batch is drawn afresh, with no row twice."""

    def __init__(self, data: Batch, batch_size: int, seed: int) -> None:
        y = data.y
        if isinstance(y, list) and y and np.isscalar(y[0]):
            data = data._replace(y=np.asarray(y))
        self._data = _map(_to_numpy, data)
        lengths = {
            len(a) for a in keras.tree.flatten(tuple(self._data)) if a is not None
        }
        if len(lengths) != 1:
            raise ValueError(
                "All arrays in `x` and `y` must have the same number of rows. "
                f"Received: {sorted(lengths)}"
            )
        self._rows = lengths.pop()
        if not self._rows:
            raise ValueError("`x` must have at least one row. Received: 0 rows")
        self.batch_size = batch_size
        self._rng = np.random.default_rng(seed)

    def __len__(self) -> int:
        return -(-self._rows // self.batch_size)

    def check_noisy(self) -> None:
        if self.batch_size >= self._rows:
            expected = f"below the number of rows, {self._rows}, or there is no noise"
            raise _checks.rejected("batch_size", expected, self.batch_size)

    def everything(self) -> Iterator[Batch]:
        for start in range(0, self._rows, self.batch_size):
            yield self._data.take(slice(start, start + self.batch_size))

    def draws(self) -> Iterator[Batch]:
        while True:
            yield self._data.take(
                self._rng.choice(self._rows, self.batch_size, replace=False)
            )


class DataSet:
    """The batches are the data set's own. They end when a pass repeats the last."""

    def __init__(self, data: Any) -> None:
        try:
            self._length = len(data)
        except TypeError as error:
            raise ValueError(
                "`x` must be arrays, or a data set of batches whose length is known "
                f"and finite. Received: {type(data).__name__} ({error})"
            ) from error
        if not self._length:
            raise ValueError("`x` must have at least one batch. Received: 0 batches")
        self._data = data
        self._first = next(self.everything())
        self.batch_size = self._first.size

    def __len__(self) -> int:
        return self._length

    def check_noisy(self) -> None:
        if self._length < 2:
            raise ValueError(
                f"`x` must have at least 2 batches. Received: {self._length}"
            )

    def changes(self) -> bool:
        """Say whether a new pass starts with other rows than the first did."""
        return next(self.everything()).content() != self._first.content()

    def everything(self) -> Iterator[Batch]:
        data = self._data
        is_indexed = isinstance(data, keras.utils.PyDataset)
        for item in map(data.__getitem__, range(len(self))) if is_indexed else data:
            parts = tuple(item) if isinstance(item, list) else item
            batch = Batch(*keras.utils.unpack_x_y_sample_weight(parts))
            yield _map(lambda value: _narrowed(_to_numpy(value)), batch)

    def draws(self) -> Iterator[Batch]:
        previous = None
        while True:
            batches = (b for b in self.everything() if b.size == self.batch_size)
            opening = list(itertools.islice(batches, 3))
            content = [batch.content() for batch in opening]
            if content == previous:
                return
            previous = content
            yield from itertools.chain(opening, batches)
            if isinstance(self._data, keras.utils.PyDataset):
                self._data.on_epoch_end()
