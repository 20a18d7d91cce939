"""The active backend: `ops`, `lists`, `make_runner`, `models`, `fit` and `rows`.

`protocols/` says what each does.

The mathematics uses `ops` and infix operators, not `keras.ops`, which rounds float64
to float32 on JAX and PyTorch and costs several times as much a call on PyTorch.
"""

from typing import TYPE_CHECKING

from keras_clipada._extras import missing_extra

if TYPE_CHECKING:
    from keras_clipada._backends.protocols.fit import FitBackend
    from keras_clipada._backends.protocols.lists import Lists
    from keras_clipada._backends.protocols.models import ModelBackend
    from keras_clipada._backends.protocols.ops import Backend
    from keras_clipada._backends.protocols.rows import RowBackend
    from keras_clipada._backends.protocols.runner import Runner

    _Parts = tuple[
        Backend, type[Lists], type[Runner], ModelBackend, FitBackend, RowBackend
    ]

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


def _tensorflow() -> "_Parts":
    from keras_clipada._backends.protocols.lists import Lists
    from keras_clipada._backends.tensorflow import fit, models, ops, rows, runner

    # XLA joins the kernels of the plain loops.
    return ops, Lists, runner.TensorFlowRunner, models, fit.FIT, rows


def _jax() -> "_Parts":
    from keras_clipada._backends.jax import fit, lists, models, ops, rows, runner

    return ops, lists.JaxLists, runner.JaxRunner, models, fit.FIT, rows


def _torch() -> "_Parts":
    from keras_clipada._backends.torch import fit, lists, models, ops, rows, runner

    return ops, lists.TorchLists, runner.TorchRunner, models, fit.FIT, rows


_load = {"tensorflow": _tensorflow, "jax": _jax, "torch": _torch}[_NAME]
ops, _Lists, make_runner, models, fit, rows = _load()
lists = _Lists(ops)
