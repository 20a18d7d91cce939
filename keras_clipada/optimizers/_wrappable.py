"""What `Clipped` refuses to wrap, and why."""

from typing import Any

import keras

from keras_clipada._clipping.clip_config import KERAS_CLIPPING
from keras_clipada._keras import internals
from keras_clipada._step.step_lengths import KNOWN_KERAS
from keras_clipada.optimizers.base import ClipadaOptimizer


def check_wrappable(inner: Any, rate_cap: Any) -> None:
    """Raise a `ValueError` unless `Clipped` can keep its promises for `inner`."""
    if not isinstance(inner, keras.optimizers.Optimizer):
        raise ValueError(
            "`inner_optimizer` must be an instance of a Keras 3 optimizer, such as "
            f"`keras.optimizers.Lion()`. Received: inner_optimizer={inner!r}"
        )
    for member in internals.with_nested(inner):
        _check_member(member)
    for group in internals.groups(inner):
        if rate_cap is not None and not isinstance(group, KNOWN_KERAS):
            names = ", ".join(sorted(cls.__name__ for cls in KNOWN_KERAS))
            raise ValueError(
                "`rate_cap` must know how long the steps of `inner_optimizer` are. It "
                f"knows {names} and their subclasses. "
                f"Received: {type(group).__name__} with rate_cap={rate_cap!r}"
            )
    steps = {group.gradient_accumulation_steps for group in internals.groups(inner)}
    if len(steps) > 1:
        raise ValueError(
            "The groups of `inner_optimizer` are clipped and skipped together, so they "
            "must have the same `gradient_accumulation_steps`. Received: "
            + " and ".join(sorted(map(str, steps)))
        )


def _check_member(optimizer: keras.optimizers.Optimizer) -> None:
    name = type(optimizer).__name__
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise ValueError(
            "`inner_optimizer` cannot scale the loss dynamically: it would get clipped "
            "gradients, and never see an overflow. Wrap its own `inner_optimizer`. "
            "Under mixed_float16, `compile` then puts a LossScaleOptimizer around "
            f"`Clipped`. Received: {name}"
        )
    if isinstance(optimizer, ClipadaOptimizer):
        raise ValueError(
            "`inner_optimizer` cannot be from keras_clipada, whose optimizers guard "
            "their steps themselves. Use a class whose name starts with `Clip` without "
            f"a wrapper, or wrap one of Keras'. Received: {name}"
        )
    for form in KERAS_CLIPPING:
        if (level := getattr(optimizer, form)) is not None:
            raise ValueError(
                "`inner_optimizer` must not clip, or gradients would be clipped twice. "
                f"Give `{form}` to `Clipped` instead. On an optimizer that has "
                f"trained, first set `optimizer.{form} = None`. "
                f"Received: {name} with {form}={level!r}"
            )
