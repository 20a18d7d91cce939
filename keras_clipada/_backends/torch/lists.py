"""On PyTorch, one kernel takes a whole list of tensors.

An accelerator would otherwise spend longer on launching kernels than in them. A CPU
keeps the loops where they make fewer passes over memory, and so do sharded tensors.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from keras_clipada._backends.protocols.lists import Lists, PerVariable, Positions
from keras_clipada._backends.torch import host
from keras_clipada._backends.torch.pieces import (
    ACCELERATOR_BATCH,
    any_sharded,
    batches,
    clamped,
    multiplied,
    replaced,
)
from keras_clipada._keras.global_state import in_stateless_scope
from keras_clipada._types import Gradients, Operand, Shape, Tensor, Variable


class TorchLists(Lists):
    def as_gradients(self, values: Sequence[Any]) -> Gradients:
        if _are_plain(values, "float32"):
            return list(values)
        halves = {
            i: torch.float32
            for i, x in enumerate(values)
            if isinstance(x, torch.Tensor) and x.element_size() == 2 and not x.is_sparse
        }
        return super().as_gradients(_cast_together(values, halves))

    def cast(self, values: Sequence[Any], dtypes: Sequence[str]) -> Gradients:
        if len(set(dtypes)) == 1 and _are_plain(values, dtypes[0]):
            return list(values)
        changes = {
            i: wanted
            for i, (x, dtype) in enumerate(zip(values, dtypes, strict=True))
            if x is not None and x.dtype != (wanted := getattr(torch, dtype))
        }
        cast = _cast_together(values, changes)
        return super().cast(cast, dtypes) if changes else cast

    def sums_of_squares(
        self, values: Gradients, dtype: str, factor: Tensor | None = None
    ) -> Tensor:
        filled = _without_empty(values)
        present = _present(filled)
        if not _on_accelerator(present):
            return super().sums_of_squares(values, dtype, factor)
        if factor is None:
            norms = list(torch._foreach_norm(present))
        else:
            norms = [
                norm
                for batch in batches(present, ACCELERATOR_BATCH)
                for norm in torch._foreach_norm(torch._foreach_mul(batch, factor))
            ]
        gap = self.ops.cast(0.0, dtype) if len(present) < len(values) else None
        return torch.stack(_spread(norms, filled, gap)).square()

    def exceeds(self, values: Gradients, bound: Operand) -> Tensor:
        filled = _present(_without_empty(values))
        if not _on_accelerator(filled):
            return super().exceeds(values, bound)
        return (torch.stack(torch._foreach_norm(filled, torch.inf)) > bound).any()

    def clip(self, values: Gradients, bound: Operand) -> Gradients:
        if not _on_accelerator(_present(values)):
            return super().clip(values, bound)
        return _spread(clamped(_present(values), host.number(bound)), values)

    def operands(self, x: Tensor) -> Callable[[int], Operand]:
        return host.numbers(x).__getitem__

    def multiply(self, values: Gradients, factors: PerVariable) -> Gradients:
        if any_sharded(values):
            return super().multiply(values, factors)
        return multiplied(values, host.per_variable(factors.tensor, len(values)))

    def needs_multiplying(self, factors: Tensor) -> bool:
        if (numbers := host.known(factors)) is not None:
            return set(numbers) != {1}
        return self.ops.peek(self.ops.any(factors != 1)) is not False

    def pick(
        self, wanted: Sequence[tuple[Any, Shape, Positions]], dtype: str
    ) -> list[Tensor]:
        gradients = [g for g, _, _ in wanted]
        if not _on_accelerator(gradients):
            return super().pick(wanted, dtype)
        picked, positions = list[Tensor](), (at for _, _, at in wanted)
        for batch in batches(gradients, ACCELERATOR_BATCH):
            places, start = list[int](), 0
            for g, at in zip(batch, positions, strict=False):
                places += [start + i for i in at]
                start += g.numel()
            flat = _flatten_dense_tensors(batch)
            picked += super().pick([(flat, (start,), tuple(places))], dtype)
        return picked

    def for_branching(self, *conditions: Tensor) -> list[bool]:
        # One wait costs a GPU less than the kernels that it saves.
        return torch.stack(conditions).tolist()

    def add_share(
        self, totals: Sequence[Variable], values: Gradients, count: int
    ) -> None:
        if in_stateless_scope() or not _on_accelerator(_present(values)):
            return super().add_share(totals, values, count)
        sums = [v.value for v, g in zip(totals, values, strict=True) if g is not None]
        torch._foreach_add_(sums, _present(values), alpha=1 / count)

    def clear(self, variables: Sequence[Variable]) -> None:
        if in_stateless_scope():
            return super().clear(variables)
        torch._foreach_zero_([v.value for v in variables])


def _present(values: Iterable[Any]) -> list[Any]:
    return [x for x in values if x is not None]


def _are_plain(values: Sequence[Any], dtype: str) -> bool:
    """Say quickly whether these are dense tensors of this type, as nearly always."""
    present = _present(values)
    return (
        set(map(type, present)) == {torch.Tensor}
        and {x.dtype for x in present} == {getattr(torch, dtype)}
        and not any(x.is_sparse for x in present)
    )


def _without_empty(values: Iterable[Any]) -> list[Any]:
    """Replace empty tensors by None, since a kernel for norms can refuse them."""
    return [x if x is not None and x.numel() else None for x in values]


def _spread(results: Iterable[Any], values: Gradients, gap: Any = None) -> list[Any]:
    """Return one result for each of `values` that is present, and `gap` for others."""
    each = iter(results)
    return [gap if x is None else next(each) for x in values]


def _on_accelerator(tensors: list[torch.Tensor]) -> bool:
    return {x.is_cpu for x in tensors} == {False} and not any_sharded(tensors)


def _cast_together(values: Sequence[Any], dtypes: dict[int, torch.dtype]) -> list[Any]:
    """Cast the values at these indices if they are on an accelerator."""
    groups = defaultdict(list)
    if _on_accelerator([values[i] for i in dtypes]):
        for index, dtype in dtypes.items():
            groups[values[index].dtype, dtype].append(index)
    cast = list(values)
    for (_, dtype), indices in groups.items():
        cast = replaced(cast, indices, partial(_copies, dtype=dtype))
    return cast


def _copies(tensors: list[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    room = tensors[0].new_empty(sum(x.numel() for x in tensors), dtype=dtype)
    copies = _unflatten_dense_tensors(room, tensors)
    torch._foreach_copy_(copies, tensors)
    return copies
