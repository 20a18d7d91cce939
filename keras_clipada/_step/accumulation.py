"""Gradient accumulation: each kind of `Accumulation`."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial

import keras

from keras_clipada._backends import lists, ops
from keras_clipada._backends.protocols.runner import Runner
from keras_clipada._step.inner import Inner
from keras_clipada._types import Gradients, Tensor, Variable


def single_batch(batch: Gradients, when_full: Callable[[Gradients], None]) -> None:
    """No accumulation: each batch is a window."""
    when_full(batch)


@dataclass(frozen=True)
class OwnAccumulation:
    """Adds up the mean of `steps` batches in the optimizer's own variables."""

    steps: int
    sums: list[Variable]
    batch_count: Variable
    runner: Runner
    variables: Sequence[Variable]
    overwritten: Container[int]

    def __call__(
        self, batch: Gradients, when_full: Callable[[Gradients], None]
    ) -> None:
        lists.add_share(self.sums, batch, self.steps)

        def update(means: Gradients) -> None:
            when_full(means)
            # Keras constrains only the variables that have a gradient in this batch.
            for variable, last, mean in zip(self.variables, batch, means, strict=True):
                if last is None and mean is not None and variable.constraint:
                    ops.assign(variable, variable.constraint(ops.read(variable)))

        def close() -> None:
            means: Gradients = [ops.read(total) for total in self.sums]
            _hand_on(means, batch, self.overwritten, self.runner, update)
            lists.clear(self.sums)

        self.runner.when(_is_last(self.batch_count, self.steps), close)


@dataclass(frozen=True)
class InnerAccumulation:
    """Leaves all batches of a window but the last to an inner optimizer.

    It adds them up as it always does, so it can be wrapped in the middle of a window.
    At the last, the mean is taken out and its count goes back to the window's start.
    If the update is skipped, that is where it stays.
    """

    inner: Inner

    def __call__(
        self, batch: Gradients, when_full: Callable[[Gradients], None]
    ) -> None:
        inner, steps, sums = self.inner, self.inner.steps, self.inner.gradient_sums()

        def mean(position: int, last: Tensor | None) -> Tensor:
            earlier = ops.as_gradient(ops.read(sums[position]))
            if last is None:
                return earlier / steps
            if position in inner.overwritten:
                # For these, Keras keeps the largest value and not the sum.
                return ops.maximum(earlier, last)
            return earlier / steps + last / steps

        def close() -> None:
            means: Gradients = [mean(i, g) for i, g in enumerate(batch)]
            lists.clear(sums)
            inner.count_batches(1 - steps)
            _hand_on(means, batch, inner.overwritten, inner.runner, when_full)

        is_last = _is_last(inner.batch_count(), steps)
        inner.runner.when(~is_last, lambda: inner.apply(batch))
        inner.runner.when(is_last, close)


def _is_last(batch_count: Variable, steps: int) -> Tensor:
    return (ops.read(batch_count) + 1) % steps == 0


def _hand_on(
    means: Gradients,
    last: Gradients,
    overwritten: Container[int],
    runner: Runner,
    when_full: Callable[[Gradients], None],
) -> None:
    """Call `when_full` with None for each variable that had no gradient in the window.

    If it has none in the `last` batch, only its mean can tell. A compiled step cannot
    have a branch for each of these, so there it is all of them or none.
    """

    def including(late: Container[int]) -> None:
        pairs = enumerate(zip(last, means, strict=True))
        when_full([None if g is None and i not in late else x for i, (g, x) in pairs])

    unsure = {
        i: ops.any(mean != 0)
        for i, (g, mean) in enumerate(zip(last, means, strict=True))
        if g is None and mean is not None and i not in overwritten
    }
    if not unsure:
        return including(())
    had_some = ops.stack(list(unsure.values()))
    if ops.is_concrete(had_some):
        answers = zip(unsure, keras.ops.convert_to_numpy(had_some), strict=True)
        return including({i for i, answer in answers if answer})
    runner.when(ops.any(had_some), partial(including, unsure))
    runner.when(~ops.any(had_some), partial(including, ()))
