"""A note in a file of what an optimizer's variables mean.

Keras loads by position whenever the counts agree, so one optimizer's momentum could
become another's accumulator. The words below are in users' files: never change them.
"""

import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras

from keras_clipada._clipping.clip_config import ClipConfig
from keras_clipada._clipping.levels import QuantileClipLevel
from keras_clipada._keras import internals
from keras_clipada._keras.store_view import StoreView
from keras_clipada._saving.settings import SETTINGS_KEY, read_note, write_note

_KEY = "layout"
_NOTES = {_KEY, SETTINGS_KEY}


class Layout(NamedTuple):
    """The kinds of variable in a state. Equal `parts` mean that a state fits."""

    owner: str
    parts: list[str]

    def __str__(self) -> str:
        return f"{self.owner} ({', '.join(self.parts) or 'counts only'})"

    def save(self, store: Any) -> None:
        write_note(store, _KEY, json.dumps(self))

    def load(
        self,
        store: Any,
        optimizer: keras.optimizers.Optimizer,
        load: Callable[[Mapping[str, Any]], None],
    ) -> bool:
        """Call `load` with the variables in `store`, unless they mean something else.

        Return whether they were loaded. Files of plain Keras optimizers and of earlier
        releases have no note.
        """
        keys, saved = list(store.keys()), Layout(*read_note(store, _KEY) or self)
        if saved.parts != self.parts:
            found = f"the state of {saved}"
        elif _has_other_shapes(optimizer, store):
            found = "its state for variables of other shapes"
        else:
            load(StoreView(store, [key for key in keys if key not in _NOTES]))
            return not surplus(optimizer, store)
        warnings.warn(
            f"Skipping variable loading for the optimizer {self}, because the file has "
            f"{found}. The model's weights are loaded, and the optimizer stays as it "
            "was: a new one starts afresh.",
            stacklevel=2,
        )
        return False


def surplus(optimizer: keras.optimizers.Optimizer, store: Any) -> int:
    """Return how many more variables the file has than the optimizer has so far."""
    return sum(map(str.isdigit, store.keys())) - len(_numbered(optimizer))


def variable_count(store: Any) -> int:
    return len(set(store.keys()) - _NOTES)


def _has_other_shapes(optimizer: keras.optimizers.Optimizer, store: Any) -> bool:
    """Say whether shapes differ, as with a new head. Keras would fail half way."""
    pairs = () if surplus(optimizer, store) else enumerate(_numbered(optimizer))
    return any(store[str(i)].shape != tuple(v.shape) for i, v in pairs)


def _numbered(optimizer: keras.optimizers.Optimizer) -> list[keras.Variable]:
    """Return the variables that a file has under the keys "0", "1" and so on."""
    return getattr(optimizer, "inner_optimizer", optimizer).variables


def own_layout(
    optimizer: keras.optimizers.Optimizer, clip_config: ClipConfig
) -> Layout:
    level, mode = clip_config.constructor_level, clip_config.state_mode
    accumulator = getattr(optimizer, "accumulator_mode", None)
    squares = "means" if hasattr(optimizer, "beta_2") else "sums"
    parts = {
        "level variable": isinstance(level, keras.Variable),
        f"{mode} automatic level": isinstance(level, str),
        f"{mode} quantile level": isinstance(level, QuantileClipLevel),
        "momentum": optimizer.beta_1 > 0,
        f"{accumulator} {squares} of squares": accumulator,
        "rate cap": optimizer.rate_cap,
        "variable norms": optimizer.track_variables,
    }
    return _layout(type(optimizer).__name__, optimizer, parts)


def inner_layout(inner: keras.optimizers.Optimizer) -> Layout:
    """Return the layout inside `Clipped`, which checks its own variables by itself."""
    kinds = ", ".join(map(_kind, internals.groups(inner)))
    return _layout(f"Clipped {type(inner).__name__}", inner, {f"slots of {kinds}": 1})


def _layout(
    owner: str, optimizer: keras.optimizers.Optimizer, parts: dict[str, Any]
) -> Layout:
    has = internals.optional_state(optimizer)
    common = {
        "rate variable": has.rate,
        "decay variable": has.decay,
        "moving averages": has.averages,
        "gradient sums": has.sums,
    }
    return Layout(
        owner, [name for name, is_there in (parts | common).items() if is_there]
    )


def _kind(optimizer: keras.optimizers.Optimizer) -> str:
    """Return the class of Keras' that has made the slots: `Adam` for an `AdamW`."""
    names = [
        cls.__name__
        for cls in type(optimizer).__mro__
        if getattr(keras.optimizers, cls.__name__, None) is cls
    ]
    return names[-2:][0]  # The last is `Optimizer`.
