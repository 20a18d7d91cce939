"""A step on PyTorch, where Python decides on what it has read from the device."""

from collections.abc import Callable, Container
from typing import Any

from keras_clipada._backends.protocols.runner import Action, Decision, Runner
from keras_clipada._backends.torch import host
from keras_clipada._backends.torch.pieces import is_sharded
from keras_clipada._keras import internals
from keras_clipada._types import Gradients, Tensor


class TorchRunner(Runner):
    def reduce(self, gradients: Gradients, keeps_rows: Container[int]) -> Gradients:
        pairs = zip(gradients, internals.model_variables(self._optimizer), strict=True)
        return [_placed_like(v.value, g) if is_sharded(g) else g for g, v in pairs]

    def settle(self, decide: Callable[[bool], Decision]) -> None:
        # Asking first whether the norms overflowed would be a second wait, every step.
        for assume_no_overflow in (True, False):
            decision = decide(assume_no_overflow)
            with host.read_ahead([decision.holds, *decision.for_host]):
                if not assume_no_overflow or host.number(decision.holds):
                    decision.carry_out()
                    return

    def when(self, condition: Tensor, *actions: Action) -> None:
        if host.number(condition):
            for action in actions:
                action()


def _placed_like(weights: Any, gradient: Any) -> Tensor:
    """Finish the sum over processes, and keep the shard that this one updates."""
    if is_sharded(weights):
        return gradient.redistribute(placements=weights.placements)
    return gradient.full_tensor()
