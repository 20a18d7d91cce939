"""A note in a file of the optimizer's settings, which tells one run from another."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

from keras_clipada._keras import internals

SETTINGS_KEY = "settings"
# One entry for our optimizer, and one for each that is inside it.
Settings: TypeAlias = list[dict[str, Any]]
# A user may change these to rescue a run, and a file does not overwrite them.
_FREE = (
    *("clip_level", "clip_mode", "skip_above", "rate_cap", "skip_nonfinite"),
    *("track_variables", "jit_compile", "name", "built"),
)


class SavedSettings(NamedTuple):
    """The settings at `compile`, and those that callbacks had changed at saving."""

    first: Settings
    changed: Settings
    has_lora: bool

    @classmethod
    def of(cls, first: Settings, now: Settings, has_lora: bool) -> "SavedSettings":
        changed = [
            {name: x for name, x in new.items() if x != old.get(name, x)}
            for old, new in zip(first, now, strict=False)
        ]
        return cls(first, changed, has_lora)

    def save(self, store: Any) -> None:
        text = json.dumps(self._asdict(), separators=(",", ":"), default=str)
        write_note(store, SETTINGS_KEY, text)

    @classmethod
    def load(cls, store: Any) -> "SavedSettings | None":
        """Return None for a file from before format 5, or of a Keras optimizer."""
        note = read_note(store, SETTINGS_KEY)
        return note and cls(**note)

    def difference(self, written: Settings) -> str | None:
        """Return the name of a setting whose value the saved run never had."""
        for own, first, changed in zip(written, self.first, self.changed, strict=False):
            last = first | changed
            for name, value in own.items():
                if name in first and value not in (first[name], last[name]):
                    return name
        return None


def write_note(store: Any, key: str, text: str) -> None:
    store[key] = np.frombuffer(text.encode(), "uint8")  # Keras saves only numbers.


def read_note(store: Any, key: str) -> Any:
    """Return the JSON value under `key`, or None if the file has none."""
    has_note = key in list(store.keys())
    return json.loads(np.asarray(store[key]).tobytes()) if has_note else None


def settings_of(
    optimizer: keras.optimizers.Optimizer, arguments: Mapping[str, Any]
) -> Settings:
    """Return the optimizer's settings. `get_config` would fail for some schedules."""
    own = {
        name: value
        for name, value in arguments.items()
        if name not in _FREE or isinstance(value, keras.Variable)
    }
    return [_plain(own), *map(_keras_settings, internals.rate_holders(optimizer))]


def _keras_settings(group: keras.optimizers.Optimizer) -> dict[str, Any]:
    attributes = {
        name: value
        for name, value in vars(group).items()
        if not (name.startswith("_") or name in _FREE or isinstance(value, list | dict))
    }
    rate = internals.given_rate(group)
    return _plain({"class": type(group).__name__, "learning_rate": rate} | attributes)


def _plain(value: Any) -> Any:
    """Return a value as JSON holds it, or else the name of its class."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
        return [type(value).__name__, _plain(vars(value))]
    if getattr(value, "shape", None) == ():
        return keras.ops.convert_to_numpy(value).item()
    return type(value).__name__
