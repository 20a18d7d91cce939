"""Many runs with one model, which then needs compiling only once."""

from collections.abc import Callable

import keras
import numpy as np


def restarter(model: keras.Model) -> Callable[[], None]:
    """Build the optimizer, and return a function that undoes all later training."""
    model.optimizer.build(model.trainable_variables)
    weights = model.get_weights()
    state = [np.array(v.numpy()) for v in model.optimizer.variables]

    def restart() -> None:
        model.set_weights(weights)
        model.optimizer.set_weights(state)

    return restart
