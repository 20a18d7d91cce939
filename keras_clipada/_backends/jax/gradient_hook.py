"""An identity whose gradient goes through a Python function in the backward pass.

`jax.custom_vjp` can do that too, but then refuses forward-mode differentiation, which a
physics-informed loss may apply to the model.
"""

from collections.abc import Callable
from typing import Any

from jax.extend import core
from jax.interpreters import ad, batching, mlir

from keras_clipada._types import Tensor


def attach(hook: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return _PRIMITIVE.bind(x, hook=hook)


def _identity(x: Any, hook: Any) -> Any:
    return x


_PRIMITIVE = core.Primitive("gradient_hook")
_PRIMITIVE.def_impl(_identity)
_PRIMITIVE.def_abstract_eval(_identity)
ad.deflinear2(_PRIMITIVE, lambda gradient, _, hook: [hook(gradient)])
batching.defvectorized(_PRIMITIVE)
mlir.register_lowering(_PRIMITIVE, lambda _, x, hook: [x])
