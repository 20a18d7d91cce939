"""Finds suspects: the rows that hold a number which is out of place in its column.

A suspect is touched only if its activations or its loss are wild as well, so a long
tail under a logarithm does no harm. And only suspects are ever called wild, so a rare
class or a sparse amount does no harm either.
"""

from typing import Any, NamedTuple

from keras_clipada._backends import ops, rows
from keras_clipada._backends.protocols.rows import Count
from keras_clipada._fit.screening import batches
from keras_clipada._types import Tensor

# The quartiles are taken over this many rows of the batch.
_SAMPLE = 64
# A column needs this many entries other than 0. A 0 is never out of place.
_FEWEST = 4
# The fences stand `factor` times this beyond the quartiles, in widths of the column.
_FENCE = 0.25
# The width of a column that is mostly 0, or mostly one value, in sizes of its entries.
_SPARSE_WIDTH = 20
_MOST_SKEW = 10.0
# An entry is far out if it lies this many times as far away as the fence.
_FAR = 4
_PLACEHOLDERS = (-99, -999, -9999, -99999, -999999)


class Suspects(NamedTuple):
    """What the features or the targets of a batch show, without the model.

    Attributes:
        rows: Says of each row whether it is a suspect.
        far: Whether each row is far beyond a fence.
        placeholders: Whether each row holds a number such as -999.
        skew: The largest ratio between the quartiles of a positive column.
        tables: The columns that were looked at. They are finite.
    """

    rows: Tensor
    far: Tensor
    placeholders: Tensor
    skew: Tensor
    tables: list[Tensor]


def suspects(nest: Any, count: Count, factor: float) -> Suspects:
    tables = [as_table(x, count) for x in batches.numbers(nest, "float", "int")]
    each = [_in_table(table, count, factor) for table in tables]
    skew = ops.max(ops.stack([ops.cast(1.0, "float32"), *(s.skew for s in each)]))
    return Suspects(
        rows=batches.in_any([s.rows for s in each], count),
        far=batches.in_any([s.far for s in each], count),
        placeholders=batches.in_any([s.placeholders for s in each], count),
        skew=ops.minimum(skew, _MOST_SKEW),
        tables=tables,
    )


def as_table(x: Tensor, count: Count) -> Tensor:
    """Return a row of numbers for each row. An image gives each channel's range."""
    x = _finite(ops.cast(x, "float32"))
    if len(x.shape) > 2:
        inner = batches.other_axes(x)[:-1]
        x = _finite(ops.concatenate([rows.max(x, inner), -rows.max(-x, inner)]))
    return rows.fitted(x if len(x.shape) == 2 else x[:, None], count)


def _finite(x: Tensor) -> Tensor:
    return ops.where(ops.isfinite(x), x, 0.0)


def _in_table(table: Tensor, count: Count, factor: float) -> Suspects:
    places = rows.positions(_SAMPLE)
    spaced = ops.maximum(places * count // _SAMPLE, places)
    sample = rows.take(rows.with_row(table, 0), ops.minimum(spaced, count))
    filled = rows.sum(ops.cast(sample != 0, "int32"), [0])
    high, low = _quartile(sample, filled), -_quartile(-sample, filled)

    is_dense = 2 * filled >= ops.sum(ops.cast(places < count, "int32"))
    size = ops.maximum(ops.maximum(high, -low), 1.0)
    width = ops.where(is_dense & (high > low), high - low, _SPARSE_WIDTH * size)
    beyond = ops.maximum(table - high, low - table) / (_FENCE * factor * width)
    beyond = rows.max(ops.where((table != 0) & (filled >= _FEWEST), beyond, 0.0), [1])
    placeholders = batches.any_in_row(batches.is_among(table, _PLACEHOLDERS))
    skew = ops.max(ops.where((low > 0) & (filled > 0), high / low, 1.0))
    is_suspect = (beyond > 1) | placeholders
    return Suspects(is_suspect, beyond > _FAR, placeholders, skew, [table])


def _quartile(sample: Tensor, filled: Tensor) -> Tensor:
    """Return the upper quartile of each column's entries other than 0."""
    ranks = _SAMPLE // 4 + 1
    top = rows.largest(ops.where(sample != 0, sample, -float("inf")), ranks)
    is_it = rows.positions(ranks)[:, None] == filled // 4
    return rows.sum(ops.where(is_it, top, 0.0), [0])
