"""What an optimizer gives the step, anew for each batch."""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from keras_clipada._backends.protocols.runner import Action
from keras_clipada._clipping.norms import GradientNorms
from keras_clipada._clipping.rule_traits import RuleTraits
from keras_clipada._clipping.scaling import Scaling
from keras_clipada._types import Gradients, StepScalars, Tensor

# Makes an update from gradients, and the `only_if` of their `GradientNorms`.
MakeUpdate: TypeAlias = Callable[[Gradients, Mapping[int, Tensor]], None]


class Update(NamedTuple):
    """An update that is ready to be applied.

    Attributes:
        actions: They move the weights, in order. JAX compiles several short branches
            much faster than a long one, so none may use a tensor that another made.
        largest_square: A bound on the squares that it stores, if they can overflow.
        for_host: What a kernel that runs from Python takes as Python numbers.
    """

    actions: Sequence[Action]
    largest_square: Tensor | None
    for_host: Sequence[Tensor] = ()


class Updater(Protocol):
    """Moves the weights along clipped gradients."""

    def keeps_rows(self) -> Container[int]:
        """Return the positions of the variables whose gradients may stay sparse."""
        return ()

    def compile_key(self) -> Hashable:
        """Return the Python values which, when they change, need a new trace."""
        return ()

    def traits(self, scalars: StepScalars) -> RuleTraits:
        """Say how the size of a gradient affects the step."""
        return RuleTraits()

    def prepare(
        self, measured: GradientNorms, scaling: Scaling, scalars: StepScalars
    ) -> Update:
        """Return the actions that would move the weights. Write nothing yet."""

    def end_batch(self) -> None:
        """Do what follows every batch, whether or not the weights were updated."""
        return


class Accumulation(Protocol):
    """Gathers the gradients of a window of batches."""

    def add(self, batch: Gradients, update: MakeUpdate) -> None:
        """Add a batch. If that fills the window, call `update` with its mean."""


class StepParts(NamedTuple):
    """Without an `accumulation`, each batch makes an update."""

    scalars: StepScalars
    accumulation: Accumulation | None
    updater: Updater
