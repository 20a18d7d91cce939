"""The level and mode in force: the constructor's, or those assigned in Keras' way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras

from keras_clipada import _checks
from keras_clipada._backends import ops
from keras_clipada._clipping.clippers import ClipLevel, make_clipper
from keras_clipada._clipping.given import GivenClipper
from keras_clipada._clipping.levels import MovingLevel
from keras_clipada._clipping.plans import Clipper
from keras_clipada._types import ClipMode, Tensor, Variable

# In the order in which Keras prefers them.
KERAS_CLIPPING: dict[str, ClipMode] = {
    "clipnorm": "variable",
    "global_clipnorm": "global",
    "clipvalue": "coordinate",
}


class Assigned(NamedTuple):
    """One of `KERAS_CLIPPING`, and its value. As in Keras, 0 is no clipping."""

    form: str
    level: float


@dataclass
class ClipConfig:
    """The constructor's level and mode, and any that were assigned afterwards.

    The constructor's level alone decides which variables the optimizer has.

    `given_mode` is None for `"auto"` in a class whose default is `"variable"`. That
    clips the global norm, but has the variables of `"variable"` mode, as its files do.
    """

    constructor_level: ClipLevel
    given_mode: ClipMode | None
    assigned: Assigned | None = None

    @property
    def constructor_mode(self) -> ClipMode:
        return self.given_mode or "global"

    @property
    def state_mode(self) -> ClipMode:
        return self.given_mode or "variable"

    @property
    def level(self) -> ClipLevel:
        if self.assigned is None:
            return self.constructor_level
        return self.assigned.level or None

    @property
    def mode(self) -> ClipMode:
        if self.assigned is None:
            return self.constructor_mode
        return KERAS_CLIPPING[self.assigned.form]

    def read(self, form: str) -> float | None:
        """Return the value of `clipnorm`, `global_clipnorm` or `clipvalue`."""
        is_in_force = self.mode == KERAS_CLIPPING[form]
        return self.level if is_in_force and isinstance(self.level, float) else None

    def assign(self, form: str, value: Any) -> None:
        """Set one of those three. None turns clipping off only if `form` is on."""
        if value is not None:
            value = _checks.number(form, value, "[0, inf)", ", or None")
        if value or self.read(form) is not None:
            self.assigned = Assigned(form, value or 0.0)

    def level_at(self, batch_count: Variable) -> Tensor | None:
        """Return a schedule's or a variable's value, or None for any other level."""
        level = self.level
        if not isinstance(level, MovingLevel):
            return None
        is_variable = isinstance(level, keras.Variable)
        return ops.as_gradient(level if is_variable else level(batch_count))

    def replacement(
        self, level_now: Tensor | None, variables: Sequence[Variable]
    ) -> Clipper | None:
        """Return the clipper for this step, unless it is the one made at build."""
        if level_now is not None:
            return GivenClipper(level_now, self.mode, variables)
        if self.assigned is None:
            return None
        return make_clipper(self.level, self.mode, variables)
