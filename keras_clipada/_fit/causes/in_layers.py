"""Causes that lie in the forward pass of a layer or another operation."""

from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeAlias

import keras
import numpy as np

from keras_clipada._backends import ops
from keras_clipada._fit.causes import cause
from keras_clipada._fit.causes.calls import Call
from keras_clipada._fit.causes.cause import SUSPECTS, Cause
from keras_clipada._fit.causes.in_weights import in_weights
from keras_clipada._fit.screening import batches
from keras_clipada._keras import internals, model_calls, model_internals

Place: TypeAlias = Literal["input", "output", "added loss"]

_FLOAT16_LIMIT = 65504.0
_FLOAT16 = "float16's range, which ends at 65,504"
_WIDER = "in a layer with `dtype='float32'`, or use 'mixed_bfloat16'."
_ALL_PADDING = (
    "Such a row is all padding, so a mean or a softmax over it divides by 0. Remove "
    "those rows, or keep one step of each unmasked."
)
_GROWING_STATE = (
    "Its state overflows, as it can with an activation such as 'relu'. Use the "
    "default, 'tanh', and scale the inputs."
)
_OVERFLOW = "Its numbers overflow. Scale its inputs, or bound what it computes."
_RECURRENT = keras.layers.RNN, keras.layers.Bidirectional
# Inputs of this size are reason enough for an overflow.
_LARGE = 1e10


class Sighting(NamedTuple):
    """A tensor that has `bad_entries`, in the flagged `rows` if it has rows."""

    call: Call
    place: Place
    tensor: Any
    rows: np.ndarray | None
    may_be_mask: bool
    largest_so_far: float


def bad_entries(x: np.ndarray) -> np.ndarray:
    # A mask can add a huge negative number.
    return ~np.isfinite(x) | (x > cause.HUGE)


def describe(sighting: Sighting) -> Cause:
    call, rows, x = sighting.call, sighting.rows, cause.as_array(sighting.tensor)
    subject, is_bad = cause.title(call.operation), bad_entries(x)
    what, where = cause.what_is_in(x[is_bad]), f", {cause.in_rows(rows)}"
    if x.ndim > 1 and not is_bad.reshape(-1, x.shape[-1]).any(axis=0).all():
        where = cause.in_columns(is_bad) + where
    is_half = internals.dtype_of(sighting.tensor) == "float16"

    if sighting.place == "added loss":
        subject = f"a term from `add_loss` or a regularizer in {subject}"
        return cause.told(subject, f"has {what}{where}", SUSPECTS, rows)
    if sighting.place == "output":
        return _in_output(sighting, f"is the first to give {what}{where}", is_half)
    if is_half and np.isinf(x).any() and sighting.largest_so_far > _FLOAT16_LIMIT:
        news = f"gets numbers up to {sighting.largest_so_far:.2g}{where}"
        remedy = f"That is beyond {_FLOAT16}. Scale them first, {_WIDER}"
        return cause.told(subject, news, remedy, rows)
    news = f"is the first to give {what}{where}, before it calls {subject}"
    remedy = SUSPECTS + f" Or a number is beyond {_FLOAT16}." * is_half
    return cause.told(cause.title(call.caller or call.operation), news, remedy, rows)


def _in_output(sighting: Sighting, news: str, is_half: bool) -> Cause:
    call, rows, layer = sighting.call, sighting.rows, sighting.call.operation
    layers = model_internals.layers(layer) if isinstance(layer, keras.Layer) else []
    if in_variable := in_weights(layers):
        return in_variable

    inputs = list(map(cause.as_array, batches.numbers(call.inputs, "float", "int")))
    entering = f"Its inputs there are {cause.span(inputs, rows)}."
    # Keras' own layers with weights fail only by overflowing.
    is_overflow = model_internals.is_safe(layer) and bool(layer.weights)
    if isinstance(layer, keras.layers.Embedding):
        remedy, is_overflow = _unknown_ids(layer, inputs[0]), False
    elif rows is not None and _is_all_masked(call, rows):
        remedy, is_overflow = _ALL_PADDING, False
    elif is_half and _is_finite_in_float32(call):
        remedy = (
            f"In float32 it is finite, so a number in it is beyond {_FLOAT16}, or is "
            f"rounded to 0. Compute it {_WIDER}"
        )
    elif is_overflow and isinstance(layer, _RECURRENT):
        remedy = f"{entering} {_GROWING_STATE}"
    elif is_overflow or _is_large([*inputs, cause.as_array(sighting.tensor)]):
        remedy, is_overflow = f"{entering} {_OVERFLOW}", True
    else:
        remedy = f"{entering} {SUSPECTS}"
    return cause.told(cause.title(layer), news, remedy, rows, is_overflow)


def _unknown_ids(layer: keras.layers.Embedding, ids: np.ndarray) -> str:
    unknown = np.unique(ids[(ids >= layer.input_dim) | (ids < 0)])
    return (
        f"It gets the id {cause.listed(unknown)}, but its `input_dim` is "
        f"{layer.input_dim}. Ids must run from 0 to one less than that."
    )


def _is_large(arrays: list[np.ndarray]) -> bool:
    return any((np.isfinite(x) & (abs(x) > _LARGE)).any() for x in arrays)


def _is_all_masked(call: Call, rows: np.ndarray) -> bool:
    named = [x for name, x in call.kwargs.items() if "mask" in name]
    attached = map(model_calls.mask_of, filter(cause.is_readable, call.inputs))
    for mask in filter(cause.is_readable, keras.tree.flatten([*named, *attached])):
        has_step = cause.by_row(cause.as_array(mask) != 0, len(rows))
        if has_step is not None and not has_step[rows].any():
            return True
    return False


def _is_finite_in_float32(call: Call) -> bool:
    def widened(x: Any) -> Any:
        return ops.cast(x, "float32") if batches.numbers([x], "float16") else x

    args, kwargs = batches.map_leaves(widened, (call.args, call.kwargs))
    scope = model_calls.in_float32(call.operation)
    # A layer may hold a constant in float16, and refuse to mix the two types.
    with suppress(Exception), keras.StatelessScope(), scope:
        results = batches.numbers(call.run(*args, **kwargs), "float")
        return all(np.isfinite(cause.as_array(x)).all() for x in results)
    return False
