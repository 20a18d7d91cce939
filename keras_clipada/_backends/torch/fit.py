"""Around a step on PyTorch, and outside any `torch.compile` of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import torch

from keras_clipada._backends.protocols.fit import (
    Decision,
    Screen,
    StateCopies,
    Step,
    Watcher,
)
from keras_clipada._backends.protocols.models import map_batch
from keras_clipada._backends.torch.pieces import any_sharded, gathered, is_sharded
from keras_clipada._backends.torch.taps import TorchTap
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
make_tap = TorchTap


def plain(model: keras.Model, phase: model_link.Phase) -> Step:
    steps = getattr(model, f"{phase}_function")
    return Step(phase, lambda batch: steps([batch]))


def watched(model: keras.Model, watcher: Watcher, step: Step) -> Step:
    def run(batch: Any) -> Any:
        with torch.no_grad():
            before = watcher.before()
            watcher.prepare()
        try:
            logs = step.run(batch)
            with torch.no_grad():
                verdict: Any = watcher.votes(before)
                if verdict is not None and _is_shared(model):
                    verdict = _summed(verdict.float()) > 0
                watcher.restore(before, verdict)
                return watcher.logs(logs, before, verdict)
        except BaseException:
            # After Ctrl-C, the layers may already have written their state.
            with torch.no_grad():
                watcher.restore_after_error(before)
            raise

    return Step(step.phase, run, (*step.own, *watcher.own_variables()))


def screened(model: keras.Model, screen: Screen, step: Step) -> Step:
    def run(batch: Any) -> Any:
        with torch.no_grad():
            # Under `ModelParallel`, each process sees all rows, as on JAX.
            parts = keras.tree.flatten(batch)
            is_split = any_sharded(parts)
            whole = map_batch(gathered, batch) if is_split else batch
            finding, total = screen.examine(whole)
            if _is_shared(model) and not is_split:
                total = _summed(total)
            # To undo a step later would take a copy of the weights. Waiting costs less.
            _, *conditions = screen.decide(total)
            decision = Decision(total, *torch.stack(conditions).tolist())

        logs = None
        if decision.is_usable:
            with screen.cleaned(finding, decision) as rows:
                if is_split:
                    rows = keras.tree.map_structure(_split_like, batch, rows)
                logs = step.run(rows)
        with torch.no_grad():
            screen.record(total)
            return screen.logs(logs, decision)

    return Step(step.phase, run, (*step.own, *screen.own_variables()))


def function(model: keras.Model, step: Step) -> model_link.StepFunction:
    def steps(batches: Any) -> Any:
        # Ctrl-C at the edge of a `no_grad` inside would leave gradients turned off.
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            for batch in batches:
                logs = step.run(batch)
        return logs

    return steps


def _split_like(part: Any, whole: Any) -> Any:
    if not is_sharded(part):
        return whole
    mesh = part.device_mesh
    return type(part).from_local(whole, mesh).redistribute(mesh, part.placements)


def _is_shared(model: keras.Model) -> bool:
    # From Keras 3.16, which has this attribute, all processes take each step together.
    return hasattr(model, "ddp_model") and torch.distributed.is_initialized()


def _summed(x: Any) -> Any:
    torch.distributed.all_reduce(x)
    return x
