"""Decides, from all batches so far, whether wild rows are real events or dirt.

A row in the wrong units has an ordinary target, and a real event does not. Likewise, a
wild target is no accident if a feature or the model predicts it.
"""

import math
from functools import partial
from typing import NamedTuple, Self

from keras_clipada._backends import ops, rows
from keras_clipada._fit.screening import batches, betting
from keras_clipada._fit.screening.betting import BettingTest
from keras_clipada._fit.screening.probe import Response
from keras_clipada._fit.screening.suspects import Suspects
from keras_clipada._types import Tensor

# With this stake, one row in six with wild features must have an extreme target.
_FEATURE_STAKE = 0.25
# With this, half of the wild targets must share an extreme feature. Fewer would prove
# nothing: of prices that are 100 times too high, those of large goods stand out most.
_TARGET_STAKE = 0.9
# Class labels share so many columns in the test.
_CLASS_COLUMNS = 128

# The model foretells a wild target if its prediction is in the top eighth of the batch.
_PARTS = 8
# That scores 1, and any other wild target costs this. So three in five must score.
_MISS = 1.5
# The score that is proof, and a bound on it, so that old batches can be outweighed.
_ENOUGH, _MOST = 5.0, 20.0

_SIZES = [betting.STATE_SIZE] * 3 + [1, 1]
HISTORY_SIZE = sum(_SIZES)


class History(NamedTuple):
    """Sums over the batches so far, or one batch's part of them.

    Attributes:
        features: The state of the test on rows with wild features.
        large: The same for rows whose features are only halfway to wild.
        targets: The same for rows with wild targets.
        foretold: The model's score for foretelling wild targets.
        gap: The count of targets that are far out, less that of other suspect ones.
    """

    features: Tensor
    large: Tensor
    targets: Tensor
    foretold: Tensor
    gap: Tensor

    @classmethod
    def of(cls, vector: Tensor) -> Self:
        *tests, foretold, gap = ops.split(vector, _SIZES)
        return cls._make([*tests, foretold[0], gap[0]])

    def packed(self) -> Tensor:
        return ops.concatenate([*self[:3], self.foretold[None], self.gap[None]])


def advanced(history: Tensor, change: Tensor) -> Tensor:
    """Return a packed `History` with one more batch in it."""
    both = History.of(history + change)
    return both._replace(foretold=ops.clip(both.foretold, -_MOST, _MOST)).packed()


class OddRows(NamedTuple):
    """Flags for each row. The tests look only at the rows that `may_be_real`."""

    may_be_real: Tensor
    has_wild_features: Tensor
    has_large_features: Tensor
    has_wild_target: Tensor


class Finding(NamedTuple):
    has_real_features: Tensor
    has_real_targets: Tensor
    change: History


def find(
    odd: OddRows,
    features: Suspects,
    targets: Suspects,
    response: Response,
    size: Tensor,
    history: History,
) -> Finding:
    """Run the tests on a batch. `size` is each suspect's activations / the usual."""
    slots = betting.slots(_total_size(features.tables + targets.tables, 0 * size))
    target_table = partial(_target_table, targets, response.class_labels, size)
    feature_table = partial(_table, features.rows, features.tables)
    by_targets = BettingTest(_FEATURE_STAKE, odd.may_be_real, slots, target_table)
    by_features = BettingTest(_TARGET_STAKE, odd.may_be_real, slots, feature_table)

    on_wild = by_targets.run(history.features, odd.has_wild_features)
    on_large = by_targets.run(history.large, odd.has_large_features)
    # If the rows that are halfway to wild are real, the wild ones need no such proof.
    is_plausible = on_large.is_proof & (on_wild.winnings >= 1)

    on_targets = by_features.run(history.targets, odd.has_wild_target)
    score = _foretelling_score(response, odd)
    return Finding(
        has_real_features=on_wild.is_proof | is_plausible,
        has_real_targets=on_targets.is_proof | (history.foretold + score > _ENOUGH),
        change=History(
            on_wild.change, on_large.change, on_targets.change, score, gap=0 * score
        ),
    )


def _foretelling_score(response: Response, odd: OddRows) -> Tensor:
    counts, is_wild = odd.may_be_real, odd.may_be_real & odd.has_wild_target
    sizes = 0 * ops.cast(counts, "float32")
    for x in batches.numbers(response.predictions, "float"):
        squares = rows.mean_square(x, batches.other_axes(x))
        sizes = sizes + rows.fitted(squares, rows.count(counts))
    column = ops.where(counts & ops.isfinite(sizes), sizes, -math.inf)[:, None]
    is_top = (column > betting.edges(column, counts, _PARTS))[:, 0]
    hits, misses = (batches.how_many(is_wild & x) for x in (is_top, ~is_top))
    return hits - _MISS * misses


def _total_size(tables: list[Tensor], zeros: Tensor) -> Tensor:
    return sum((rows.sum(abs(table), [1]) for table in tables), zeros)


def _target_table(targets: Suspects, labels: list[Tensor], size: Tensor) -> Tensor:
    """Return the targets as a table, or each row's `size` if there are none.

    Without targets, nothing can show that a row is dirt. Sizes soon pass the test.
    """
    classes = [_class_shares(y, rows.count(size)) for y in labels]
    return _table(targets.rows, classes + targets.tables or [size[:, None]])


def _class_shares(labels: Tensor, count: int) -> Tensor:
    """Return the share of each row's labels that each class has."""
    labels = ops.cast(labels, "float32")
    columns = ops.cast(rows.positions(_CLASS_COLUMNS), "float32")
    is_class = ops.cast(labels[..., None] % _CLASS_COLUMNS == columns, "float32")
    return rows.fitted(rows.mean(is_class, batches.other_axes(labels)), count)


def _table(is_suspect: Tensor, tables: list[Tensor]) -> Tensor:
    """Join the tables, after a column of suspects and each table's row extremes."""
    columns = [ops.cast(is_suspect, "float32")]
    for table in tables:
        columns += [rows.max(table, [1]), -rows.max(-table, [1])]
    return ops.concatenate([rows.beside(columns), *tables])
