"""Warns of a rate that is far above the cap, for an optimizer that has no cap.

The cap is that of new weights. The real ones are not read: a high rate inflates them.
"""

import math
import warnings
from collections.abc import Sequence

import keras
import numpy as np

from keras_clipada._keras import internals
from keras_clipada._step.rate_cap import AUTO, ShapeFactors
from keras_clipada.optimizers.base import ClipadaOptimizer, fans_of, fixed_lengths_of

_FAR_ABOVE = 10
_POINTS_OF_A_SCHEDULE = 33


def warn_of_high_rate(optimizer: ClipadaOptimizer, first: int, last: int) -> bool:
    """Warn of a high rate between two batch numbers, and say whether there was one."""
    for group, lengths in fixed_lengths_of(optimizer):
        rate = _highest_rate(group, first, last)
        if (times := rate * _length_over_cap(optimizer, lengths)) > _FAR_ABOVE:
            warnings.warn(
                f"The learning rate reaches {rate:.3g}. For half of the weights or "
                f'more, that is {times:.0f} times what `rate_cap="auto"` allows new '
                "weights. Such a rate can ruin a run, and clipping does not help. If "
                'the loss rises or stalls, pass `rate_cap="auto"` to '
                f"{type(optimizer).__name__}, or lower the rate.",
                RuntimeWarning,
                stacklevel=2,
            )
            return True
    return False


def _length_over_cap(optimizer: ClipadaOptimizer, lengths: Sequence[float]) -> float:
    """Return the median over all weights of step length / cap, at a rate of 1."""
    variables = internals.model_variables(optimizer)
    shapes = ShapeFactors.of(fans_of(optimizer), AUTO)
    ratios = lengths / (shapes.least_size * shapes.cap_per_size)
    order = np.argsort(-ratios)
    counts = np.cumsum([math.prod(variables[i].shape) for i in order])
    return float(ratios[order[np.searchsorted(counts, counts[-1] / 2)]])


def _highest_rate(group: keras.optimizers.Optimizer, first: int, last: int) -> float:
    rate = internals.given_rate(group)
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        batches = set(map(int, np.linspace(first, last, _POINTS_OF_A_SCHEDULE)))
        rates = [rate(keras.ops.convert_to_tensor(batch)) for batch in batches]
    else:
        rates = [group.learning_rate]
    return max(float(keras.ops.convert_to_numpy(each)) for each in rates)
