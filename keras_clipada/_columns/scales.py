"""Each column's centre, spread and usual range, and the placeholder it seems to have.

A real tail thins out gradually, however long it is. Wild values lie beyond a jump. So
the usual range is found by walking outwards, and ends at the first jump.

In a table here, NaN means missing.
"""

from typing import NamedTuple

import numpy as np

from keras_clipada._columns.sample import TableSample

# A jump is this factor in the distance from the centre, from one value to the next.
_GAP = 4.0
# Or it is this factor, while the number of values further out halves. That finds values
# in the wrong units, of which the smallest can fill the gap.
_STEEP = 10.0
# The usual range has the values up to this many times as far out as the walk came.
_MARGIN = 2.0
# On either side, the usual range has at least so many spreads.
_LEAST_REACH = 3.0
# Such as -999 or 9999.9.
_NINES = [10.0**digits - rest for digits in range(2, 8) for rest in (1, 0.1, 0.01)]
# Any other value that repeats is a placeholder if it lies this many ranges away.
_FAR = 10.0


class Scales(NamedTuple):
    """An entry for each column. A reach is that of the usual range, in spreads."""

    centre: np.ndarray
    spread: np.ndarray
    reach_below: np.ndarray
    reach_above: np.ndarray


def placeholders_in(sample: TableSample) -> np.ndarray:
    """Return each column's likely placeholder, or NaN."""
    table, found = sample.table(), np.full_like(sample.lowest, np.nan)
    for extremes in (sample.highest, sample.lowest):
        found = np.where(_is_placeholder(table, extremes), extremes, found)
    return found


def scales_of(sample: TableSample, placeholders: np.ndarray) -> Scales:
    table, extremes = (
        np.where(x == placeholders, np.nan, x)
        for x in (sample.table(), np.stack([sample.lowest, sample.highest]))
    )
    # The sample can miss all values of a rare column, or all that differ.
    centre = _first_known(_median(table), _median(extremes), 0.0)
    farthest = np.fmax.reduce(abs(extremes - centre))
    offsets = table - centre
    distances = np.where(offsets == 0, np.nan, abs(offsets))
    offsets[distances > _MARGIN * _before_jump(distances)] = np.nan

    counts = np.maximum((~np.isnan(offsets)).sum(axis=0), 1)
    deviation = np.sqrt(np.nansum(offsets**2, axis=0) / counts)
    # The second is larger for a column that is mostly one value. It is 1 for a flag.
    spread = np.maximum(deviation, _median(distances))
    spread = _first_known(spread, np.where(farthest > 0, farthest, 1.0))
    reaches = (np.fmax.reduce(x) / spread for x in (-offsets, offsets))
    return Scales(centre, spread, *(np.fmax(x, _LEAST_REACH) for x in reaches))


def _before_jump(distances: np.ndarray) -> np.ndarray:
    """Walk outwards from the upper quartile, and return the distance before a jump."""
    ordered, counts = np.sort(distances, axis=0), (~np.isnan(distances)).sum(axis=0)
    further = counts // 2 ** np.arange(2, len(ordered).bit_length() + 2)[:, None]
    steps = np.take_along_axis(ordered, np.maximum(counts - 1 - further, 0), axis=0)
    taken = np.cumprod(steps[1:] <= _STEEP * steps[:-1], axis=0).sum(axis=0)
    before_steep = np.take_along_axis(steps, taken[None], axis=0)[0]
    is_gap = (ordered[1:] > _GAP * ordered[:-1]) & (ordered[:-1] >= steps[0])
    before_gap = np.min(ordered[:-1], axis=0, where=is_gap, initial=np.inf)
    return np.minimum(before_steep, before_gap)


def _is_placeholder(table: np.ndarray, extremes: np.ndarray) -> np.ndarray:
    """Say of each column whether its extreme value stands apart as a code does."""
    others = np.where(table == extremes, np.nan, table)
    low, high = np.fmin.reduce(others), np.fmax.reduce(others)
    gap, width = np.fmax(low - extremes, extremes - high), high - low
    is_nines = np.isclose(abs(extremes)[:, None], _NINES, rtol=2e-7, atol=0).any(axis=1)
    is_only_negative = (extremes < 0) & (low >= 0)
    is_far = (gap > _FAR * width) & (width > 0) & (extremes != 0)
    repeats = (table == extremes).sum(axis=0) > 2
    return (is_nines & ((gap > width / 2) | is_only_negative)) | (is_far & repeats)


def _median(table: np.ndarray) -> np.ndarray:
    # `np.nanmedian` loops over the columns in Python, and an image has many.
    ordered, counts = np.sort(table, axis=0), (~np.isnan(table)).sum(axis=0)
    middle = np.stack([np.maximum(counts - 1, 0) // 2, counts // 2])
    return (np.take_along_axis(ordered, middle, axis=0) / 2).sum(axis=0)


def _first_known(first: np.ndarray, *others: np.ndarray | float) -> np.ndarray:
    for other in others:
        first = np.where(np.isnan(first), other, first)
    return first
