"""The rows that hold a number which is out of place in its column.

This says only where to look. A row is not touched unless the model's response to it
is wild as well, so a long tail under a logarithm does no harm. And a wild response
alone is not enough, so a rare class or a sparse amount does none either.
"""

from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from keras_clipada._backends import ops, rows
from keras_clipada._backends.protocols.rows import Count
from keras_clipada._screening import batches
from keras_clipada._types import Tensor

# The quartiles are those of so many rows of the batch.
_SAMPLE = 64
# They need so many entries other than 0, which is in place anywhere.
_FEWEST = 4
# The fences stand `factor` times this beyond the quartiles, in widths of the column.
_FENCE = 0.25
# The width of a column that is mostly 0, or mostly one value, in sizes of its entries.
_SPARSE_WIDTH = 20
_MOST_SKEW = 10.0
_PLACEHOLDERS = (-99, -999, -9999, -99999, -999999)


class Suspects(NamedTuple):
    """What the numbers of a batch show by themselves.

    Attributes:
        rows: Says of each row whether it is a suspect.
        placeholders: And whether it holds a number such as -999.
        skew: The largest ratio between the quartiles of a positive column.
    """

    rows: Tensor
    placeholders: Tensor
    skew: Tensor


def suspects(nest: Any, count: Count, factor: float) -> Suspects:
    tables = map(_as_table, batches.numbers(nest, "float", "int"))
    each = [_in_table(table, count, factor) for table in tables]
    skew = ops.max(ops.stack([ops.cast(1.0, "float32"), *(s.skew for s in each)]))
    return Suspects(
        rows=batches.in_any([s.rows for s in each], count),
        placeholders=batches.in_any([s.placeholders for s in each], count),
        skew=ops.minimum(skew, _MOST_SKEW),
    )


def _as_table(x: Tensor) -> Tensor:
    """An image or a sequence becomes the highest and lowest value of each channel."""
    x = ops.cast(x, "float32")
    x = ops.where(ops.isfinite(x), x, 0.0)
    if len(x.shape) <= 2:
        return x if len(x.shape) == 2 else x[:, None]
    inner = batches.other_axes(x)[:-1]
    return ops.concatenate([rows.max(x, inner), -rows.max(-x, inner)])


def _in_table(table: Tensor, count: Count, factor: float) -> Suspects:
    places = rows.positions(_SAMPLE)
    spaced = ops.maximum(places * count // _SAMPLE, places)
    sample = rows.take(rows.with_zero_row(table), ops.minimum(spaced, count))
    filled = rows.sum(ops.cast(sample != 0, "int32"), [0])
    high, low = _quartile(sample, filled), -_quartile(-sample, filled)

    is_dense = 2 * filled >= ops.sum(ops.cast(places < count, "int32"))
    size = ops.maximum(ops.maximum(high, -low), 1.0)
    width = ops.where(is_dense & (high > low), high - low, _SPARSE_WIDTH * size)
    reach = _FENCE * factor * width
    is_beyond = (table > high + reach) | (table < low - reach)
    odd = batches.any_in_row(is_beyond & (table != 0) & (filled >= _FEWEST))
    placeholders = batches.any_in_row(reduce(or_, (table == p for p in _PLACEHOLDERS)))
    skew = ops.max(ops.where((low > 0) & (filled > 0), high / low, 1.0))
    return Suspects(odd | placeholders, placeholders, skew)


def _quartile(sample: Tensor, filled: Tensor) -> Tensor:
    """Return the upper one of each column's entries other than 0."""
    ranks = _SAMPLE // 4 + 1
    top = rows.largest(ops.where(sample != 0, sample, -float("inf")), ranks)
    is_it = rows.positions(ranks)[:, None] == filled // 4
    return rows.sum(ops.where(is_it, top, 0.0), [0])
