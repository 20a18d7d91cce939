"""A batch as a nest of tensors, whose first axis is the rows."""

from collections.abc import Callable
from typing import Any

import keras

from keras_clipada._backends import ops, rows
from keras_clipada._backends.protocols.models import map_batch
from keras_clipada._backends.protocols.rows import Count
from keras_clipada._keras import internals, spying
from keras_clipada._types import Tensor


def as_tensors(batch: Any) -> tuple[Any, Count]:
    """Return the batch as dense tensors, and the number of its rows."""
    batch = map_batch(rows.dense, batch)
    parts = [x for x in keras.tree.flatten(batch) if x is not None]
    if others := {type(x).__name__ for x in parts if not rows.is_tensor(x)}:
        raise ValueError(
            "ClipRows swaps rows within a batch, so each part of a batch must be an "
            f"array or a tensor. Pad ragged rows. Received: {', '.join(sorted(others))}"
        )
    shapes = [tuple(x.shape) for x in parts]
    refusal = (
        "ClipRows swaps rows within a batch, so all parts of a batch must have the "
        f"rows on their first axis. Received: shapes {shapes}"
    )
    if () in shapes or len({shape[0] for shape in shapes} - {None}) > 1:
        raise ValueError(refusal)
    return batch, rows.shared_count(parts, refusal)


def numbers(nest: Any, *kinds: str) -> list[Tensor]:
    """Return the tensors in `nest` that have an axis, and a type such as "float"."""
    return [
        x
        for x in keras.tree.flatten(nest)
        if rows.is_tensor(x) and len(x.shape)
        if any(kind in internals.dtype_of(x) for kind in kinds)
    ]


def other_axes(x: Tensor) -> range:
    return range(1, len(x.shape))


def along_rows(vector: Tensor, x: Tensor) -> Tensor:
    """Return one value a row, in a shape that broadcasts against `x`."""
    return vector[(slice(None), *[None] * (len(x.shape) - 1))]


def any_in_row(flags: Tensor) -> Tensor:
    return rows.sum(ops.cast(flags, "float32"), other_axes(flags)) > 0


def in_any(flags: list[Tensor], count: Count) -> Tensor:
    """Say of each row whether one of these vectors flags it."""
    found = rows.positions(count) < 0
    for each in flags:
        found = found | rows.fitted(each, count)
    return found


def has_nonfinite(nest: Any, count: Count) -> Tensor:
    return in_any([any_in_row(~ops.isfinite(x)) for x in numbers(nest, "float")], count)


def taken(nest: Any, positions: Tensor) -> Any:
    """Return these rows of each tensor, and of its Keras mask."""
    return map_batch(_with_mask(lambda x: rows.take(x, positions)), nest)


def _with_mask(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(x: Any) -> Any:
        if not len(x.shape):
            return x
        mask = spying.mask_of(x)
        return spying.masked(function(x), mask if mask is None else function(mask))

    return apply
