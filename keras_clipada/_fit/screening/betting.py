"""A running test of whether some rows lie at one end of a column of a table.

For each column and each of its ends, the test bets that each wild row lies there. The
bet is fair if wildness has nothing to do with the table. By Ville's inequality, the
mean of all winnings then grows a hundredfold in at most one run of 100.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from keras_clipada._backends import ops, rows
from keras_clipada._fit.screening import batches
from keras_clipada._types import Tensor

_PROOF = 100.0
# An end of a column is the highest or the lowest 1 / _PARTS of the batch.
_PARTS = 16
# In a large batch, one event would otherwise outweigh dozens of dirty rows.
_BEST_ODDS = 64.0
_MOST_COLUMNS = 512
# A row counts once, however many epochs show it. Its hash picks one of these slots.
_SLOTS = 1021
_BETS = 2 * _MOST_COLUMNS
# The logarithm of each bet's winnings, and then the slots that have been seen.
STATE_SIZE = _BETS + _SLOTS


class BettingResult(NamedTuple):
    """The mean `winnings` so far, which start at 1, and the `change` to the state."""

    winnings: Tensor
    change: Tensor

    @property
    def is_proof(self) -> Tensor:
        return self.winnings > _PROOF


class BettingTest(NamedTuple):
    """The test on one batch.

    Attributes:
        stake: The share of its winnings that each bet puts on the next row. The larger
            it is, the more of the wild rows must lie at one end.
        counts: Flags the rows that take part, wild or not.
        slots: Each row's hash.
        make_table: Returns the table, which most batches do not need.
    """

    stake: float
    counts: Tensor
    slots: Tensor
    make_table: Callable[[], Tensor]

    def run(self, state: Tensor, is_wild: Tensor) -> BettingResult:
        is_new = is_wild & self.counts & (rows.take(state[-_SLOTS:], self.slots) == 0)

        def learn() -> Tensor:
            table = self.make_table()[:, :_MOST_COLUMNS]
            logs = self._log_winnings(ops.concatenate([table, -table]), is_new)
            is_slot = (self.slots[:, None] == rows.positions(_SLOTS)) & is_new[:, None]
            seen = rows.sum(ops.cast(is_slot, "float32"), [0])
            return ops.concatenate([logs, seen])

        change = ops.compute_if(ops.any(is_new), learn, 0 * state)
        logs = (state + change)[:-_SLOTS]
        # A column that is absent, or constant, has had no bet, and its logarithm is 0.
        bets = ops.maximum(batches.how_many(logs != 0), 1.0)
        gains = ops.expm1(ops.minimum(logs, 50.0))
        return BettingResult(1 + ops.sum(gains) / bets, change)

    def _log_winnings(self, table: Tensor, is_new: Tensor) -> Tensor:
        """Return the logarithm of each bet's winnings on the new wild rows."""
        table = ops.where(self.counts[:, None], table, -math.inf)
        edge, top = edges(table, self.counts, _PARTS), rows.max(table, [0])
        # Where many rows share the largest value, as in a class, they are all the end.
        is_at_end = (table > edge) | ((table == edge) & (edge == top))
        at_end = ops.cast(is_at_end, "float32")
        odds = batches.how_many(self.counts) / ops.maximum(rows.sum(at_end, [0]), 1.0)
        factors = 1 + self.stake * (at_end * ops.minimum(odds, _BEST_ODDS) - 1)
        logs = rows.sum(ops.where(is_new[:, None], ops.log(factors), 0.0), [0])
        zeros = ops.cast(0 * rows.positions(_BETS), "float32")
        return ops.reshape(ops.concatenate([logs, zeros])[:_BETS], (_BETS,))


def edges(table: Tensor, counts: Tensor, parts: int) -> Tensor:
    """Return each column's value that a share of 1 / `parts` of the rows exceeds.

    Only the rows in `counts` take part. The others must hold -inf.
    """
    padded = rows.with_row(table, -math.inf)
    top = rows.largest(padded, rows.count(table) // parts + 1)
    return rows.take(top, (ops.sum(ops.cast(counts, "int32")) // parts)[None])


def slots(sums: Tensor) -> Tensor:
    """Return a hash of each row, from the sum of its entries' absolute values."""
    digits = 1e6 * ops.log(ops.minimum(1 + sums, 1e38))
    return ops.cast(digits, "int32") % _SLOTS
