"""The rule behind `rate_cap`, which `docs/rate-cap.md` explains.

    cap   = constant * size / sqrt(the lesser of fan-in and fan-out) * boost
    share = min(1, cap / (peak rate * length of a step at a rate of 1))

A variable steps with its `share` of the rate. All tensors here have an entry for each
variable. The constants were chosen with `benchmarks/rates/`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from keras_clipada._backends import lists, ops
from keras_clipada._backends.protocols.runner import Action, Runner
from keras_clipada._clipping.norms import GradientNorms, Norms
from keras_clipada._clipping.sample import Sample
from keras_clipada._saving.variables import CapState
from keras_clipada._step.parts import Update
from keras_clipada._step.step_lengths import Lengths
from keras_clipada._types import Operand, Tensor, Variable

AUTO = 0.5
SAMPLE_SIZE = 256
_SMALLEST_FAN = 32
# The first steps all point the same way, so a rate that is capped also warms up.
_WARM_UP = 20
# A rate that changes by this factor at once is a new setting, and not a decay.
_JUMP = 20.0
# Limits are rounded to powers of this, so that PyTorch's kernels get few batches.
_LOG_SPACING = math.log(2) / 2
# The weight of one step in the running mean of lengths. The bounds keep it finite.
_LENGTH_PACE, _SHORTEST, _LONGEST = 0.1, 1e-20, 1e15

_CHECK_EVERY = 10
# How far the evidence of one check can move the boost, and how much leaves it as it is.
_BOOST_PACE, _MOST_EVIDENCE, _NEUTRAL_EVIDENCE = 0.3, 3.0, 0.5
# Weights that grow under a boost above e raise `size`, to this share of their own.
_GROWTH_SHARE = 0.3


class ShapeFactors(NamedTuple):
    """The parts of each variable's cap that depend only on its shape.

    Attributes:
        least_size: The usual size of a new kernel. It stands in for a smaller one.
        cap_per_size: The cap for weights of size 1.
    """

    least_size: np.ndarray
    cap_per_size: np.ndarray

    @classmethod
    def of(cls, fans: Sequence[tuple[int, int]], constant: float) -> "ShapeFactors":
        bounded = np.maximum(np.reshape(fans, (-1, 2)), _SMALLEST_FAN)
        return cls(bounded[:, 0] ** -0.5, constant / np.sqrt(bounded.min(axis=1)))


class Capping(NamedTuple):
    """The cap's part in one update. `action` must run before the weights move."""

    shares: Tensor
    action: Action
    for_host: list[Tensor]
    boost: Variable

    def share_of(self) -> Callable[[int], Operand]:
        """Return a lookup of shares. Call this in the branch that moves weights."""
        # A check reads the weights. XLA would copy them all, unless they move later.
        return lists.operands(ops.once_written(self.boost, self.shares, None))


@dataclass(frozen=True)
class RateCap:
    """Works out each variable's share of its rate, and keeps the cap up to date.

    Attributes:
        fans: Returns each fan-in and fan-out. The model may be unknown until the step.
        capped_share: Receives the share of the weights whose rate is lowered.
    """

    constant: float
    variables: Sequence[Variable]
    fans: Callable[[], Sequence[tuple[int, int]]]
    state: CapState
    capped_share: Variable
    runner: Runner

    def plan(self, measured: GradientNorms, rates: Tensor, new: Lengths) -> Capping:
        """Work out the shares of these rates, and write nothing."""
        state = self.state
        last = ops.read(state.last_rate)
        is_new = (rates > _JUMP * last) | (last > _JUMP * rates)
        peak = ops.where(is_new, rates, ops.maximum(ops.read(state.peak_rate), rates))

        updates = ops.read(state.updates)
        t = ops.cast(updates + 1, state.dtype)
        square_length = self._smoothed(new.now, t)
        lengths, warmth = ops.sqrt(square_length), ops.minimum(t / _WARM_UP, 1.0)
        base = self._base(ops.read(state.size))
        log_limit = ops.log(base / (lengths + _SHORTEST)) + ops.read(state.boost)
        limit = ops.exp((log_limit / _LOG_SPACING + 0.5) // 1 * _LOG_SPACING)
        shares = ops.where(peak > limit, limit * warmth / peak, 1.0)

        is_due = updates % _CHECK_EVERY == 0
        # `each` is cached, so it must not be made inside the check's branch.
        check = partial(self._check, measured, measured.each, peak * lengths)

        def store() -> None:
            self.runner.when(is_due, check)
            ops.add(state.updates, 1)
            ops.assign(state.peak_rate, peak)
            ops.assign(state.last_rate, rates)
            ops.assign(state.square_length, square_length)
            if new.mean_s is not None:
                ops.assign(state.mean_s, new.mean_s)
            parts = ops.where(shares < 1, self._vector(self._weight_shares), 0.0)
            ops.assign(self.capped_share, ops.sum(parts)[None])

        return Capping(shares, store, [shares, is_due], state.boost)

    def mean_squares(self, squares: Tensor) -> Tensor:
        """Return the sums of squares of the variables, each divided by its entries."""
        return squares / self._vector([max(count, 1) for count in self._counts])

    def current_sizes(self) -> Tensor:
        """Return each variable's root mean square, as sampled at the last check."""
        sizes = self._sizes(ops.read(self.state.sample))
        return ops.maximum(sizes, self._vector(self._shape_factors.least_size))

    def _smoothed(self, lengths: Operand, t: Tensor) -> Tensor:
        """Return the running mean of the squared lengths, with this step's."""
        if not isinstance(lengths, float):
            lengths = ops.minimum(lengths, _LONGEST)
        before = ops.read(self.state.square_length)
        return before + (lengths**2 - before) * ops.maximum(1 / t, _LENGTH_PACE)

    def _check(
        self, measured: GradientNorms, norms: Norms, longest_steps: Tensor
    ) -> None:
        """Raise the cap of a variable that is held back, and lower it again after.

        Sizes that simply followed the weights would rise with the steps' own noise,
        until a long run had no cap left.
        """
        state = self.state
        weights = self._sample.entries(list(map(ops.read, self.variables)), state.dtype)
        uphill = self._sample.direction(measured.gradients, norms)
        evidence = _evidence(-uphill * (weights - ops.read(state.sample)))
        log_norm = ops.log(measured.whole.value + _SHORTEST)
        usual = self._usual_log_norm(log_norm)
        # A model that knows its rows by heart asks for larger weights for ever.
        is_fading = (log_norm < usual - 1) & (log_norm < 0)
        evidence = ops.where(is_fading, ops.minimum(evidence, 0.0), evidence)

        size, now = ops.read(state.size), self._sizes(weights)
        is_first = ops.read(state.updates) == 0
        needed = ops.log(ops.maximum(longest_steps / self._base(size), 1.0))
        boost = ops.read(state.boost) + _BOOST_PACE * (evidence - _NEUTRAL_EVIDENCE)
        boost = ops.where(is_first, 0.0, ops.minimum(ops.maximum(boost, 0.0), needed))
        grown = ops.where(boost > 1, ops.maximum(size, _GROWTH_SHARE * now), size)
        ops.assign(state.size, ops.where(is_first, now, grown))
        ops.assign(state.boost, boost)
        ops.assign(state.sample, weights)
        ops.assign(state.log_norm, usual)

    def _usual_log_norm(self, log_norm: Tensor) -> Tensor:
        """Return the mean `log_norm` of all checks, including this one."""
        state, before = self.state, ops.read(self.state.log_norm)
        checks = ops.cast(ops.read(state.updates) // _CHECK_EVERY + 1, state.dtype)
        return before + (log_norm - before) / checks

    def _base(self, size: Tensor) -> Tensor:
        least_size, cap_per_size = map(self._vector, self._shape_factors)
        return ops.maximum(size, least_size) * cap_per_size

    def _sizes(self, sample: Tensor) -> Tensor:
        counts = self._vector([max(count, 1) for count in self._sample.counts])
        return ops.sqrt(ops.row_sums(sample * sample) / counts)

    def _vector(self, numbers: Sequence[float] | np.ndarray) -> Tensor:
        return ops.cast(numbers, self.state.dtype)

    @cached_property
    def _shape_factors(self) -> ShapeFactors:
        return ShapeFactors.of(self.fans(), self.constant)

    @cached_property
    def _sample(self) -> Sample:
        return Sample([tuple(v.shape) for v in self.variables], "variable", SAMPLE_SIZE)

    @cached_property
    def _counts(self) -> list[int]:
        return [math.prod(v.shape) for v in self.variables]

    @cached_property
    def _weight_shares(self) -> np.ndarray:
        return np.divide(self._counts, max(sum(self._counts), 1))


def with_capping(update: Update, capping: Capping | None) -> Update:
    if capping is None:
        return update
    return update._replace(
        actions=[capping.action, *update.actions],
        for_host=[*update.for_host, *capping.for_host],
    )


def _evidence(agreement: Tensor) -> Tensor:
    """Return how clearly each row's sum is above 0, in standard errors.

    An entry is positive if its weight has moved the way that the gradient still asks
    for. Steps that are too long overshoot, and make most entries negative.
    """
    error = ops.sqrt(ops.row_sums(agreement * agreement))
    evidence = ops.where(error > 0, ops.row_sums(agreement) / error, 0.0)
    return ops.clip(evidence, -_MOST_EVIDENCE, _MOST_EVIDENCE)
