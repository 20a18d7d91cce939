"""The active backend: `ops` for tensors, `lists` for one a variable, and `models`.

The mathematics uses `ops` and infix operators, not `keras.ops`, which rounds float64
to float32 on JAX and PyTorch and costs several times as much a call on PyTorch.
"""

from typing import TYPE_CHECKING

from keras_clipada._extras import missing_extra

if TYPE_CHECKING:
    from keras_clipada._backends.list_ops import Lists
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


def _load() -> "tuple[Backend, type[Lists], ModelBackend]":
    if _NAME == "tensorflow":
        from keras_clipada._backends import list_ops, tensorflow, tensorflow_model

        return tensorflow, list_ops.Lists, tensorflow_model
    if _NAME == "jax":
        from keras_clipada._backends import jax, jax_lists, jax_model

        return jax, jax_lists.JaxLists, jax_model
    from keras_clipada._backends import torch, torch_lists, torch_model

    return torch, torch_lists.TorchLists, torch_model


ops, _Lists, models = _load()
lists = _Lists(ops)
