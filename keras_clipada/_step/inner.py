"""Another Keras optimizer as the updater."""

from collections.abc import Container, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import keras

from keras_clipada._backends import lists, ops
from keras_clipada._backends.protocols.runner import Action, Runner
from keras_clipada._clipping.norms import GradientNorms
from keras_clipada._clipping.rule_traits import RuleTraits, SgdStep
from keras_clipada._clipping.scaling import Scaling
from keras_clipada._keras import internals, stages
from keras_clipada._keras.internals import dtype_of
from keras_clipada._saving.variables import AverageMasters
from keras_clipada._step import averages, step_lengths
from keras_clipada._step.parts import Update, Updater
from keras_clipada._step.rate_cap import Capping, RateCap, with_capping
from keras_clipada._step.step_lengths import SCALE_FREE, Lengths, friction
from keras_clipada._types import Gradients, Operand, StepScalars, Tensor, Variable

# These are linear in a row's entries, or square them, and write by adding. So a row's
# sum with zeros in its repeats gives the dense result, at the cost of those rows alone.
_TAKE_ROWS = (keras.optimizers.SGD, keras.optimizers.Adagrad)


@dataclass(frozen=True)
class Inner:
    """A built optimizer, with the groups of a `MultiOptimizer` taken as one.

    `overwritten` has the positions of variables whose gradient is their next value.
    """

    optimizer: keras.optimizers.Optimizer
    runner: Runner
    overwritten: Container[int]
    average_masters: AverageMasters

    @cached_property
    def variables(self) -> list[Variable]:
        return internals.model_variables(self.optimizer)

    @cached_property
    def groups(self) -> list[keras.optimizers.Optimizer]:
        """The optimizers that have variables to update."""
        return [group for group in internals.groups(self.optimizer) if group.built]

    @property
    def steps(self) -> int:
        """The number of batches in a window."""
        return self.groups[0].gradient_accumulation_steps or 1

    def batch_count(self) -> Variable:
        return internals.batch_count(self.groups[0])

    def count_batches(self, count: int) -> None:
        for optimizer in dict.fromkeys([self.optimizer, *self.groups]):
            ops.add(internals.batch_count(optimizer), count)

    def gradient_sums(self) -> list[Variable]:
        sums = {
            id(variable): total
            for group in self.groups
            for variable, total in zip(
                internals.model_variables(group),
                internals.gradient_sums(group),
                strict=True,
            )
        }
        return [sums[id(variable)] for variable in self.variables]

    def apply(
        self,
        gradients: Gradients,
        times: int = 1,
        only_if: Mapping[int, Tensor] | None = None,
        shares: Sequence[Operand] = (),
    ) -> None:
        """Call the optimizer with `times * gradients`, under any loss scale.

        Any `shares` are each variable's factor on the rate.
        """
        factor = times * (self.optimizer.loss_scale_factor or 1)
        values = [None if g is None else ops.split_rows(g)[0] for g in gradients]
        if factor != 1:
            values = [
                x if x is None or i in self.overwritten else x * factor
                for i, x in enumerate(values)
            ]
        values = lists.cast(values, list(map(dtype_of, self.variables)))
        ready = [
            None if g is None or x is None else ops.with_values(g, x)
            for g, x in zip(gradients, values, strict=True)
        ]
        with ExitStack() as stack:
            for group in self.groups:
                if self.average_masters.variables and group.use_ema:
                    advance = partial(self._advance_averages, group)
                    stack.enter_context(stages.averaging_with(group, advance))
                if shares:
                    share_of = partial(self._entry_for, shares)
                    dtype = internals.wide_dtype(self.variables)
                    stack.enter_context(stages.scaling_rates(group, share_of, dtype))
                if only_if:
                    run = partial(self._run_if_present, only_if)
                    stack.enter_context(stages.moving_through(group, run))
            self.runner.apply_inner(self.optimizer, ready, self.variables)

    def _advance_averages(self, group: keras.optimizers.Optimizer) -> None:
        values = list(map(ops.read, internals.model_variables(group)))
        averages.advance(group, self.average_masters, values)

    def _entry_for(self, entries: Sequence[Operand], variable: Variable) -> Operand:
        return entries[internals.index(self.optimizer, variable)]

    def _run_if_present(
        self, only_if: Mapping[int, Tensor], variable: Variable, action: Action
    ) -> None:
        position = internals.index(self.optimizer, variable)
        self.runner.when(only_if.get(position, True), action)


@dataclass(frozen=True)
class InnerUpdater(Updater):
    """Calls the optimizer's whole `apply`: its rate, decay, EMA and constraints.

    `updates` counts the updates that it has made inside `Clipped`.
    """

    inner: Inner
    updates: Variable
    cap: RateCap | None

    def keeps_rows(self) -> Container[int]:
        return {
            internals.index(self.inner.optimizer, variable)
            for group in self.inner.groups
            if type(group) in _TAKE_ROWS and self.inner.steps == 1
            for variable in internals.model_variables(group)
        }

    def compile_key(self) -> Hashable:
        return tuple(
            map(internals.compile_key, internals.with_nested(self.inner.optimizer))
        )

    def traits(self, scalars: StepScalars) -> RuleTraits:
        inner = self.inner
        if all(isinstance(group, SCALE_FREE) for group in inner.groups):
            through_wrapper = ops.read(self.updates) * inner.steps
            is_trained = ops.read(inner.batch_count()) > through_wrapper
            return RuleTraits(ceiling=1.0, is_trained=is_trained)
        if sgds := [g for g in inner.groups if isinstance(g, keras.optimizers.SGD)]:
            rates = [ops.as_gradient(sgd.learning_rate) / friction(sgd) for sgd in sgds]
            top_rate = reduce(ops.maximum, rates)
            return RuleTraits(sgd_step=SgdStep(top_rate, inner.variables))
        return RuleTraits()

    def prepare(
        self, measured: GradientNorms, scaling: Scaling, scalars: StepScalars
    ) -> Update:
        capping = self._capping(self.cap, measured, scaling) if self.cap else None
        apply = partial(self._apply, measured, scaling, capping)
        return with_capping(Update([apply], scaling.largest_square), capping)

    def _capping(
        self, cap: RateCap, measured: GradientNorms, scaling: Scaling
    ) -> Capping:
        """Take each variable's rate and length from the group that updates it."""
        inner, dtype, mean_s = self.inner, measured.dtype, None
        rates: Any = 0.0
        lengths: Any = 0.0
        for group in inner.groups:
            length: Operand | None = step_lengths.fixed_length(group)
            if length is None:
                squares = cap.mean_squares(scaling.squares)
                mean_s = ops.read(cap.state.mean_s) + squares
                sizes = cap.current_sizes()
                length = step_lengths.of_keras(group, squares, mean_s, sizes)
            is_own = ops.cast(internals.membership(group, inner.optimizer), dtype)
            # The update comes with the window's last batch, and is now at its first.
            rate = internals.rate_after(group, inner.steps - 1)
            rates = rates + is_own * ops.cast(ops.as_gradient(rate), dtype)
            lengths = lengths + is_own * length
        return cap.plan(measured, rates, Lengths(lengths, mean_s))

    def _apply(
        self, measured: GradientNorms, scaling: Scaling, capping: Capping | None
    ) -> None:
        inner = self.inner
        pairs = zip(measured.given, scaling.apply(measured.values), strict=True)
        clipped = [
            g if g is None or c is None else ops.with_values(g, c) for g, c in pairs
        ]
        if inner.steps > 1:
            # The window's sums are empty now: the last batch stands for them all.
            inner.count_batches(inner.steps - 1)
        shares = []
        if capping:
            shares = list(map(capping.share_of(), range(len(clipped))))
        inner.apply(clipped, inner.steps, measured.only_if, shares)
