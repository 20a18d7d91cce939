"""Arrays and data sets, as one pass over all rows and as a stream of random batches."""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from keras_clipada import _checks
from keras_clipada._backends.protocols.models import map_batch
from keras_clipada.diagnostics import _text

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

    def as_arrays(self) -> "Batch":
        return _map(lambda value: _narrowed(_to_numpy(value)), self)

    def take(self, rows: Any) -> "Batch":
        return _map(lambda array: _narrowed(array[rows]), self)

    def row_hashes(self) -> list[int]:
        """Return a number for each row, which is the same for equal rows."""
        arrays = [a for a in keras.tree.flatten(tuple(self)) if np.ndim(a)]
        # The bytes of an array of objects are only their addresses.
        arrays = [np.vectorize(hash)(a) if a.dtype == object else a for a in arrays]
        columns = (map(np.ndarray.tobytes, a[:, None]) for a in arrays)
        return list(map(hash, zip(*columns, strict=False)))


class Source(Protocol):
    def __len__(self) -> int:
        """Return the number of batches in `everything`."""

    def everything(self) -> Iterator[Batch]:
        """Yield each row once, in any order."""

    def draws(self) -> Iterator[Batch]:
        """Yield random batches of one size, until there are no new ones."""


def minibatches(
    x: Any, y: Any, batch_size: int | None, seed: int = 0
) -> "Arrays | DataSet":
    """Return the source of batches for a user's arguments. It keeps their order."""
    x = _with_text_arrays(x)
    if all(hasattr(leaf, "shape") for leaf in keras.tree.flatten(x)):
        size = _DEFAULT_BATCH_SIZE if batch_size is None else batch_size
        return Arrays(Batch(x, y), _checks.integer("batch_size", size, 1), seed)
    if y is not None:
        raise ValueError(
            "With `y`, `x` must be an array, a list of strings, or several of these; a "
            f"data set brings its own targets. Received: x of type {type(x).__name__}"
        )
    source = DataSet(x)
    if batch_size is not None and batch_size != source.batch_size:
        expected = f"left out, or {source.batch_size} like the data set's own batches"
        raise _checks.rejected("batch_size", expected, batch_size)
    return source


def _map(function: Any, batch: Batch) -> Batch:
    return Batch(*map_batch(function, tuple(batch)))


def _with_text_arrays(x: Any) -> Any:
    """Turn each list of strings into one array, as a keras-hub task's `fit` does."""

    def convert(part: Any) -> Any:
        leaves = keras.tree.flatten(part) if isinstance(part, list) else []
        has_text = any(isinstance(leaf, str | bytes) for leaf in leaves)
        return np.array(part, object) if has_text else None

    return keras.tree.traverse(convert, x)


def _to_numpy(value: Any) -> np.ndarray:
    is_tensor = keras.ops.is_tensor(value)
    array = keras.ops.convert_to_numpy(value) if is_tensor else np.asarray(value)
    return _text.checked(array) if _text.is_text(array) else array


def _narrowed(array: np.ndarray) -> np.ndarray:
    return array.astype(keras.config.floatx()) if array.dtype == "float64" else array


def _as_arrays(y: Any, rows: int) -> Any:
    """Turn lists of numbers into arrays, but not a list with one for each output."""
    if isinstance(y, dict):
        return {name: _as_arrays(part, rows) for name, part in y.items()}
    if not isinstance(y, list | tuple) or not y:
        return y
    has_a_row_each = len(y) == rows and all(map(np.isscalar, keras.tree.flatten(y)))
    if not (has_a_row_each or np.isscalar(y[0])):
        return type(y)(_as_arrays(part, rows) for part in y)
    try:
        return np.asarray(y)
    except ValueError as error:
        raise ValueError(f"The rows of `y` must have one shape: {error}") from error


class Arrays:
    """Batches from arrays. No batch has a row twice, and none is drawn twice."""

    def __init__(self, data: Batch, batch_size: int, seed: int) -> None:
        self._data = _map(_to_numpy, data._replace(y=_as_arrays(data.y, data.size)))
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

    def as_in_fit(self) -> Iterator[tuple[np.ndarray, Batch]]:
        """Yield an epoch's batches, each after its rows' positions in `everything`."""
        order = self._rng.permutation(self._rows)
        for start in range(0, self._rows, self.batch_size):
            rows = order[start : start + self.batch_size]
            yield rows, self._data.take(rows)

    def draws(self) -> Iterator[Batch]:
        # Past 16, there are more ways to choose than can ever be measured.
        ways = math.comb(
            self._rows, min(self.batch_size, self._rows - self.batch_size, 16)
        )
        seen: set[int] = set()
        while len(seen) < ways:
            rows = self._rng.choice(self._rows, self.batch_size, replace=False)
            if (key := hash(np.sort(rows).tobytes())) not in seen:
                seen.add(key)
                yield self._data.take(rows)


class DataSet:
    """A data set's own batches. Draws end when a pass brings no new batch."""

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
        self._is_indexed = isinstance(data, keras.utils.PyDataset)
        self._sizes = collections.Counter[int]()
        if self._is_indexed:
            data.on_epoch_begin()
        elif isinstance(data, Iterator):
            self._check_starts_again()

    def __len__(self) -> int:
        return self._length

    @property
    def batch_size(self) -> int:
        """The most common size of a batch. Finding it takes one whole pass."""
        sizes = self._sizes or collections.Counter(b.size for b in self.everything())
        return max(sizes, key=lambda size: (sizes[size], size))

    def check_noisy(self) -> None:
        if self._length < 2:
            raise ValueError(
                f"`x` must have at least 2 batches. Received: {self._length}"
            )

    def _check_starts_again(self) -> None:
        """Refuse an iterator that works only once. Some loaders restart themselves."""
        next(iter(self._data), None)
        if sum(1 for _ in itertools.islice(self._data, len(self))) < len(self):
            raise ValueError(
                "`x` is read several times, and an iterator only works once. Pass the "
                "data set itself, and not `iter` of it. "
                f"Received: {type(self._data).__name__}"
            )

    def changes(self) -> bool:
        """Say whether two passes start with different rows."""
        first, second = (next(self.everything()).row_hashes() for _ in range(2))
        return first != second

    def everything(self) -> Iterator[Batch]:
        data, sizes = self._data, collections.Counter[int]()
        items = map(data.__getitem__, itertools.count()) if self._is_indexed else data
        # A data set that repeats for ever can still have the length of an epoch.
        for item in itertools.islice(items, len(self)):
            parts = tuple(item) if isinstance(item, list) else item
            batch = Batch(*keras.utils.unpack_x_y_sample_weight(parts))
            sizes[batch.size] += 1
            yield batch.as_arrays()
        if not sizes:
            raise ValueError(
                "`x` is read several times, so each pass over it must start again. "
                f"Received: a pass with none of its {len(self)} batches"
            )
        self._sizes = sizes

    def as_in_fit(self) -> Iterator[tuple[np.ndarray, Batch]]:
        first = 0
        for batch in self.everything():
            yield first + np.arange(batch.size), batch
            first += batch.size

    def draws(self) -> Iterator[Batch]:
        size, earlier = self.batch_size, set[int]()
        while True:
            # Equal batches within one pass are different rows that look alike.
            new = set()
            for batch in (b for b in self.everything() if b.size == size):
                if (key := hash(tuple(sorted(batch.row_hashes())))) not in earlier:
                    new.add(key)
                    yield batch
            if not new:
                return
            earlier |= new
            if self._is_indexed:
                self._data.on_epoch_end()
                self._data.on_epoch_begin()
