"""Around a train step on PyTorch, and outside any `torch.compile` of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import torch

from keras_clipada._backends.protocols.fit import StateCopies, Watcher
from keras_clipada._keras import internals, model_link
from keras_clipada._types import Tensor, Variable


class _Buffer(NamedTuple):
    """A buffer of a PyTorch module, in the form of a Keras variable."""

    value: torch.Tensor
    dtype: str


class _Copy(NamedTuple):
    """`version` is PyTorch's count of the writes to `original`."""

    original: torch.Tensor
    version: int
    value: torch.Tensor


class _Copies(StateCopies):
    """Keeps one copy of each variable, which it renews only after a write."""

    def __init__(self) -> None:
        self._copies: dict[int, _Copy] = {}

    def foreign_state(self, layer: keras.Layer) -> list[list[Any]]:
        if not isinstance(layer, keras.layers.TorchModuleWrapper):
            return []
        return [
            [_Buffer(x, internals.dtype_of(x)) for x in module.buffers(recurse=False)]
            for module in layer.module.modules()
            if getattr(module, "track_running_stats", False)
        ]

    def take(self, variables: Sequence[Variable]) -> list[Tensor]:
        copies, renewed = [], []
        for variable in variables:
            x = variable.value
            copy = self._copies.get(id(x))
            if copy is None or self.is_written(variable, copy.value):
                room = torch.empty_like(x) if copy is None else copy.value
                copy = _Copy(x, x._version, room)
                renewed.append(copy)
            copies.append(copy)
        if renewed:
            originals, _, rooms = zip(*renewed, strict=True)
            torch._foreach_copy_(rooms, originals)
        self._copies = {id(copy.original): copy for copy in copies}
        return [copy.value for copy in copies]

    def is_written(self, variable: Variable, copy: Tensor) -> bool:
        x = variable.value
        # The kernels for normalization write to their buffers without counting it.
        if isinstance(variable, _Buffer) or id(x) not in self._copies:
            return True
        return x._version != self._copies[id(x)].version

    def may_hold(self, condition: Tensor) -> bool:
        # One wait costs a GPU less than a dozen kernels for each layer would.
        return bool(condition)


state_copies = _Copies


def watched(model: keras.Model, watcher: Watcher) -> model_link.TrainFunction:
    train_function = model.train_function

    def steps(batches: Any) -> Any:
        for batch in batches:
            with torch.no_grad():
                before = watcher.before()
                watcher.prepare()
            logs = train_function([batch])
            with torch.no_grad():
                verdict = _on_any_rank(model, watcher.votes(before))
                watcher.restore(before, verdict)
                logs = watcher.logs(logs, before, verdict)
        return logs

    return steps


def _on_any_rank(model: keras.Model, votes: Any) -> Tensor | None:
    # From Keras 3.16, which has this attribute, all processes take each step together.
    is_shared = hasattr(model, "ddp_model") and torch.distributed.is_initialized()
    if votes is None or not is_shared:
        return votes
    counts = votes.float()
    torch.distributed.all_reduce(counts)
    return counts > 0
