"""A step on JAX, which needs only its branches."""

from keras_clipada._backends.jax import branches
from keras_clipada._backends.protocols.runner import Action, Runner
from keras_clipada._types import Tensor


class JaxRunner(Runner):
    def when(self, condition: Tensor, *actions: Action) -> None:
        # The time to compile one branch grows with the square of its variables.
        for action in actions:
            branches.when(condition, action)
