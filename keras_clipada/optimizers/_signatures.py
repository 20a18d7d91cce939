"""The types and the defaults in the optimizers' signatures."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, TypedDict, cast

import keras

from keras_clipada._types import Mode

LearningRate: TypeAlias = (
    float | keras.optimizers.schedules.LearningRateSchedule | Callable[[], Any]
)
Eta: TypeAlias = float | Literal["lr_squared"]
RateCapArgument: TypeAlias = float | Literal["auto"] | None
Multipliers: TypeAlias = Mapping[str, float] | None


class WrapperOptions(TypedDict, total=False):
    """The options of Keras that are `Clipped`'s, and not its inner optimizer's."""

    clipnorm: float | None
    global_clipnorm: float | None
    clipvalue: float | None
    name: str | None


class _CommonOptions(TypedDict, total=False):
    use_ema: bool
    ema_momentum: float
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None
    name: str | None


class KerasOptions(_CommonOptions, total=False):
    """The options of every Keras optimizer, apart from clipping."""

    weight_decay: float | None


class ClipOptionsWithoutDecay(_CommonOptions, WrapperOptions, total=False):
    """For a class that lists `weight_decay` itself."""


class ClipOptions(KerasOptions, ClipOptionsWithoutDecay, total=False):
    """The options of every Keras optimizer."""


# Defaults that read as plain values, but can be told from the same value passed in:
# `clip_level=1.0, clipnorm=2.0` must be an error.
class _DefaultLevel(float):
    pass


class _DefaultMode(str):
    pass


DEFAULT_LEVEL: float = _DefaultLevel(1.0)
DEFAULT_GLOBAL = cast(Mode, _DefaultMode("global"))
DEFAULT_VARIABLE = cast(Mode, _DefaultMode("variable"))


def is_default(value: Any) -> bool:
    return isinstance(value, _DefaultLevel | _DefaultMode)
