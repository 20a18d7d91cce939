"""Finds the first layer or operation that makes a row's numbers not finite."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import keras
import numpy as np

from keras_clipada._backends import ops
from keras_clipada._fit.causes import cause
from keras_clipada._fit.causes.calls import Call, following
from keras_clipada._fit.causes.cause import Cause
from keras_clipada._fit.causes.weights import in_weights
from keras_clipada._fit.screening import batches
from keras_clipada._keras import internals, model_calls, model_internals, patching

_FLOAT16_LIMIT = 65504.0
_FLOAT16 = "float16's range, which ends at 65,504"
# Inputs of this size are reason enough for an overflow.
_LARGE = 1e10
SUSPECTS = (
    "Look for a logarithm or a root of a number that is not positive, a division by 0, "
    "or `exp` of a large number, and clip what enters it."
)


class _Sighting(NamedTuple):
    """A tensor that is not finite, or is huge, in the flagged `rows`."""

    call: Call
    place: Literal["input", "output", "added loss"]
    tensor: Any
    rows: np.ndarray | None
    is_mask: bool
    largest_so_far: float


class ForwardSearch:
    """Watches one pass of a batch of `count` rows through the model."""

    def __init__(self, model: keras.Model, x: Any, count: int) -> None:
        self._model, self._count = model, count
        self._sightings: list[_Sighting] = []
        self._is_half = model_internals.computes_in_float16(model)
        self._largest = 0.0
        self._note_sizes(x)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with following(self._model, self._call), ExitStack() as hooks:
            for layer in model_internals.layers(self._model):
                handler = partial(self._add_loss, layer)
                hooks.enter_context(patching.intercepted(layer, "add_loss", handler))
            yield

    def first_cause(self, failing: np.ndarray) -> Cause | None:
        """Pass over what sound rows have too, as the infinities of a mask."""
        for sighting in self._sightings:
            if sighting.rows is None:
                is_sound = sighting.is_mask or not failing.all()
            else:
                is_sound = (sighting.rows & ~failing).any()
            if not is_sound:
                return _describe(sighting)
        return None

    def _call(self, call: Call) -> Any:
        self._look(call, "input", call.inputs)
        result = call.run(*call.args, **call.kwargs)
        self._look(call, "output", result)
        self._note_sizes(result)
        return result

    def _add_loss(self, layer: keras.Layer, add: Any, /, loss: Any) -> None:
        self._look(Call(layer, None, add, (), {}), "added loss", loss)
        add(loss)

    def _note_sizes(self, nest: Any) -> None:
        for x in batches.numbers(nest, "float32", "float64", "int") * self._is_half:
            if cause.is_readable(x):
                size = float(cause.as_array(ops.max(abs(x))))
                self._largest = max(self._largest, size)

    def _look(self, call: Call, place: Any, nest: Any) -> None:
        for x in filter(cause.is_readable, keras.tree.flatten(nest)):
            if "float" not in internals.dtype_of(x):
                continue
            if (
                cause.as_array(ops.sum_of_squares(ops.cast(x, "float32")))
                < cause.HUGE**2
            ):
                continue
            array = cause.as_array(x)
            if (is_bad := _is_bad(array)).any():
                rows, is_mask = (
                    cause.by_row(is_bad, self._count),
                    (array[is_bad] < 0).all(),
                )
                self._sightings.append(
                    _Sighting(call, place, x, rows, is_mask, self._largest)
                )


def _is_bad(x: np.ndarray) -> np.ndarray:
    # A mask can add a huge negative number.
    return ~np.isfinite(x) | (x > cause.HUGE)


def _describe(sighting: _Sighting) -> Cause:
    call, rows, x = sighting.call, sighting.rows, cause.as_array(sighting.tensor)
    subject, where, is_bad = (
        cause.title(call.operation),
        cause.in_rows(rows),
        _is_bad(x),
    )
    what = cause.what_is_in(x[is_bad])
    is_half = internals.dtype_of(sighting.tensor) == "float16"
    # Some columns tell more than all of them.
    has_sound_column = x.ndim > 1 and not is_bad.reshape(-1, x.shape[-1]).any(0).all()
    columns = cause.in_columns(is_bad) if has_sound_column else ""

    if sighting.place == "added loss":
        subject = f"a term from `add_loss` or a regularizer in {subject}"
        return Cause(
            subject,
            f"{cause.sentence(f'{subject} has {what}, {where}')} {SUSPECTS}",
            rows,
        )
    if sighting.place == "output":
        remedy, is_overflow = _remedy(call, rows, is_half, what)
        news = cause.sentence(
            f"{subject} is the first to give {what}{columns}, {where}"
        )
        own = (
            model_internals.layers(call.operation)
            if isinstance(call.operation, keras.Layer)
            else []
        )
        return in_weights(own) or Cause(subject, f"{news} {remedy}", rows, is_overflow)
    if is_half and np.isinf(x).any() and sighting.largest_so_far > _FLOAT16_LIMIT:
        news = cause.sentence(
            f"{subject} gets numbers up to {sighting.largest_so_far:.2g}{columns}, "
            f"{where}. That is beyond {_FLOAT16}"
        )
        remedy = "Scale them first, in a layer with `dtype='float32'`, or use 'mixed_bfloat16'."
        return Cause(subject, f"{news} {remedy}", rows)
    caller = cause.title(call.caller or call.operation)
    news = cause.sentence(
        f"{caller} is the first to give {what}, {where}, before it calls {subject}"
    )
    return Cause(
        caller, f"{news} {SUSPECTS}{f' Or it exceeds {_FLOAT16}.' * is_half}", rows
    )


def _remedy(
    call: Call, rows: np.ndarray | None, is_half: bool, what: str
) -> tuple[str, bool]:
    """Say what to do about a call's output, and whether that is an overflow."""
    layer = call.operation
    inputs = list(map(cause.as_array, batches.numbers(call.inputs, "float", "int")))
    if isinstance(layer, keras.layers.Embedding):
        ids = np.unique(inputs[0][abs(inputs[0] + 0.5) > layer.input_dim])
        return (
            f"It gets the id {cause.listed(ids)}, but its `input_dim` is "
            f"{layer.input_dim}. That must be more than the largest id."
        ), False
    if _has_empty_row(call, rows):
        return (
            "Such a row is all padding, so a mean or a softmax over it divides by 0. "
            "Remove those rows, or keep one step of each unmasked."
        ), False
    is_large = any((abs(x) > _LARGE).any() for x in inputs)
    is_growth = (
        model_internals.is_stock(layer) and bool(layer.weights)
        if isinstance(layer, keras.Layer)
        else False
    )
    if is_half and _is_finite_in_float32(call):
        return (
            f"In float32 it is finite, so a number in it is outside {_FLOAT16}, or is "
            "rounded to 0. Compute it in a layer with `dtype='float32'`, or use "
            "'mixed_bfloat16'."
        ), is_growth
    entering = f"Its inputs there are {cause.span(inputs, rows)}."
    if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional):
        return (
            f"{entering} Its state overflows, as it can with an activation such as "
            "'relu'. Use the default, 'tanh', and scale the inputs."
        ), True
    if (
        is_large
        or what not in ("NaN", "an infinity")
        or (is_growth and _is_large(layer))
    ):
        return (
            f"{entering} Its numbers overflow. Scale its inputs, or bound what it computes.",
            True,
        )
    return f"{entering} {SUSPECTS}", False


def _is_large(layer: keras.Layer) -> bool:
    return any((abs(cause.as_array(v)) > _LARGE).any() for v in layer.weights)


def _has_empty_row(call: Call, rows: np.ndarray | None) -> bool:
    named = [x for name, x in call.kwargs.items() if "mask" in name]
    masks = [*named, *map(model_calls.mask_of, filter(cause.is_readable, call.inputs))]
    for mask in filter(cause.is_readable, keras.tree.flatten(masks)):
        has_step = (
            None if rows is None else cause.by_row(cause.as_array(mask) != 0, len(rows))
        )
        if has_step is not None and not has_step[rows].any():
            return True
    return False


def _is_finite_in_float32(call: Call) -> bool:
    def widened(x: Any) -> Any:
        return ops.cast(x, "float32") if batches.numbers([x], "float16") else x

    # A layer may hold a constant in float16, and refuse to mix the two types.
    with (
        suppress(Exception),
        keras.StatelessScope(),
        model_calls.in_float32(call.operation),
    ):
        args, kwargs = batches.map_leaves(widened, (call.args, call.kwargs))
        results = batches.numbers(call.run(*args, **kwargs), "float")
        return all(np.isfinite(cause.as_array(x)).all() for x in results)
    return False
