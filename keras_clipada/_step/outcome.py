"""Whether an update is applied or skipped, and the notes on either."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from keras_clipada._backends import ops
from keras_clipada._backends.protocols.runner import Action, Runner
from keras_clipada._clipping.norms import Norms
from keras_clipada._clipping.plans import Plan
from keras_clipada._keras.internals import dtype_of
from keras_clipada._saving.variables import ClipperState
from keras_clipada._step.statistics import Statistics
from keras_clipada._types import Tensor, Variable


class Verdict(NamedTuple):
    """`enforce` takes an update's actions, and reads `for_host` to run or skip them."""

    for_host: Sequence[Tensor]
    enforce: Callable[[Sequence[Action]], None]


@dataclass(frozen=True)
class Guard:
    """An update that would store a square above `largest_square` is skipped too."""

    runner: Runner
    state: ClipperState
    statistics: Statistics
    skip_nonfinite: bool
    skip_above: float | None
    largest_square: float

    def judge(self, whole: Norms, plan: Plan, square: Tensor | None) -> Verdict:
        """Work out whether to skip, and write nothing."""
        is_taken = is_spike = None
        if self.skip_nonfinite:
            is_taken = plan.is_finite
            if square is not None:
                is_taken = is_taken & (square <= self.largest_square)
        if self.skip_above is not None:
            level = plan.level if plan.overall is None else plan.overall()
            # A level that follows the norms gives 0 until it has seen a few.
            is_over = (level > 0) & (whole.value > self.skip_above * level)
            is_taken = ~is_over if is_taken is None else is_taken & ~is_over
            is_spike = is_over & plan.is_finite
            after_spike = plan.after_spike() if plan.after_spike else plan.next_state
        if is_taken is None:
            return Verdict([], partial(self._always, whole))
        is_skipped = ~is_taken

        def enforce(actions: Sequence[Action]) -> None:
            is_nonfinite = is_skipped if is_spike is None else is_skipped & ~is_spike
            self.statistics.note_peak(whole, is_nonfinite)
            self.runner.when(is_taken, *actions)
            self.statistics.note_skip(is_skipped, is_nonfinite)
            if is_spike is not None:
                # Unless the level sees the norm, a lasting rise is skipped for ever.
                pairs = zip(after_spike, self.state.read(), strict=False)
                self.state.commit([ops.where(is_spike, new, old) for new, old in pairs])
                self.statistics.note_spike(is_spike, plan)

        return Verdict([is_taken, is_skipped], enforce)

    def _always(self, whole: Norms, actions: Sequence[Action]) -> None:
        self.statistics.note_peak(whole)
        for action in actions:
            action()


def largest_square(variables: Sequence[Variable]) -> float:
    """Return the largest number that the slots of all of these variables can hold."""
    is_wide = set(map(dtype_of, variables)) == {"float64"}
    return float(np.finfo("float64" if is_wide else "float32").max)
