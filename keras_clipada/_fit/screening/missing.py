"""Takes the targets that are NaN out of a loss or a metric.

A term is one of the values that a loss returns: that of a row, or of a time step. If a
term is a sum or a mean over several targets, each of them can be missing by itself.
Otherwise, as with a one-hot label, one missing target costs the whole term.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

from keras_clipada._backends import ops, rows
from keras_clipada._fit.screening import batches
from keras_clipada._keras import internals, model_calls
from keras_clipada._types import Tensor

# From targets and predictions to terms.
Function: TypeAlias = Callable[[Any, Any], Any]

# Stands in for a missing target. It is a class and a probability, and has a logarithm.
_FILLER = 1.0
# The made-up batch that tests a function has about this many entries.
_TEST_ENTRIES = 2**14


class Terms(NamedTuple):
    """Both have the shape of the terms.

    Attributes:
        values: What the targets that are present add to each term.
        present: The share of each term that those make up.
    """

    values: Tensor
    present: Tensor


def missing_in(y: Any) -> Tensor | None:
    """Flag each NaN among the targets, or return None if there is sure to be none."""
    if not (rows.is_tensor(y) and batches.numbers(y, "float")):
        return None
    is_missing = y != y
    is_free = ops.is_concrete(y) and ops.peek(ops.any(is_missing)) is False
    return None if is_free else is_missing


def filled(y: Tensor, is_missing: Tensor) -> Tensor:
    return ops.where(is_missing, keras.ops.full_like(y, _FILLER), y)


def without_terms(values: Tensor, is_missing: Tensor) -> Terms:
    """Set each term with a missing target to 0."""
    is_whole = share_by_term(is_missing, values) == 0
    return _terms(values, ops.cast(is_whole, "float32"))


def without_entries(function: Function, y: Any, p: Any, is_missing: Tensor) -> Terms:
    """Call a function that adds up entries, and take the missing ones' part out."""
    in_p = _shaped_like(is_missing, p)
    is_missing = _shaped_like(in_p, y)
    blank = batches.mapped(keras.ops.ones_like, p)
    of_fillers = ops.cast(function(keras.ops.ones_like(y), blank), "float32")
    values = function(
        filled(y, is_missing), batches.mapped(lambda x: filled(x, in_p), p)
    )

    share = share_by_term(is_missing, values)
    excess = ops.where(share > 0, share * of_fillers, 0.0)
    rest = values - ops.cast(excess, internals.dtype_of(values))
    return _terms(model_calls.masked(rest, model_calls.mask_of(values)), 1 - share)


def share_by_term(flags: Tensor, values: Tensor) -> Tensor:
    """Return the share of each term's targets that is flagged, or 0 if unclear."""
    share = ops.cast(flags, "float32")
    rank = min(len(share.shape), len(values.shape))
    while rank > 1 and share.shape[rank - 1] == 1:
        rank -= 1
    share = rows.mean(share, range(rank, len(share.shape)))
    zeros = keras.ops.zeros_like(values, "float32")
    if not rank:
        return share + zeros
    leading = rows.sum(zeros, range(rank, len(values.shape)))
    return batches.along_rows(_shaped_like(share, leading), values) + zeros


def _terms(values: Tensor, present: Tensor) -> Terms:
    kept = ops.where(present > 0, values, keras.ops.zeros_like(values))
    return Terms(model_calls.masked(kept, model_calls.mask_of(values)), present)


def _shaped_like(x: Tensor, other: Tensor) -> Tensor:
    """Return `x` if it has the shape of `other`, or else zeros of that shape."""
    if not _may_be_alike(x, other):
        return keras.ops.zeros_like(other, internals.dtype_of(x))
    x = x[..., 0] if len(x.shape) > len(other.shape) else batches.along_rows(x, other)
    if None not in (*x.shape[1:], *other.shape[1:]):
        return rows.fitted(x, rows.count(other))
    flat = rows.fitted(ops.reshape(x, (-1,)), rows.count(ops.reshape(other, (-1,))))
    return keras.ops.reshape(flat, keras.ops.shape(other))


def _may_be_alike(x: Tensor, other: Any) -> bool:
    """Say whether the shapes can be equal, but for a last axis of length 1.

    A trace may not know all their sizes.
    """
    if not rows.is_tensor(other):
        return False
    short, long = sorted([tuple(x.shape), tuple(other.shape)], key=len)
    pairs = zip(short, long, strict=False)
    return long[len(short) :] in [(), (1,)] and all(
        a == b or None in (a, b) for a, b in pairs
    )


class Sums:
    """Remembers which losses and metrics add up the entries of their targets."""

    def __init__(self) -> None:
        self._known: dict[int, bool] = {}

    def learn(self, owner: Any, function: Function, y: Any, p: Any, terms: Any) -> None:
        """Test `function`, unless each of its `terms` has only one target."""
        has_several = not len(terms.shape) or any(
            size != 1 for size in y.shape[len(terms.shape) :]
        )
        if has_several and _may_be_alike(y, p) and id(owner) not in self._known:
            self._known[id(owner)] = False
            # This is the user's code, on data that it was not written for.
            with suppress(Exception), rows.eagerly(), keras.StatelessScope():
                self._known[id(owner)] = _adds_up(function, y, p)

    def has(self, owner: Any, y: Any, p: Any) -> bool:
        return self._known.get(id(owner), False) and _may_be_alike(y, p)


def _adds_up(function: Function, *examples: Tensor) -> bool:
    """Say whether the parts from two halves of made-up entries add up to the whole."""
    of_y, of_p = ([size or 4 for size in x.shape[1:]] for x in examples)
    count = np.clip(_TEST_ENTRIES // math.prod(of_y), 2, 64)
    rng = np.random.default_rng(0)
    draws = [rng.uniform(0.1, 0.9, [count, *x]) for x in (of_y, of_p, of_y)]
    y, p, coins = (keras.ops.convert_to_tensor(x.astype("float32")) for x in draws)
    halves = (without_entries(function, y, p, x) for x in (coins < 0.5, coins >= 0.5))
    parts = [half.values for half in halves]
    first, second, whole = map(keras.ops.convert_to_numpy, [*parts, function(y, p)])
    return np.allclose(first + second, whole, rtol=1e-3, atol=1e-6)
