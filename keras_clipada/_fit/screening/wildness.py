"""Decides whether a finite row with wild features or a wild target is kept."""

from typing import NamedTuple

from keras_clipada._backends import ops, rows
from keras_clipada._fit.screening import batches, events
from keras_clipada._fit.screening.events import History
from keras_clipada._fit.screening.probe import Response
from keras_clipada._fit.screening.suspects import Suspects
from keras_clipada._types import Tensor

# What counts as usual is never less than this, however well the other rows are fitted.
_LEAST_USUAL = 0.25
# In a small batch the top tenth can all be bad, so up to this many more are ignored.
_SPARE_RANKS = 5
# Only a row that is left out has a weight of 0.
_LEAST_WEIGHT = 1e-37
# Targets have a gap once the suspects that are far out outnumber the rest by this.
_GAP = 3


class Verdict(NamedTuple):
    """Vectors with an entry for each row, and what the batch adds to the `History`.

    Attributes:
        weights: 0 for a row that is left out, below 1 for a clipped one, or else 1.
        is_spared: Whether the row is wild, but is kept since it may be signal.
    """

    weights: Tensor
    is_spared: Tensor
    history_change: Tensor


def weigh(
    features: Suspects,
    targets: Suspects,
    response: Response,
    is_sound: Tensor,
    factor: float,
    history: History,
) -> Verdict:
    size = _over_usual(response.squares, is_sound, features.rows, factor)
    is_large, is_wild = size > factor, size > factor**2
    is_suspect = features.rows | targets.rows
    loss = _over_usual(response.losses, is_sound & ~is_wild, is_suspect, factor)

    # Where the bulk of the targets spans a wide ratio, as costs do, so does their tail.
    # But a real tail thins out gradually. Targets beyond a gap get no such allowance.
    is_odd_target = is_sound & targets.rows & ~targets.placeholders
    far = batches.how_many(is_odd_target & targets.far)
    gap = 2 * far - batches.how_many(is_odd_target)
    past_allowance = ops.maximum(loss / (factor**2 * targets.skew), 1.0)
    past_limit = ops.maximum(loss / factor**2, 1.0)
    excess = ops.where(history.gap + gap > _GAP, past_limit, past_allowance)

    # With one more sign against them, features need be only halfway to wild.
    has_placeholder = _has_harmful_placeholder(features, is_sound, is_large)
    has_bad_features = is_wild | (is_large & (excess > 1))
    has_bad_target = targets.rows & (excess > 1)

    may_be_real = is_sound & ~has_placeholder & ~targets.placeholders
    # A row that stands out only because of its target would prove nothing about it.
    by_features = is_wild | (has_bad_features & ~targets.rows)
    by_target = has_bad_target | targets.far
    odd = events.OddRows(may_be_real, by_features, is_large & ~is_wild, by_target)
    found = events.find(odd, features, targets, response, size, history)
    is_real = found.has_real_features & is_large
    is_real = is_real | (found.has_real_targets & targets.rows & ~is_wild)
    is_spared = is_real & may_be_real & (has_bad_features | has_bad_target)

    # Two factors make a row pull less the wilder it is, or many would still add up.
    # Within the allowance only one acts, so that the model can learn to foretell it.
    clipped = ops.maximum(1 / excess / past_allowance, _LEAST_WEIGHT)
    weights = ops.where(has_bad_target, clipped, 1.0)
    weights = ops.where(has_placeholder | has_bad_features, 0.0, weights)
    change = found.change._replace(gap=gap).packed()
    return Verdict(ops.where(is_spared, 1.0, weights), is_spared, change)


def _has_harmful_placeholder(
    features: Suspects, is_sound: Tensor, is_large: Tensor
) -> Tensor:
    """Flag large rows with a placeholder, unless most such rows are not large."""
    large = batches.how_many(features.placeholders & is_large)
    calm = batches.how_many(features.placeholders & is_sound) - large
    return features.placeholders & is_large & (large >= calm)


def _over_usual(
    measures: list[Tensor], counts: Tensor, is_suspect: Tensor, factor: float
) -> Tensor:
    """For each suspect row, return its largest measure divided by the usual value.

    Other rows get 0. The usual value is the 90th percentile of the rows in `counts`, or
    as low as the 75th in a small batch. It rises if a row that is no suspect has a
    large measure too, as with a sparse amount.
    """
    is_suspect = is_suspect & counts
    if not measures:
        return 0 * ops.cast(counts, "float32")
    table = ops.where(counts[:, None], rows.beside(measures), 0.0)
    total = ops.sum(ops.cast(counts, "int32"))
    spare = ops.minimum(ops.sum(ops.cast(is_suspect, "int32")), _SPARE_RANKS)
    deepest = ops.maximum(total // 4, ops.cast(total > 1, "int32"))
    rank = ops.minimum(total // 10 + spare, deepest)
    top = rows.largest(rows.with_row(table, 0), (rows.count(table) + 3) // 4 + 1)
    usual = ops.maximum(rows.take(top, rank[None]), _LEAST_USUAL)
    ordinary = rows.max(ops.where(is_suspect[:, None], 0.0, table), [0])
    usual = ops.maximum(usual, ordinary / factor)
    return ops.where(is_suspect, rows.max(table / usual, [1]), 0.0)
