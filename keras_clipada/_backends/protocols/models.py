"""What a backend must supply to the diagnostics, which work on whole models."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import keras

from keras_clipada._types import Tensor

# Takes `(x, y, sample_weight)` as NumPy arrays, a scale for the loss and a factor for
# its gradients. Returns a matrix with |factor * g|^2 for each row and each variable,
# and with the row's scaled loss in one more column.
RowSquares: TypeAlias = Callable[[tuple[Any, Any, Any], float, float], Any]


def map_batch(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply `function` to each array of a batch, whose parts may be None."""
    return keras.tree.map_structure(lambda a: a if a is None else function(a), batch)


class ModelBackend(Protocol):
    """The names in each backend's `models.py`. Models run in inference mode."""

    def gradient_function(self, model: keras.Model, /) -> Callable[..., list[Tensor]]:
        """Return (x, y, sample_weight, scale=1) -> the gradients of scale * loss."""

    def gradients(
        self, function: Callable[[list[Any]], Tensor], values: list[Any], /
    ) -> list[Tensor]:
        """Differentiate a function of these values of variables."""

    def compiled(
        self,
        model: keras.Model,
        function: Callable[[Any], Any],
        /,
        as_in_step: bool = False,
    ) -> Callable[[Any], Any]:
        """Return a fast form of a function of a batch, which only reads the model.

        With `as_in_step`, it uses XLA if the model's train step does.
        """

    def row_squares(self, model: keras.Model, /) -> RowSquares:
        """Return a function that treats each row as a batch of its own."""
