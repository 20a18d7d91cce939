"""What Keras knows of the process, and does not make public."""

from types import SimpleNamespace

from keras.src.backend.common import stateless_scope
from keras.src.trainers.trainer import model_supports_jit

get_stateless_scope = stateless_scope.get_stateless_scope
in_stateless_scope = stateless_scope.in_stateless_scope


def allows_xla() -> bool:
    """Say whether Keras allows XLA: not on Apple's GPUs, nor under op determinism."""
    return model_supports_jit(SimpleNamespace(_flatten_layers=list))
