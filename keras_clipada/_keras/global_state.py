"""What Keras knows of the process, and does not make public."""

from types import SimpleNamespace

from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.trainers.trainer import model_supports_jit

__all__ = ["allows_xla", "in_stateless_scope"]


def allows_xla() -> bool:
    """Keras turns XLA off on Apple's GPUs and under op determinism, for any layers."""
    return model_supports_jit(SimpleNamespace(_flatten_layers=list))
