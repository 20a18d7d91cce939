"""A step on PyTorch, where Python decides on what it has read from the device."""

import gc
import sys
from collections.abc import Container, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras

from keras_clipada._backends.protocols.runner import Action, Runner
from keras_clipada._backends.torch import host
from keras_clipada._backends.torch.pieces import any_sharded, is_sharded
from keras_clipada._keras import internals
from keras_clipada._types import Condition, Gradients, Tensor, Variable


class TorchRunner(Runner):
    # Asking first whether the norms overflowed would be a second wait, every step.
    assumes_no_overflow = True

    _is_first_step = True

    def reduce(self, gradients: Gradients, keeps_rows: Container[int]) -> Gradients:
        variables = internals.model_variables(self._optimizer)
        if self._is_first_step:
            _check_not_fully_sharded(variables)
            self._is_first_step = False
        if not any_sharded(gradients):
            return gradients
        pairs = zip(gradients, variables, strict=True)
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


def _check_not_fully_sharded(variables: Sequence[Variable]) -> None:
    """Refuse layers under `fully_shard`, known by the new class that it gives them."""
    base = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    classes = tuple(base.__subclasses__()) if base else ()
    own = set(map(id, variables))
    for layer in gc.get_referrers(*classes) if classes else ():
        is_sharded_layer = type(layer) in classes and isinstance(layer, keras.Layer)
        if is_sharded_layer and own.intersection(map(id, layer.weights)):
            raise ValueError(
                "`fully_shard` replaces a layer's parameters, but Keras goes on with "
                "the old ones, so the processes would drift apart. Use "
                "`keras.distribution.ModelParallel` or `DistributedDataParallel`. "
                f"Received: the sharded layer {layer.name!r}"
            )
