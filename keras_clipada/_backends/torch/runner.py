"""A step on PyTorch, where Python decides on what it has read from the device."""

from collections.abc import Container, Sequence
from contextlib import AbstractContextManager
from typing import Any

from keras_clipada._backends.protocols.runner import Action, Runner
from keras_clipada._backends.torch import host
from keras_clipada._backends.torch.pieces import is_sharded
from keras_clipada._keras import internals
from keras_clipada._types import Condition, Gradients, Tensor


class TorchRunner(Runner):
    # Asking first whether the norms overflowed would be a second wait, every step.
    assumes_no_overflow = True

    def reduce(self, gradients: Gradients, keeps_rows: Container[int]) -> Gradients:
        pairs = zip(gradients, internals.model_variables(self._optimizer), strict=True)
        return [_placed_like(v.value, g) if is_sharded(g) else g for g, v in pairs]

    def read_ahead(self, tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
        return host.read_ahead(tensors)

    def when(self, condition: Condition, *actions: Action) -> None:
        if host.number(condition):
            for action in actions:
                action()


def _placed_like(weights: Any, gradient: Any) -> Tensor:
    """Finish the sum over processes, and keep the shard that this one updates."""
    if is_sharded(weights):
        return gradient.redistribute(placements=weights.placements)
    return gradient.full_tensor()
