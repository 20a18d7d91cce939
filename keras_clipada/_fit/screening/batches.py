"""A batch as a nest of tensors, whose first axis is the rows."""

from collections.abc import Callable
from functools import partial, reduce
from operator import is_, mul, or_
from typing import Any

import keras

from keras_clipada._backends import ops, rows
from keras_clipada._backends.protocols.models import map_batch
from keras_clipada._backends.protocols.rows import Count
from keras_clipada._keras import internals, model_calls
from keras_clipada._types import Condition, Tensor


def as_tensors(batch: Any) -> tuple[Any, Count]:
    """Return the batch as dense tensors, and the number of its rows."""
    batch = map_batch(rows.dense, batch)
    parts = _parts(batch)
    if others := {type(x).__name__ for x in parts if not rows.is_tensor(x)}:
        raise ValueError(
            "To swap rows within a batch, each part of the batch must be an array or "
            f"a tensor. Pad ragged rows. Received: {', '.join(sorted(others))}"
        )
    shapes = [tuple(x.shape) for x in parts]
    if () in shapes or len({shape[0] for shape in shapes} - {None}) > 1:
        raise ValueError(
            "To swap rows within a batch, all parts of the batch must have the rows "
            f"on their first axis. Received: shapes {shapes}"
        )
    return batch, rows.count(parts[0])


def is_uneven(batch: Any, count: Count) -> Condition:
    """Say whether the parts of a batch differ in their number of rows."""
    differs: Any = False
    for x in _parts(batch):
        differs = differs | (rows.count(x) != count)
    return differs


def _parts(batch: Any) -> list[Any]:
    return [x for x in keras.tree.flatten(batch) if x is not None]


def numbers(nest: Any, *kinds: str) -> list[Tensor]:
    """Return the tensors in `nest` whose rows hold numbers of a type like "float"."""
    return [
        x
        for x in keras.tree.flatten(nest)
        if rows.is_tensor(x) and len(x.shape) and 0 not in tuple(x.shape)[1:]
        if any(kind in internals.dtype_of(x) for kind in kinds)
    ]


def other_axes(x: Tensor) -> range:
    return range(1, len(x.shape))


def along_rows(small: Tensor, x: Tensor) -> Tensor:
    """Return `small`, with axes added at its end until it has as many as `x`."""
    return small[(..., *[None] * (len(x.shape) - len(small.shape)))]


def aligned(parts: list[Tensor]) -> list[Tensor]:
    """Return masks or weights as float32, each with as many axes as the deepest."""
    deepest = max(parts, key=lambda x: len(x.shape))
    return [along_rows(ops.cast(x, "float32"), deepest) for x in parts]


def product(parts: list[Tensor]) -> Tensor:
    """Multiply masks and weights, whose first axes agree."""
    return reduce(mul, aligned(parts))


def mapped(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of each entry, and keep what Keras has attached to `x`."""
    return model_calls.masked(rows.mapped(function, x), model_calls.mask_of(x))


def with_gradient_hook(hook: Callable[[Tensor], Tensor], nest: Any) -> Any:
    """Give each tensor of floats in `nest` this hook for the backward pass."""

    def attach(x: Any) -> Any:
        is_float = numbers([x], "float")
        return mapped(partial(rows.with_gradient_hook, hook), x) if is_float else x

    return map_leaves(attach, nest)


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Map over a nest, but return it as it is if the function changes nothing."""
    if not keras.tree.is_nested(nest):
        return function(nest)
    old = keras.tree.flatten(nest)
    new = list(map(function, old))
    return nest if all(map(is_, old, new)) else keras.tree.pack_sequence_as(nest, new)


def any_in_row(flags: Tensor) -> Tensor:
    return rows.sum(ops.cast(flags, "float32"), other_axes(flags)) > 0


def is_among(x: Tensor, values: tuple[int, ...]) -> Tensor:
    return reduce(or_, (x == value for value in values))


def how_many(flags: Tensor) -> Tensor:
    return ops.sum(ops.cast(flags, "float32"))


def in_any(flags: list[Tensor], count: Count) -> Tensor:
    """Say of each row whether any vector in `flags` is true for that row."""
    found = rows.positions(count) < 0
    for each in flags:
        found = found | rows.fitted(each, count)
    return found


def has_nonfinite(nest: Any, count: Count) -> Tensor:
    return in_any([any_in_row(~ops.isfinite(x)) for x in numbers(nest, "float")], count)


def has_nan(nest: Any, count: Count) -> Tensor:
    return in_any([any_in_row(x != x) for x in numbers(nest, "float")], count)


def may_have(x: Tensor, count: Count) -> bool:
    """Say whether `x` can have `count` rows. A trace may not know either number."""
    if not len(x.shape):
        return False
    counts = rows.count(x), count
    return not all(isinstance(n, int) for n in counts) or counts[0] == counts[1]


def copy_sources(is_kept: Tensor) -> Tensor:
    """Return, for each place in the batch, the position of the row to put there.

    A kept row stays. Copies of kept rows fill the other places, in turn, so that the
    batch keeps its variance.
    """
    is_out = ops.cast(~is_kept, "int32")
    turns = (rows.running_sum(is_out) - is_out) % ops.maximum(ops.sum(1 - is_out), 1)
    copies = rows.take(rows.order(is_out), turns)
    return ops.where(is_kept, rows.positions(rows.count(is_kept)), copies)


def rearranged(nest: Any, sources: Tensor) -> Any:
    """Fill each place with the row at its source. Tensors of other lengths stay."""
    count = rows.count(sources)
    shifts = sources - rows.positions(count)

    def take(x: Tensor) -> Tensor:
        own = rows.count(x)
        return rows.take(x, rows.positions(own) + rows.fitted(shifts, own))

    return map_batch(partial(_with_mask, take, count), nest)


def only(nest: Any, is_kept: Tensor) -> Any:
    """Return only the kept rows. This changes shapes, so it cannot be compiled."""
    count = rows.count(is_kept)
    kept = rows.positions(count)[is_kept]
    return map_batch(partial(_with_mask, lambda x: rows.take(x, kept), count), nest)


def _with_mask(function: Callable[[Tensor], Tensor], count: Count, x: Any) -> Any:
    """Apply `function` to a tensor with so many rows, and to its Keras mask."""
    if not may_have(x, count):
        return x
    mask = model_calls.mask_of(x)
    return model_calls.masked(function(x), mask if mask is None else function(mask))
