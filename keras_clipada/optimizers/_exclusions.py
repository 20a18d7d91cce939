"""Weight-decay exclusions in a form that can be saved; Keras forgets its own."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import keras

from keras_clipada._backends import internals
from keras_clipada._types import Variable

EXCLUSIONS_KEY = "exclude_from_weight_decay"


@dataclass
class Exclusions:
    """The arguments of `exclude_from_weight_decay`.

    A variable is saved as its position among the optimizer's variables. Before the
    optimizer is built there are no positions, and its layer's and its own name serve.
    """

    var_names: list[str] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    saved: list[int | str] = field(default_factory=list)

    def of(self, optimizer: keras.optimizers.Optimizer) -> "Exclusions":
        """Return those in force in one of Keras' optimizers, whoever has set them."""
        known = internals.model_variables(optimizer) or self.variables
        return Exclusions(*internals.exclusions(optimizer, known), self.saved)

    def restore(
        self, optimizer: keras.optimizers.Optimizer, variables: Iterable[Variable]
    ) -> None:
        """Turn saved references back into variables, before `optimizer` is built."""
        if not self.saved:
            return
        self.variables += [
            variable
            for position, variable in enumerate(variables)
            if position in self.saved or _label(variable) in self.saved
        ]
        self.saved = []
        optimizer.exclude_from_weight_decay(self.variables, self.var_names)

    def get_config(self, position: Callable[[Variable], int] | None) -> dict[str, Any]:
        references = list(self.saved)
        for variable in self.variables:
            try:
                references.append((position or _label)(variable))
            except KeyError:
                continue  # A frozen variable, which this optimizer never decays.
        return {"var_names": self.var_names, "saved": references}


def _label(variable: Variable) -> str:
    return "/".join(internals.path(variable).split("/")[-2:])
