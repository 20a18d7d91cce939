"""Around a step on PyTorch, and outside any `torch.compile` of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import torch

from keras_clipada._backends.protocols.fit import Screen, StateCopies, Step, Watcher
from keras_clipada._backends.torch.ops import peek
from keras_clipada._backends.torch.taps import TorchTap
from keras_clipada._keras import internals, model_internals, model_link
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
        logs = step.run(batch)
        with torch.no_grad():
            verdict: Any = watcher.votes(before)
            if verdict is not None and _is_shared(model):
                verdict = _summed(verdict.float()) > 0
            watcher.restore(before, verdict)
            return watcher.logs(logs, before, verdict)

    return Step(step.phase, run, (*step.own, *watcher.own_variables()))


def screened(model: keras.Model, screen: Screen, step: Step) -> Step:
    def run(batch: Any) -> Any:
        with torch.no_grad():
            finding, tally = screen.examine(batch)
        total = _summed(tally) if _is_shared(model) else tally

        def take() -> Any:
            with screen.cleaned(finding, total) as rows:
                return step.run(rows)

        is_usable = screen.is_usable(total)
        if (is_known_usable := peek(is_usable)) is None:
            written = [
                *model_internals.written(model, step.phase == "train"),
                *step.own,
            ]
            buffers = [x for x in model.buffers() if x.is_floating_point()]
            logs = _undone_unless(is_usable, take, [v.value for v in written] + buffers)
        else:
            logs = take() if is_known_usable else None
        with torch.no_grad():
            screen.record(total)
            return screen.logs(logs, total)

    return Step(step.phase, run, (*step.own, *screen.own_variables()))


def function(model: keras.Model, step: Step) -> model_link.StepFunction:
    def steps(batches: Any) -> Any:
        for batch in batches:
            logs = step.run(batch)
        return logs

    return steps


def _undone_unless(
    condition: torch.Tensor, take: Callable[[], Any], written: list[torch.Tensor]
) -> Any:
    """A branch would have the host wait for the device."""
    written = [x.detach() for x in written]
    before = list(map(torch.empty_like, written))
    torch._foreach_copy_(before, written)
    logs = take()
    for x, old in zip(written, before, strict=True):
        torch.where(condition, x, old, out=x)
    return logs


def _is_shared(model: keras.Model) -> bool:
    # From Keras 3.16, which has this attribute, all processes take each step together.
    return hasattr(model, "ddp_model") and torch.distributed.is_initialized()


def _summed(x: Any) -> Any:
    torch.distributed.all_reduce(x)
    return x
