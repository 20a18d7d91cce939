"""What becomes of a finite row whose features or target are wild."""

from functools import partial
from typing import NamedTuple, Self

from keras_clipada._backends import ops, rows
from keras_clipada._screening import batches, signal
from keras_clipada._screening.probe import Response
from keras_clipada._screening.signal import SignalTest
from keras_clipada._screening.suspects import Suspects
from keras_clipada._types import Tensor

# What counts as usual is never less than this, however well the other rows are fitted.
_LEAST_USUAL = 0.25
# In a small batch, the top tenth can all be bad. So many more may be, if suspects.
_SPARE_RANKS = 5
# Only a row that is left out has a weight of 0.
_LEAST_WEIGHT = 1e-37
# Targets have a gap once the suspects that are far out outnumber the rest by this.
_GAP = 3

# With this stake, one row in six with wild features must have an extreme target.
_FEATURE_STAKE = 0.25
# With this, half of the wild targets must share an extreme feature. Fewer would prove
# nothing: of prices that are 100 times too high, those of large goods stand out most.
_TARGET_STAKE = 0.9
# Class labels share so many columns in the test.
_CLASS_COLUMNS = 128
HISTORY_SIZE = 3 * signal.STATE_SIZE + 1


class History(NamedTuple):
    """Sums over the batches so far, or one batch's part of them.

    Attributes:
        features: The state of the test on rows with wild features.
        large: The same for rows whose features are only halfway to wild.
        targets: The same for rows with wild targets.
        gap: The count of targets that are far out, less that of other suspect ones.
    """

    features: Tensor
    large: Tensor
    targets: Tensor
    gap: Tensor

    @classmethod
    def of(cls, vector: Tensor) -> Self:
        *tests, gap = ops.split(vector, [signal.STATE_SIZE] * 3 + [1])
        return cls._make([*tests, gap[0]])

    def packed(self) -> Tensor:
        return ops.concatenate([*self[:-1], self.gap[None]])


class Wildness(NamedTuple):
    """Vectors with an entry for each row, and what the batch adds to the `History`.

    Attributes:
        weights: 0 if it is left out, below 1 if its loss is clipped, and otherwise 1.
        is_spared: Whether it is wild, and has a weight of 1 because it may be signal.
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
) -> Wildness:
    size = _over_usual(response.squares, is_sound, features.rows, factor)
    is_large, is_wild = size > factor, size > factor**2
    is_suspect = features.rows | targets.rows
    loss = _over_usual(response.losses, is_sound & ~is_wild, is_suspect, factor)

    # Where the bulk of the targets spans a wide ratio, as costs do, so does their tail.
    # But a real tail thins out gradually. Targets beyond a gap get no such allowance.
    is_odd_target = is_sound & targets.rows & ~targets.placeholders
    far = batches.how_many(is_odd_target & targets.far)
    gap = 2 * far - batches.how_many(is_odd_target)
    skew = ops.where(history.gap + gap > _GAP, 1.0, targets.skew)
    excess = ops.maximum(loss / (factor**2 * skew), 1.0)

    # With one more sign against them, features need be only halfway to wild.
    has_placeholder = _has_harmful_placeholder(features, is_sound, is_large)
    has_bad_features = is_wild | (is_large & (excess > 1))
    has_bad_target = targets.rows & (excess > 1)

    may_be_real = is_sound & ~has_placeholder & ~targets.placeholders
    slots = signal.slots(_total_size(features.tables + targets.tables, 0 * size))
    target_table = partial(_target_table, targets, response.class_labels, size)
    feature_table = partial(_table, features.rows, features.tables)
    by_targets = SignalTest(_FEATURE_STAKE, may_be_real, slots, target_table)
    by_features = SignalTest(_TARGET_STAKE, may_be_real, slots, feature_table)
    # A row that stands out only because of its target would prove nothing about it.
    wild_rows = is_wild | (has_bad_features & ~targets.rows)
    on_wild = by_targets.run(history.features, wild_rows)
    on_large = by_targets.run(history.large, is_large & ~is_wild)
    on_targets = by_features.run(history.targets, has_bad_target | targets.far)

    # If the rows that are halfway to wild are real, the wild ones need no such proof.
    is_plausible = on_large.is_proof & (on_wild.winnings >= 1)
    is_real = (on_wild.is_proof | is_plausible) & is_large
    is_real = is_real | (on_targets.is_proof & targets.rows & ~is_wild)
    is_spared = is_real & may_be_real & (has_bad_features | has_bad_target)

    # The square makes a row pull less the wilder it is, or many would still add up.
    clipped = ops.maximum((1 / excess) ** 2, _LEAST_WEIGHT)
    weights = ops.where(has_bad_target, clipped, 1.0)
    weights = ops.where(has_placeholder | has_bad_features, 0.0, weights)
    change = History(on_wild.change, on_large.change, on_targets.change, gap).packed()
    return Wildness(ops.where(is_spared, 1.0, weights), is_spared, change)


def _has_harmful_placeholder(
    features: Suspects, is_sound: Tensor, is_large: Tensor
) -> Tensor:
    """If most rows with a placeholder are calm, the model takes it for padding."""
    large = batches.how_many(features.placeholders & is_large)
    calm = batches.how_many(features.placeholders & is_sound) - large
    return features.placeholders & is_large & (large >= calm)


def _total_size(tables: list[Tensor], zeros: Tensor) -> Tensor:
    return sum((rows.sum(abs(table), [1]) for table in tables), zeros)


def _target_table(targets: Suspects, labels: list[Tensor], size: Tensor) -> Tensor:
    """Without targets, nothing can show a row to be dirt.

    Its own size then stands in, which soon passes the test, as an autoencoder's does.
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
    """Join the tables, after columns for an event that can be in any of theirs."""
    columns = [ops.cast(is_suspect, "float32")]
    for table in tables:
        columns += [rows.max(table, [1]), -rows.max(-table, [1])]
    return ops.concatenate([rows.beside(columns), *tables])


def _over_usual(
    measures: list[Tensor], counts: Tensor, is_suspect: Tensor, factor: float
) -> Tensor:
    """For each suspect, return its largest measure over the usual value. Others get 0.

    The usual value is the 90th percentile of the rows that count, or in a small batch
    down to the 75th. It is higher if a row that is no suspect comes near, as with a
    sparse amount.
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
