"""What Python learns of PyTorch's tensors. On an accelerator, each read is a wait."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice

import torch
from torch import Tensor

# The entries of the tensors that were read ahead, by the tensors' ids.
_known: ContextVar[Mapping[int, list[float]] | None] = ContextVar("known", default=None)


@contextmanager
def read_ahead(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Fetch scalars and vectors in one transfer, so `numbers` has them at no cost."""
    # A user's schedule can return a scalar that is on the host already.
    tensors = [x for x in tensors if x.device == tensors[0].device]
    entries = iter(torch.hstack(tensors).tolist())
    token = _known.set({id(x): list(islice(entries, x.numel())) for x in tensors})
    try:
        yield
    finally:
        _known.reset(token)


def known(x: Tensor) -> list[float] | None:
    """Return the entries of `x` if they were read ahead."""
    return (_known.get() or {}).get(id(x))


def numbers(x: Tensor) -> list[float]:
    return known(x) or x.reshape(-1).tolist()


def number(x: Tensor | float) -> float:
    return numbers(x)[0] if isinstance(x, Tensor) else x


def per_variable(x: Tensor, count: int) -> list[float]:
    """Return a vector's entries, or a scalar `count` times."""
    return numbers(x) if x.ndim else numbers(x) * count
