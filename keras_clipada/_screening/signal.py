"""Tells wild rows that are real events from those that are dirt.

A row in the wrong units has an ordinary target, and a real event does not. Likewise, a
wild target that a feature foretells is no accident. So each test picks the rows that
are wild on one side, features or targets, and looks at a table of the other side.

For each column and each of its ends, the test bets that such a row lies at that end.
The bet is fair if the two sides are unrelated. So by Ville's inequality, the mean of
all winnings then ever reaches 100 times the stake in at most one run of 100.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from keras_clipada._backends import ops, rows
from keras_clipada._screening import batches
from keras_clipada._types import Tensor

_PROOF = 100.0
# The end of a column is one part in so many of the batch.
_PARTS = 16
# In a large batch, one event would otherwise outweigh dozens of dirty rows.
_BEST_ODDS = 64.0
_MOST_COLUMNS = 512
# A row counts once, however many epochs show it. It is known by one of so many numbers.
_SLOTS = 1021
# The logarithms of the winnings at each end, and the slots that have been seen.
_SIZES = [_MOST_COLUMNS, _MOST_COLUMNS, _SLOTS]
STATE_SIZE = sum(_SIZES)


class Evidence(NamedTuple):
    """The mean `winnings` so far, which start at 1, and the `change` to the state."""

    winnings: Tensor
    change: Tensor

    @property
    def is_proof(self) -> Tensor:
        return self.winnings > _PROOF


class SignalTest(NamedTuple):
    """The test on one batch.

    Attributes:
        stake: The share of its winnings that each bet puts on the next row. The larger
            it is, the more of the wild rows must lie at one end.
        counts: Flags the rows that take part, wild or not.
        slots: The number by which each row is known.
        make_table: Returns the other side's columns. Most batches do not need them.
    """

    stake: float
    counts: Tensor
    slots: Tensor
    make_table: Callable[[], Tensor]

    def run(self, state: Tensor, is_wild: Tensor) -> Evidence:
        is_new = is_wild & self.counts & (rows.take(state[-_SLOTS:], self.slots) == 0)

        def learn() -> Tensor:
            table = self.make_table()[:, :_MOST_COLUMNS]
            ends = [self._log_winnings(x, is_new) for x in (table, -table)]
            is_slot = (self.slots[:, None] == rows.positions(_SLOTS)) & is_new[:, None]
            seen = rows.sum(ops.cast(is_slot, "float32"), [0])
            return ops.concatenate([*ends, seen])

        change = ops.compute_if(ops.any(is_new), learn, 0 * state)
        logs = (state + change)[:-_SLOTS]
        # A column that is absent, or constant, has had no bet, and its logarithm is 0.
        bets = ops.maximum(batches.how_many(logs != 0), 1.0)
        gains = ops.expm1(ops.minimum(logs, 50.0))
        return Evidence(1 + ops.sum(gains) / bets, change)

    def _log_winnings(self, table: Tensor, is_new: Tensor) -> Tensor:
        """Return the logarithm of what these rows win at each column's upper end."""
        table = ops.where(self.counts[:, None], table, -math.inf)
        total = ops.sum(ops.cast(self.counts, "int32"))
        padded = rows.with_row(table, -math.inf)
        top = rows.largest(padded, rows.count(table) // _PARTS + 1)
        edge = rows.take(top, (total // _PARTS)[None])
        # Where many rows share the largest value, as in a class, they are all the end.
        is_at_end = (table > edge) | ((table == edge) & (edge == top[:1]))
        at_end = ops.cast(is_at_end, "float32")
        odds = ops.cast(total, "float32") / ops.maximum(rows.sum(at_end, [0]), 1.0)
        factors = 1 + self.stake * (at_end * ops.minimum(odds, _BEST_ODDS) - 1)
        logs = rows.sum(ops.where(is_new[:, None], ops.log(factors), 0.0), [0])
        zeros = ops.cast(0 * rows.positions(_MOST_COLUMNS), "float32")
        padded = ops.concatenate([logs, zeros])[:_MOST_COLUMNS]
        return ops.reshape(padded, (_MOST_COLUMNS,))


def slots(sums: Tensor) -> Tensor:
    """Return a number for each row, given the sum of the sizes of its entries."""
    digits = 1e6 * ops.log(ops.minimum(1 + sums, 1e38))
    return ops.cast(digits, "int32") % _SLOTS
