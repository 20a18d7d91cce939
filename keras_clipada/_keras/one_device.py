"""Makes another Keras optimizer update one device, from gradients already summed.

Under a TensorFlow strategy, four methods of Keras' base class sum over replicas or
write to every device. Our step has done the first, and runs once on each device. So for
the length of a call, a class without those parts is put between an optimizer's own
class and that base. What the optimizer overrides stays in force, and its `super()`
reaches ours.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import keras
from keras.src.optimizers.base_optimizer import BaseOptimizer

from keras_clipada._types import Tensor, Variable


class _OneDevice(keras.optimizers.Optimizer):
    _apply_weight_decay = BaseOptimizer._apply_weight_decay
    _backend_increment_gradient_accumulators = (
        BaseOptimizer._backend_increment_gradient_accumulators
    )
    _overwrite_model_variables_with_average_value = (
        BaseOptimizer._overwrite_model_variables_with_average_value
    )

    def _backend_update_step(
        self,
        grads: Sequence[Tensor],
        trainable_variables: Sequence[Variable],
        learning_rate: Any,
    ) -> None:
        for gradient, v in zip(grads, trainable_variables, strict=True):
            # As in Keras, `update_step` gets TensorFlow's own variable.
            native = v.value if isinstance(v, keras.Variable) else v
            self.update_step(gradient, native, learning_rate)


@cache
def _for_one_device(cls: type) -> type:
    return type(cls.__name__, (cls, _OneDevice), {})


@contextmanager
def on_this_device(members: Sequence[keras.optimizers.Optimizer]) -> Iterator[None]:
    classes: list[type] = [type(member) for member in members]
    try:
        for member, cls in zip(members, classes, strict=True):
            object.__setattr__(member, "__class__", _for_one_device(cls))
        yield
    finally:
        for member, cls in zip(members, classes, strict=True):
            object.__setattr__(member, "__class__", cls)
