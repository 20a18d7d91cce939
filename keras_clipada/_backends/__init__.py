"""The active backend: `ops` is a `protocol.Backend`, and `models` a `ModelBackend`.

The mathematics uses `ops` and infix operators, not `keras.ops`, which rounds float64
to float32 on JAX and PyTorch and costs several times as much a call on PyTorch.
"""

from typing import TYPE_CHECKING

from keras_clipada._extras import missing_extra

if TYPE_CHECKING:
    from keras_clipada._backends.model_protocol import ModelBackend
    from keras_clipada._backends.protocol import Backend

_SUPPORTED = ("tensorflow", "jax", "torch")

try:
    import keras
except ModuleNotFoundError as error:
    _missing = (error.name or "").partition(".")[0]
    if _missing not in _SUPPORTED:
        raise
    _advice = missing_extra(error, _missing)
    _advice.add_note("Or set KERAS_BACKEND to a backend that you have.")
    raise _advice from error

_NAME = keras.backend.backend()
if _NAME not in _SUPPORTED:
    raise ImportError(
        "keras-clipada runs on the Keras backends 'tensorflow', 'jax' and 'torch'. "
        f"Received: KERAS_BACKEND={_NAME!r}"
    )


def _load() -> "tuple[Backend, ModelBackend]":
    if _NAME == "tensorflow":
        from keras_clipada._backends import tensorflow, tensorflow_model

        return tensorflow, tensorflow_model
    if _NAME == "jax":
        from keras_clipada._backends import jax, jax_model

        return jax, jax_model
    from keras_clipada._backends import torch, torch_model

    return torch, torch_model


ops, models = _load()
