"""The paper's rule as the updater: through `update_step`, or in a fused kernel."""

import numbers
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import keras

from keras_clipada._backends import ops
from keras_clipada._backends.protocols.fused import FusedUpdate
from keras_clipada._backends.protocols.runner import Action, Runner
from keras_clipada._clipping.norms import GradientNorms
from keras_clipada._clipping.rule_traits import RuleTraits, SgdStep
from keras_clipada._clipping.scaling import Scaling
from keras_clipada._keras.internals import is_decayed
from keras_clipada._saving.variables import AverageMasters, FactorSlots
from keras_clipada._step import step_lengths
from keras_clipada._step.accumulators import Margins, margins_before_clipping
from keras_clipada._step.averages import average_weights
from keras_clipada._step.parts import Update, Updater
from keras_clipada._step.rate_cap import Capping, RateCap, with_capping
from keras_clipada._step.rule_update import RuleUpdate, Shared
from keras_clipada._step.step_lengths import Lengths
from keras_clipada._step.weights import Decay
from keras_clipada._types import Operand, StepScalars, Tensor

# See `Update.actions`.
_VARIABLES_AN_ACTION = 50


class _Prepared(NamedTuple):
    measured: GradientNorms
    scaling: Scaling
    shared: Shared
    rate: Tensor
    shrinkage: Tensor
    capping: Capping | None


@dataclass(frozen=True)
class RuleUpdater(Updater):
    """Decays each variable, and calls the optimizer's `update_step` for it.

    Attributes:
        multipliers: Each variable's factor on the rate.
        clips: Whether there is a level.
        is_overridden: Whether `update_step` is a subclass's own.
    """

    optimizer: keras.optimizers.Optimizer
    rule_update: RuleUpdate
    average_masters: AverageMasters
    multipliers: Sequence[float]
    runner: Runner
    clips: bool
    is_overridden: bool
    cap: RateCap | None

    @cached_property
    def decay(self) -> Decay:
        optimizer, variables = self.optimizer, self.rule_update.weights.variables
        moves = decay_moves(optimizer)
        strength = 0.0 if moves else optimizer.weight_decay or 0.0
        if not (moves or strength):
            return Decay(strength, (False,) * len(variables))
        return Decay(strength, tuple(is_decayed(optimizer, v) for v in variables))

    def keeps_rows(self) -> Container[int]:
        is_dense = self.is_overridden or self.optimizer.gradient_accumulation_steps
        return () if is_dense else self.rule_update.row_wise

    def compile_key(self) -> Hashable:
        optimizer = self.optimizer
        return self.decay, optimizer.ema_momentum, optimizer.ema_overwrite_frequency

    def traits(self, scalars: StepScalars) -> RuleTraits:
        rule, variables = self.rule_update.rule, self.rule_update.weights.variables
        if rule.accumulator_mode is None or rule.eta == 0:
            top_rate = _times(scalars.rate, max(self.multipliers))
            return RuleTraits(sgd_step=SgdStep(top_rate, variables))
        return RuleTraits(ceiling=max(rule.b0, 1.0))

    def prepare(
        self, measured: GradientNorms, scaling: Scaling, scalars: StepScalars
    ) -> Update:
        rule_update, rate = self.rule_update, ops.cast(scalars.rate, measured.dtype)
        shrinkage = self.decay.shrinkage(scalars, rate, measured.dtype)
        shared = rule_update.prepare(measured, scaling, rate)
        capping = None
        if self.cap:
            capping = self._capping(self.cap, measured, scaling, shared, rate)
        prepared = _Prepared(measured, scaling, shared, rate, shrinkage, capping)
        square = None
        if not self.clips or rule_update.rule.accumulator_mode is not None:
            square = scaling.largest_square * ops.maximum(shared.now.weight, 1.0)
        now = shared.now
        for_host = [rate, shrinkage, shared.step_factor, now.weight, now.floor]
        optional = now.epsilon, shared.bound
        for_host += [x for x in optional if not isinstance(x, float | None)]
        actions = self._moves(prepared)
        actions.append(partial(rule_update.finish, shared))
        return with_capping(Update(actions, square, for_host), capping)

    def end_batch(self) -> None:
        if self.optimizer.use_ema:
            weights, masters = self.rule_update.weights, self.average_masters
            average_weights(self.optimizer, weights, masters, self.runner)

    def _capping(
        self,
        cap: RateCap,
        measured: GradientNorms,
        scaling: Scaling,
        shared: Shared,
        rate: Tensor,
    ) -> Capping:
        rule, now = self.rule_update.rule, shared.now
        if rule.steps_like_adam:
            lengths = Lengths(1.0)
        elif rule.accumulator_mode in ("coordinate", "factored"):
            squares, s = cap.mean_squares(scaling.squares), ops.read(cap.state.mean_s)
            lengths = step_lengths.with_slots(rule, now, squares, s)
        else:
            sizes = ops.sqrt(cap.mean_squares(scaling.squares))
            lengths = Lengths(sizes * (shared.step_factor * now.bias_m))
        rates = rate * ops.cast(self.multipliers, measured.dtype)
        capping = cap.plan(measured, rates, lengths)
        if rule.eta == "lr_squared" and shared.s is not None:
            # The square of a rate that was not used would stall all later steps.
            used = scaling.squares * capping.shares**2
            shared.s = self.rule_update.next_shared_s(measured, used, now)
        return capping

    def _factors(self, prepared: _Prepared, part: range) -> dict[int, Operand]:
        """Return the factors on the rate of these variables: multiplier and cap."""
        factors = {index: self.multipliers[index] for index in part}
        if prepared.capping is None:
            return dict(factors)
        share_of = prepared.capping.share_of()
        return {index: _times(share_of(index), k) for index, k in factors.items()}

    def _moves(self, prepared: _Prepared) -> list[Action]:
        count = len(self.multipliers)
        # A subclass may carry a tensor from one call of `update_step` to the next.
        size = count if self.is_overridden else _VARIABLES_AN_ACTION
        parts = (range(count)[start : start + size] for start in range(0, count, size))
        return [partial(self._move, prepared, part) for part in parts]

    def _move(self, prepared: _Prepared, part: range) -> None:
        measured, scaling, shared, *_ = prepared
        factors = self._factors(prepared, part)
        chosen = [g if i in part else None for i, g in enumerate(measured.values)]
        pairs = zip(measured.gradients, scaling.apply(chosen), strict=True)
        with self.rule_update.updating(shared, self._margins(prepared, part)):
            for index, (gradient, c) in enumerate(pairs):
                if gradient is None or c is None:
                    continue
                clipped = ops.with_values(gradient, c)
                move = partial(self._move_one, prepared, index, clipped, factors[index])
                if index in measured.only_if:
                    self.runner.when(measured.only_if[index], move)
                else:
                    move()

    def _margins(self, prepared: _Prepared, part: range) -> dict[int, Margins]:
        # A subclass may change the gradient on its way to the rule.
        slots = [] if self.is_overridden else self.rule_update.state.slots
        factors = {
            index: each.s
            for index, each in enumerate(slots)
            if index in part and isinstance(each.s, FactorSlots)
        }
        return margins_before_clipping(factors, prepared.measured, prepared.scaling)

    def _move_one(
        self, prepared: _Prepared, index: int, clipped: Tensor, factor: Operand
    ) -> None:
        weights = self.rule_update.weights
        if self.decay.applies[index]:
            weights.shrink(index, _times(prepared.shrinkage, factor))
        rate = _times(prepared.rate, factor)
        self.optimizer.update_step(clipped, weights.variables[index], rate)


class FusedUpdater(RuleUpdater):
    """Updates all variables in the backend's fused kernel, where that can."""

    def _moves(self, prepared: _Prepared) -> list[Action]:
        return [partial(self._move_all, prepared)]

    def _move_all(self, prepared: _Prepared) -> None:
        measured, scaling, shared, rate, shrinkage, _ = prepared
        rule, slots = self.rule_update.rule, self.rule_update.state.slots
        factors = self._factors(prepared, range(len(slots)))
        update = FusedUpdate(
            variables=self.rule_update.weights.variables,
            scaling=scaling.describe(measured.values),
            momentums=[each.m for each in slots],
            accumulators=[each.s for each in slots],
            masters=[each.master for each in slots],
            multipliers=list(map(float, factors.values())),
            decayed=self.decay.applies,
            shrinkage=shrinkage,
            rate=rate,
            step_factor=shared.step_factor,
            weight=shared.now.weight,
            floor=shared.now.floor,
            step_bound=shared.bound,
            beta_1=rule.beta_1,
            forget=rule.forget,
            epsilon=shared.now.epsilon,
            delayed=rule.delayed,
            is_adam=rule.is_adam,
        )
        if not (ops.fused_kernel and ops.fused_kernel(update)):
            self._move(prepared, range(len(slots)))


def decay_moves(optimizer: keras.optimizers.Optimizer) -> bool:
    """Say whether `weight_decay` is a variable or a tensor, to be read at each step."""
    return not isinstance(optimizer.weight_decay, numbers.Real | None)


def _times(x: Any, factor: Operand) -> Tensor:
    return x if isinstance(factor, float | int) and factor == 1 else x * factor
