"""Gradient accumulation: in our own classes, and in the optimizer inside `Clipped`."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import keras

from keras_clipada._backends import lists, ops
from keras_clipada._backends.protocols.runner import Runner
from keras_clipada._step.inner import Inner
from keras_clipada._step.parts import Accumulation, MakeUpdate
from keras_clipada._types import Gradients, Tensor, Variable


@dataclass(frozen=True)
class OwnAccumulation(Accumulation):
    """Adds up the mean of `steps` batches in the optimizer's own variables."""

    steps: int
    sums: list[Variable]
    batch_count: Variable
    runner: Runner
    variables: Sequence[Variable]
    overwritten: Container[int]

    def add(self, batch: Gradients, update: MakeUpdate) -> None:
        lists.add_share(self.sums, batch, self.steps)
        is_last = _is_last(self.batch_count, self.steps)
        self.runner.when(is_last, partial(self._close, batch, update))

    def _close(self, last: Gradients, update: MakeUpdate) -> None:
        means: Gradients = [ops.read(total) for total in self.sums]
        update = partial(self._update_and_constrain, last, update)
        _hand_on(means, last, self.overwritten, self.runner, update)
        lists.clear(self.sums)

    def _update_and_constrain(
        self,
        last: Gradients,
        update: MakeUpdate,
        means: Gradients,
        only_if: Mapping[int, Tensor],
    ) -> None:
        update(means, only_if)
        # Keras constrains only the variables that have a gradient in this batch.
        for index, variable in enumerate(self.variables):
            if last[index] is None and means[index] is not None and variable.constraint:
                constrained = variable.constraint(ops.read(variable))
                lists.assign_if(only_if.get(index, True), [(variable, constrained)])


@dataclass(frozen=True)
class InnerAccumulation(Accumulation):
    """Leaves all batches of a window but the last to an inner optimizer.

    That optimizer adds them up as usual, so it can be wrapped in mid-window. At the
    last batch we take out the mean, and set its count back to the window's start. If
    the update is skipped, the count stays there.
    """

    inner: Inner

    def add(self, batch: Gradients, update: MakeUpdate) -> None:
        inner = self.inner
        is_last = _is_last(inner.batch_count(), inner.steps)
        inner.runner.when(~is_last, partial(inner.apply, batch))
        inner.runner.when(is_last, partial(self._close, batch, update))

    def _close(self, last: Gradients, update: MakeUpdate) -> None:
        inner, sums = self.inner, self.inner.gradient_sums()
        means: Gradients = [self._mean(i, sums[i], g) for i, g in enumerate(last)]
        lists.clear(sums)
        inner.count_batches(1 - inner.steps)
        _hand_on(means, last, inner.overwritten, inner.runner, update)

    def _mean(self, position: int, total: Variable, last: Tensor | None) -> Tensor:
        earlier, steps = ops.as_gradient(ops.read(total)), self.inner.steps
        if last is None:
            return earlier / steps
        if position in self.inner.overwritten:
            # For these, Keras keeps the largest value and not the sum.
            return ops.maximum(earlier, last)
        return earlier / steps + last / steps


def _is_last(batch_count: Variable, steps: int) -> Tensor:
    return (ops.read(batch_count) + 1) % steps == 0


def _hand_on(
    means: Gradients,
    last: Gradients,
    overwritten: Container[int],
    runner: Runner,
    update: MakeUpdate,
) -> None:
    """Call `update` with None for each variable that had no gradient in the window.

    A variable with none in the `last` batch had one earlier if its mean is not 0. A
    compiled step cannot turn that into None, so it passes the condition to `update`.
    """
    unsure = {
        i: ops.any(mean != 0)
        for i, (g, mean) in enumerate(zip(last, means, strict=True))
        if g is None and mean is not None and i not in overwritten
    }
    if not unsure:
        return update(_present(means, last), {})
    had_some = ops.stack(list(unsure.values()))
    if ops.is_concrete(had_some):
        answers = zip(unsure, keras.ops.convert_to_numpy(had_some), strict=True)
        return update(_present(means, last, {i for i, answer in answers if answer}), {})
    runner.when(
        ops.any(had_some), partial(update, _present(means, last, unsure), unsure)
    )
    runner.when(~ops.any(had_some), partial(update, _present(means, last), {}))


def _present(means: Gradients, last: Gradients, also: Container[int] = ()) -> Gradients:
    """Keep the means that have a gradient in `last`, or a position in `also`."""
    pairs = enumerate(zip(last, means, strict=True))
    return [None if g is None and i not in also else mean for i, (g, mean) in pairs]
