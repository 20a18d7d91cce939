"""The optimizers that `Clipped` is tested around: all of Keras', and a user's own."""

import inspect
from functools import partial

import keras
import pytest

OF_KERAS = {
    name: cls
    for name, cls in vars(keras.optimizers).items()
    if inspect.isclass(cls)
    and issubclass(cls, keras.optimizers.Optimizer)
    and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
}
HAS_GROUPS = hasattr(keras.optimizers, "MultiOptimizer")
needs_groups = pytest.mark.skipif(not HAS_GROUPS, reason="needs Keras 3.15")


@keras.saving.register_keras_serializable("tests")
class Averaging(keras.optimizers.Optimizer):
    """Steps along the mean of all gradients so far: it has a slot, and it counts."""

    def build(self, variables):
        super().build(variables)
        self.sums = [self.add_variable_from_reference(v, "sum") for v in variables]

    def update_step(self, gradient, variable, learning_rate):
        total = self.sums[self._get_variable_index(variable)]
        self.assign_add(total, gradient)
        count = keras.ops.cast(self.iterations + 1, variable.dtype)
        self.assign_sub(variable, total * learning_rate / count)


class Plain(keras.optimizers.Optimizer):
    """SGD, in a class that the package knows nothing about."""

    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, learning_rate * gradient)


def groups(default, others):
    """Return a `MultiOptimizer`. `others` maps a pattern for paths to an optimizer."""
    mapping = keras.optimizers.OptimizerMap(default, others)
    return keras.optimizers.MultiOptimizer(mapping)


def _two_groups(rate, **options):
    lion, adam = (OF_KERAS[name](rate, **options) for name in ("Lion", "Adam"))
    return groups(adam, {".*kernel": lion})


# Each takes a rate and Keras' options.
INNER = OF_KERAS | {
    "SGD-nesterov": partial(OF_KERAS["SGD"], momentum=0.9, nesterov=True),
    "Adam-amsgrad": partial(OF_KERAS["Adam"], amsgrad=True),
    "RMSprop-centered": partial(OF_KERAS["RMSprop"], momentum=0.5, centered=True),
    "subclass": Averaging,
    **({"MultiOptimizer": _two_groups} if HAS_GROUPS else {}),
}
