"""What Keras knows of the process, and does not make public."""

from types import SimpleNamespace

import keras
from keras.src.backend.common import stateless_scope
from keras.src.trainers.trainer import model_supports_jit

get_stateless_scope = stateless_scope.get_stateless_scope
in_stateless_scope = stateless_scope.in_stateless_scope
_VERSION = tuple(map(int, keras.__version__.split(".")[:2]))


def allows_xla() -> bool:
    """Say whether Keras allows XLA: not on Apple's GPUs, nor under op determinism."""
    return model_supports_jit(SimpleNamespace(_flatten_layers=list))


def fetches_in_graph(steps_per_execution: int) -> bool:
    """Say whether `fit` on TensorFlow takes its batches inside a `tf.function`."""
    return steps_per_execution > 1 or _VERSION < (3, 16)
