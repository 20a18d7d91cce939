"""A summary of a table of any length, in bounded memory."""

import numpy as np

# The sample has at most this many entries, unless the table is very wide.
_ENTRIES = 2**22
_FEWEST_ROWS, _MOST_ROWS = 2**8, 2**16


class TableSample:
    """A uniform sample of a table's rows, and exact figures for each column.

    The sample is the same however the rows are cut into batches. NaN means missing.

    Attributes:
        rows: The number of rows so far.
        missing: Each column's number of missing values.
        lowest, highest: Each column's extremes, or NaN if it has no value.
    """

    def __init__(self, columns: int) -> None:
        self.rows = 0
        self.missing = np.zeros(columns, "int64")
        self.lowest = self.highest = np.full(columns, np.nan)
        self._size = int(np.clip(_ENTRIES // columns, _FEWEST_ROWS, _MOST_ROWS))
        self._rng = np.random.default_rng(0)
        # Each row draws a key, and those with the lowest keys are the sample.
        self._keys: list[np.ndarray] = []
        self._tables: list[np.ndarray] = []
        self._held, self._highest_key = 0, 1.0

    def add(self, table: np.ndarray) -> None:
        if not len(table):
            return
        self.rows += len(table)
        self.missing += np.isnan(table).sum(axis=0)
        self.lowest = np.fmin(self.lowest, np.fmin.reduce(table))
        self.highest = np.fmax(self.highest, np.fmax.reduce(table))

        keys = self._rng.random(len(table))
        if (is_taken := keys <= self._highest_key).any():
            self._keys.append(keys[is_taken])
            self._tables.append(table[is_taken])
            self._held += len(self._keys[-1])
        if self._held > 2 * self._size:
            self._shrink()

    def table(self) -> np.ndarray:
        self._shrink()
        return self._tables[0].astype("float64")

    def _shrink(self) -> None:
        keys, table = np.concatenate(self._keys), np.concatenate(self._tables)
        kept = np.argsort(keys)[: self._size]
        self._keys, self._tables, self._held = [keys[kept]], [table[kept]], len(kept)
        if self._held == self._size:
            self._highest_key = keys[kept[-1]]
