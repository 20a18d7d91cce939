"""Around a step on PyTorch, and outside any `torch.compile` of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import torch

from keras_clipada._backends.protocols import fit
from keras_clipada._backends.protocols.models import map_batch
from keras_clipada._backends.torch.cross_entropy import PassesNan
from keras_clipada._backends.torch.ops import assign
from keras_clipada._backends.torch.pieces import any_sharded, gathered, is_sharded
from keras_clipada._keras import internals, model_link
from keras_clipada._types import Tensor, Variable


class _Step(fit.ModelStep):
    def function(self) -> model_link.StepFunction:
        def steps(batches: Any) -> Any:
            # Ctrl-C at the edge of a scope inside would leave gradients turned off.
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                for batch in batches:
                    logs = self.run(batch)
            return logs

        return steps

    def run(self, batch: Any) -> Any:
        with torch.set_grad_enabled(not self._wrapper):
            return super().run(batch)

    def inspect(self, examine: fit.Examine, batch: Any) -> tuple[Any, Tensor]:
        is_split = any_sharded(keras.tree.flatten(batch))
        finding, counts = examine(map_batch(gathered, batch) if is_split else batch)
        return finding, self.summed(counts, batch)

    @torch.enable_grad()
    def run_if(
        self, condition: Any, batch: Any, setup: fit.Setup, *tensors: Any
    ) -> Any:
        if not condition:
            return None
        with setup(*tensors) as rows:
            if any_sharded(keras.tree.flatten(batch)):
                rows = keras.tree.map_structure(_split_like, batch, rows)
            return self.run(rows)

    def summed(self, counts: Any, batch: Any) -> Tensor:
        # Under `ModelParallel`, each process sees all rows, as on JAX.
        is_apart = self._has_replicas() and not any_sharded(keras.tree.flatten(batch))
        return _summed(counts.clone()) if is_apart else counts

    def on_any_replica(self, conditions: Any) -> Tensor:
        return _summed(conditions.float()) > 0 if self._has_replicas() else conditions

    def can_stop_half_way(self) -> bool:
        return True

    def _find_keras_step(self) -> Callable[..., Any]:
        steps = getattr(self._model, f"{self._phase}_function")
        return lambda batch: steps([batch])

    def _has_replicas(self) -> bool:
        # From Keras 3.16, which has this attribute, all processes step together.
        return hasattr(self._model, "ddp_model") and torch.distributed.is_initialized()


def _split_like(part: Any, whole: Any) -> Any:
    if not is_sharded(part):
        return whole
    mesh = part.device_mesh
    return type(part).from_local(whole, mesh).redistribute(mesh, part.placements)


def _summed(x: Any) -> Any:
    torch.distributed.all_reduce(x)
    return x


class _Reader(fit.VariableReader):
    @torch.no_grad()
    def _read(self) -> Tensor:
        variables = self.variables()
        result, written = self.reading({n: v.value for n, v in variables.items()})
        for name, value in written.items():
            assign(variables[name], value)
        return result


class _Buffer(NamedTuple):
    """A buffer of a PyTorch module, in the form of a Keras variable."""

    value: torch.Tensor
    dtype: str


class _Copy(NamedTuple):
    """A copy of `original`, with PyTorch's count of the writes to that so far."""

    original: torch.Tensor
    version: int
    value: torch.Tensor


class _Copies(fit.StateCopies):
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


def _recording(
    model: Any, function: Any, arguments: Any, _: bool, batches: fit.Recorded
) -> Any:
    batches.append(lambda: arguments[0])
    return function(*arguments)


FIT = fit.FitBackend(_Step, _Reader, _Copies, _recording, [PassesNan()])
