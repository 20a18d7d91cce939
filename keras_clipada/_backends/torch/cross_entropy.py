"""PyTorch's binary cross-entropy raises an error where the other backends give NaN."""

import math
from typing import Any

import torch

from keras_clipada._backends.protocols.fit import ModelStep, StepWrapper
from keras_clipada._keras import patching

_STRICT = torch.nn.functional.binary_cross_entropy


class Lenient(torch.overrides.TorchFunctionMode):
    """Makes it give NaN, and no error, for any number outside [0, 1]."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if function not in (_STRICT, _passing_nan):
            return function(*args, **options)
        p, y, *others = args
        is_valid = (p >= 0) & (p <= 1) & (y >= 0) & (y <= 1)
        losses = _STRICT(p.where(is_valid, 0), y.where(is_valid, 0), *others, **options)
        return losses.where(is_valid if losses.ndim else is_valid.all(), math.nan)


class PassesNan(StepWrapper):
    """Makes it give NaN for NaN during a step, so that the optimizer can skip that."""

    def around(self, step: ModelStep, batch: Any) -> Any:
        # The replacement is one and the same function, which `torch.compile` can trace.
        with patching.intercepted(
            torch.nn.functional, _STRICT.__name__, _STRICT, lambda _: _passing_nan
        ):
            return step.run(batch)


def _passing_nan(input: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    # This is 0 where both are numbers. Elsewhere it and its gradient are NaN.
    marks = 0 * input * target
    is_number = marks == 0
    p, y = input.where(is_number, 0), target.where(is_number, 0)
    losses = _STRICT(p, y, *args, **kwargs)
    return losses + (marks if losses.ndim else marks.sum())
