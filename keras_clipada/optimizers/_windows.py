"""Gradient accumulation: each kind of `Window`."""

from collections.abc import Callable
from dataclasses import dataclass

from keras_clipada._backends import lists, ops
from keras_clipada._backends.protocol import Runner
from keras_clipada._types import Gradients, Tensor, Variable
from keras_clipada.optimizers._inner import Inner


def single_batch(batch: Gradients, when_full: Callable[[Gradients], None]) -> None:
    """No accumulation: each batch is a window."""
    when_full(batch)


@dataclass(frozen=True)
class OwnWindow:
    """Adds up the mean of `steps` batches in the optimizer's own variables."""

    steps: int
    sums: list[Variable]
    batch_count: Variable
    runner: Runner

    def __call__(
        self, batch: Gradients, when_full: Callable[[Gradients], None]
    ) -> None:
        lists.add_share(self.sums, batch, self.steps)

        def close() -> None:
            pairs = zip(batch, self.sums, strict=True)
            when_full([None if g is None else ops.read(total) for g, total in pairs])
            lists.clear(self.sums)

        self.runner.when(_is_last(self.batch_count, self.steps), close)


@dataclass(frozen=True)
class InnerWindow:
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

        def mean(position: int, last: Tensor) -> Tensor:
            earlier = ops.as_gradient(ops.read(sums[position]))
            if position in inner.overwritten:
                # For these, Keras keeps the largest value and not the sum.
                return ops.maximum(earlier, last)
            return earlier / steps + last / steps

        def close() -> None:
            means = [None if g is None else mean(i, g) for i, g in enumerate(batch)]
            lists.clear(sums)
            inner.count_batches(1 - steps)
            when_full(means)

        is_last = _is_last(inner.batch_count(), steps)
        inner.runner.when(~is_last, lambda: inner.apply(batch))
        inner.runner.when(is_last, close)


def _is_last(batch_count: Variable, steps: int) -> Tensor:
    return (ops.read(batch_count) + 1) % steps == 0
