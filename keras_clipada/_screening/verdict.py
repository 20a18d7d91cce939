"""Which rows of a batch are left out, and what weight the others get."""

from typing import Any, NamedTuple

import keras

from keras_clipada._backends import ops, rows
from keras_clipada._backends.protocols.rows import Count
from keras_clipada._screening import batches
from keras_clipada._screening.probe import Probe, Response
from keras_clipada._screening.suspects import suspects
from keras_clipada._types import Tensor

# What counts as usual is never less than this, however well the other rows are fitted.
_LEAST_USUAL = 0.25
# In a small batch, the top tenth can all be bad. So many more may be, if suspects.
_SPARE_RANKS = 5
# Only a row that is left out has a weight of 0.
_LEAST_WEIGHT = 1e-37


class Verdict(NamedTuple):
    """Vectors with an entry for each row.

    Attributes:
        has_nonfinite: Whether its data has a NaN or an infinity, which may be sound.
        is_finite: Whether the model's response to it is.
        is_kept: Whether that is finite, and its features are not wild.
        weights: 0 if it is left out, below 1 if its loss is wild, and otherwise 1.
    """

    has_nonfinite: Tensor
    is_finite: Tensor
    is_kept: Tensor
    weights: Tensor


def judge(probe: Probe, batch: Any, count: Count, factor: float | None) -> Verdict:
    """With no `factor`, nothing is wild."""
    has_nonfinite = batches.has_nonfinite(batch, count)
    if factor is None:
        response = probe.respond(batch, count, batches.in_any([], count))
        is_finite = _is_finite(response, has_nonfinite, count)
        weights = ops.cast(is_finite, "float32")
        return Verdict(has_nonfinite, is_finite, is_finite, weights)

    x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
    features, targets = suspects(x, count, factor), suspects(y, count, factor)
    response = probe.respond(batch, count, features.rows)
    is_finite = _is_finite(response, has_nonfinite, count)

    size = _over_usual(response.squares, is_finite, features.rows, factor)
    is_kept = is_finite & ~(size > factor**2)
    loss = _over_usual(response.losses, is_kept, features.rows | targets.rows, factor)
    # Where the bulk of the targets spans a wide ratio, as costs do, so does their tail.
    excess = ops.maximum(loss / (factor**2 * targets.skew), 1.0)
    # With one more sign against them, features need be only halfway to wild.
    is_kept = is_kept & ~((size > factor) & ((excess > 1) | features.placeholders))
    # The square makes a row pull less the wilder it is, or many would still add up.
    clipped = ops.maximum((1 / excess) ** 2, _LEAST_WEIGHT)
    weights = ops.where(is_kept, ops.where(targets.rows, clipped, 1.0), 0.0)
    return Verdict(has_nonfinite, is_finite, is_kept, weights)


def _is_finite(response: Response, has_nonfinite: Tensor, count: Count) -> Tensor:
    measures = response.squares + response.losses
    is_bad = batches.in_any([], count)
    if measures:
        is_bad = batches.any_in_row(~ops.isfinite(rows.beside(measures)))
    if response.is_shared_loss_finite is None:
        return ~is_bad
    # Such a loss names no row. Blame all that can be the cause, or else every one.
    may_be = is_bad | has_nonfinite | batches.has_nonfinite(response.predictions, count)
    is_blamed = ~response.is_shared_loss_finite & (may_be | ~ops.any(may_be))
    return ~(is_bad | is_blamed)


def _over_usual(
    measures: list[Tensor], counts: Tensor, is_suspect: Tensor, factor: float
) -> Tensor:
    """Return the most by which a suspect exceeds what is usual, or 0 for another row.

    That is the 90th percentile of the rows that count, or in a small batch down to the
    75th. It is higher if a row that is no suspect comes near, as with a sparse amount.
    """
    is_suspect = is_suspect & counts
    if not measures:
        return 0 * ops.cast(counts, "float32")
    table = ops.where(counts[:, None], rows.beside(measures), 0.0)
    total = ops.sum(ops.cast(counts, "int32"))
    spare = ops.minimum(ops.sum(ops.cast(is_suspect, "int32")), _SPARE_RANKS)
    deepest = ops.maximum(total // 4, ops.cast(total > 1, "int32"))
    rank = ops.minimum(total // 10 + spare, deepest)
    top = rows.largest(rows.with_zero_row(table), (rows.count(table) + 3) // 4 + 1)
    usual = ops.maximum(rows.take(top, rank[None]), _LEAST_USUAL)
    ordinary = rows.max(ops.where(is_suspect[:, None], 0.0, table), [0])
    usual = ops.maximum(usual, ordinary / factor)
    return ops.where(is_suspect, rows.max(table / usual, [1]), 0.0)
