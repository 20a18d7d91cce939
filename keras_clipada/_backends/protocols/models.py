"""What a backend must supply to the diagnostics, which work on whole models."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import keras

from keras_clipada._types import Tensor

# Takes `(x, y, sample_weight)` as NumPy arrays, and a factor for the gradients. Returns
# a matrix with |factor * g|^2 for each row of the batch and each variable.
RowSquares: TypeAlias = Callable[[tuple[Any, Any, Any], float], Any]
# The model's `train_function`. Its arguments differ between backends.
TrainFunction: TypeAlias = Callable[..., Any]


def map_batch(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply `function` to each array of a batch, whose parts may be None."""
    return keras.tree.map_structure(lambda a: a if a is None else function(a), batch)


class Watcher(Protocol):
    """Runs around each train step, inside whatever compiles it."""

    def before(self) -> Any:
        """Return a nest of tensors, which the other methods are given."""

    def is_nonfinite(self, before: Any) -> Tensor:
        """Say whether the step has spoiled this replica's state."""

    def restore(self, before: Any, is_nonfinite: Tensor) -> None:
        """Write to this replica's variables. `is_nonfinite` is the same on all."""

    def logs(self, logs: Any, is_nonfinite: Tensor) -> Any:
        """Return the step's logs as they are after `restore`."""


class ModelBackend(Protocol):
    """One module a backend has these names. Gradients are taken in inference mode."""

    def gradient_function(self, model: keras.Model, /) -> Callable[..., list[Tensor]]:
        """Return (x, y, sample_weight) -> the loss's gradients."""

    def row_squares(self, model: keras.Model, /) -> RowSquares:
        """Return a function that treats each row as a batch of its own."""

    def watched(self, model: keras.Model, watcher: Watcher, /) -> TrainFunction:
        """Return a copy of the model's `train_function`, with `watcher` in it."""
