"""What a preprocessing layer needs of Keras' private parts."""

from collections.abc import Callable
from typing import Any

import keras
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

# The base of the layers that also run in `tf.data`, on any backend. Its name varies.
DataLayer: Any = keras.layers.Normalization.__base__
# Whether Keras calls a layer only to learn its output's shape.
is_inferring_shapes = in_symbolic_scope


def after_each_assignment(variable: keras.Variable, action: Callable[[], Any]) -> None:
    """Call `action()` whenever a value is assigned, as by any way to load weights."""
    assign = variable.assign

    def assign_and_act(value: Any) -> Any:
        result = assign(value)
        action()
        return result

    vars(variable)["assign"] = assign_and_act
