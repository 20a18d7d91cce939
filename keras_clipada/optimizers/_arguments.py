"""Which class takes which arguments, and the checks on their values."""

import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import keras

from keras_clipada import _checks
from keras_clipada._clipping.clip_config import KERAS_CLIPPING
from keras_clipada._clipping.levels import QuantileClipLevel, RelativeClipLevel
from keras_clipada._types import AccumulatorMode, ClipMode
from keras_clipada.optimizers._signatures import DEFAULT_VARIABLE, is_default

_CLIPPING = ["clip_level", "clip_mode", "skip_above"]
_EVERYWHERE = ["rate_cap", "skip_nonfinite", "track_variables", "jit_compile"]


class Variant(NamedTuple):
    """What a class's name fixes."""

    family: Literal["SGD", "AdaGrad", "Adam"]
    clips: bool = False
    reweights: bool = False
    delayed: bool = False

    def class_name(self) -> str:
        prefix = "Clip" * self.clips + "R" * self.reweights
        return prefix + self.family + "D" * self.delayed

    def arguments(self) -> list[str]:
        """Return the names that a class with this variant takes beyond Keras'."""
        names = ["beta_1", "learning_rate_multipliers", *_EVERYWHERE]
        if self.clips:
            names += _CLIPPING
        if self.reweights:
            names += ["eta"]
        if self.family != "SGD":
            names += ["b0", "accumulator_mode", "epsilon"]
        if self.family == "Adam":
            names += ["beta_2", "bias_correction"]
        return names


def _learning_rate(name: str, value: Any) -> Any:
    if callable(value):
        return value
    return _checks.number(name, value, "[0, inf)", ", or a Keras schedule")


def _clip_level(name: str, value: Any) -> Any:
    is_auto = isinstance(value, str) and value == "auto"
    schedule = keras.optimizers.schedules.LearningRateSchedule
    if is_auto or isinstance(
        value, QuantileClipLevel | RelativeClipLevel | schedule | None
    ):
        return value
    if isinstance(value, keras.Variable):
        if tuple(value.shape) or "float" not in value.dtype:
            raise _checks.rejected(name, "a scalar float, if it is a variable", value)
        return value
    others = (
        ', "auto", a QuantileClipLevel, a RelativeClipLevel, a Keras schedule, a '
        "keras.Variable, or None for no clipping"
    )
    return _checks.number(name, value, "(0, inf)", others)


def _multipliers(name: str, value: Any) -> Mapping[str, float]:
    if not isinstance(value, Mapping) or not all(isinstance(k, str) for k in value):
        raise _checks.rejected(name, "a dict from patterns (strings) to factors", value)
    for pattern in value:
        try:
            re.compile(pattern)
        except re.error as error:
            expected = (
                f"keyed by regular expressions, and {pattern!r} is none ({error})"
            )
            raise _checks.rejected(name, expected, value) from None
    return MappingProxyType(
        {k: _checks.number(f"{name}[{k!r}]", v, "[0, inf)") for k, v in value.items()}
    )


def _eta(name: str, value: Any) -> Any:
    if isinstance(value, str) and value == "lr_squared":
        return value
    return _checks.number(name, value, "[0, inf)", ', or "lr_squared"')


def _rate_cap(name: str, value: Any) -> Any:
    if isinstance(value, str) and value == "auto":
        return value
    return _checks.number(name, value, "(0, inf)", ', "auto", or None for no cap')


def _name(name: str, value: Any) -> str:
    if not isinstance(value, str) or "/" in value:
        raise _checks.rejected(name, "a string without '/'", value)
    return value


_Check: TypeAlias = Callable[[str, Any], Any]


def _within(interval: str) -> _Check:
    return lambda name, value: _checks.number(name, value, interval)


def _among(*allowed: Any) -> _Check:
    return lambda name, value: _checks.choice(name, value, allowed)


def _at_least(minimum: int) -> _Check:
    return lambda name, value: _checks.integer(name, value, minimum)


def _optional(check: _Check) -> _Check:
    return lambda name, value: None if value is None else check(name, value)


_OURS: dict[str, _Check] = {
    "clip_level": _clip_level,
    "clip_mode": _among(*get_args(ClipMode)),
    "skip_above": _optional(_within("[1, inf)")),
    "learning_rate_multipliers": _optional(_multipliers),
    "rate_cap": _optional(_rate_cap),
    "eta": _eta,
    # The square of b0 must fit float32.
    "b0": _within("[0, 1e19]"),
    "accumulator_mode": _among(*get_args(AccumulatorMode)),
    "beta_1": _within("[0, 1)"),
    "beta_2": _within("[0, 1)"),
    "epsilon": _within("[0, inf)"),
    "bias_correction": _checks.flag,
    "skip_nonfinite": _checks.flag,
    "track_variables": _checks.flag,
    "jit_compile": _among("auto", True, False),
}
_KERAS: dict[str, _Check] = {
    "learning_rate": _learning_rate,
    "weight_decay": _optional(_within("[0, inf)")),
    "use_ema": _checks.flag,
    "ema_momentum": _within("[0, 1]"),
    "ema_overwrite_frequency": _optional(_at_least(1)),
    "loss_scale_factor": _optional(_within("(0, inf)")),
    "gradient_accumulation_steps": _optional(_at_least(2)),
    "name": _optional(_name),
}


def own_arguments(scope: dict[str, Any]) -> dict[str, Any]:
    """Return all that an `__init__` was called with, from its `locals()`."""
    listed = {k: v for k, v in scope.items() if k in _OURS or k in _KERAS}
    return listed | scope["kwargs"]


def check_arguments(
    owner: str, variant: Variant, given: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return our arguments and Keras', as plain values, or raise a `ValueError`."""
    given = _without_unset_clipping(given)
    if variant.clips:
        given = _translate_keras_clipping(given)
    for name, value in given.items():
        if name not in _KERAS and name not in variant.arguments():
            raise ValueError(
                f"{owner} has no argument `{name}`. {_advice(variant, name)} "
                f"Received: {name}={value!r}"
            )
    return _checked(given, variant.delayed)


def check_wrapper_arguments(
    given: dict[str, Any],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Do as `check_arguments`, for `Clipped`."""
    given = _translate_keras_clipping(_without_unset_clipping(given))
    allowed = [*_CLIPPING, *_EVERYWHERE, "name"]
    for name, value in given.items():
        if name not in allowed:
            advice = (
                "Use a class that has, such as ClipAdamW, or wrap a "
                "`keras.optimizers.MultiOptimizer`."
                if name == "learning_rate_multipliers"
                else f"It takes: {', '.join(allowed)}. The rate and all other options "
                "are set on `inner_optimizer`."
            )
            raise ValueError(
                f"Clipped has no argument `{name}`. {advice} Received: {name}={value!r}"
            )
    return _checked(given, is_delayed=False)


def _checked(
    given: dict[str, Any], is_delayed: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    ours = {k: _OURS[k](k, v) for k, v in given.items() if k in _OURS}
    _check_together(ours, is_delayed)
    if (
        isinstance(ours.get("clip_level"), str)
        and given["clip_mode"] is DEFAULT_VARIABLE
    ):
        # "auto" takes one global norm unless it is given a mode: see `ClipConfig`.
        ours["clip_mode"] = None
    return ours, {k: _KERAS[k](k, v) for k, v in given.items() if k in _KERAS}


def _without_unset_clipping(given: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in given.items() if k not in KERAS_CLIPPING or v is not None}


def _translate_keras_clipping(given: dict[str, Any]) -> dict[str, Any]:
    forms = [name for name in KERAS_CLIPPING if name in given]
    if not forms:
        return given
    explicit = forms + [
        name for name in ("clip_level", "clip_mode") if not is_default(given[name])
    ]
    if len(explicit) > 1:
        received = ", ".join(f"{name}={given[name]!r}" for name in explicit)
        raise ValueError(
            "Set clipping either with `clip_level` and `clip_mode`, or with one of "
            f"`clipnorm`, `global_clipnorm` and `clipvalue`. Received: {received}"
        )
    form, rest = forms[0], dict(given)
    level = _checks.number(form, rest.pop(form), "(0, inf)")
    return rest | {"clip_level": level, "clip_mode": KERAS_CLIPPING[form]}


def _advice(variant: Variant, name: str) -> str:
    if name == "momentum":
        return (
            "For Keras' `SGD(learning_rate, momentum)`, use `beta_1=momentum` and "
            "`learning_rate / (1 - momentum)`."
        )
    if name == "initial_accumulator_value":
        return "Use `b0=sqrt(initial_accumulator_value)`."
    if name in (*_CLIPPING, *KERAS_CLIPPING):
        return f"To clip, use {variant._replace(clips=True).class_name()}."
    if name in ("beta_2", "bias_correction"):
        return "It belongs to the Adam family: use ClipAdam."
    if name in _OURS and variant.family == "SGD":
        return "For an adaptive step, use ClipRAdaGradD."
    if name == "eta":
        return f"To reweight, use {variant._replace(reweights=True).class_name()}."
    return f"It takes: {', '.join([*variant.arguments(), *_KERAS])}."


def _check_together(ours: dict[str, Any], is_delayed: bool) -> None:
    if ours.get("b0") == 0 and is_delayed:
        raise _checks.rejected("b0", "> 0: a delayed first step divides by it", 0.0)
    if ours.get("b0") == 0 and ours.get("eta") == 0:
        raise _checks.rejected("b0", "> 0 when `eta=0`, or b stays 0", 0.0)
    is_adaptive = isinstance(ours.get("clip_level"), str | QuantileClipLevel)
    if is_adaptive and ours["clip_mode"] in ("coordinate", "unit"):
        expected = f"'global' or 'variable' with clip_level={ours['clip_level']!r}"
        raise _checks.rejected("clip_mode", expected, ours["clip_mode"])
    if ours.get("skip_above") is not None and ours["clip_level"] is None:
        expected = "None with clip_level=None: it is a multiple of the level"
        raise _checks.rejected("skip_above", expected, ours["skip_above"])
