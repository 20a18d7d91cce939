"""What `step.py` times: variable shapes, and one step of each contender on them."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import keras
import numpy as np

from keras_clipada import ClipAdam, Clipped, ClipRAdaGradD, RelativeClipLevel

BACKEND = keras.backend.backend()
Shapes = list[tuple[int, ...]]
Step = Callable[[], Any]

_LAYER: Shapes = [
    *[(768, 12, 64), (12, 64)] * 3,
    *[(12, 64, 768), (768,), (768,), (768,)],
    *[(768, 3072), (3072,), (3072, 768), (768,), (768,), (768,)],
]
_POOLER: Shapes = [(768, 768), (768,)]


def _embeddings(vocabulary: int, width: int) -> Shapes:
    return [(vocabulary, width), (512, width), (2, width), (width,), (width,)]


SHAPES = {
    "albert": [*_embeddings(30000, 128), (128, 768), (768,), *_LAYER, *_POOLER],
    "bert": [*_embeddings(30522, 768), *_LAYER * 12, *_POOLER],
    "small": [(32, 32), (32,)] * 500,
    "tiny": [(32, 32), (32,)],
}


def draw(shapes: Shapes) -> list[Any]:
    """Return gradients in which every large variable is clipped at level 1."""
    rng = np.random.default_rng(0)
    return [keras.ops.array(0.01 * rng.standard_normal(s, "float32")) for s in shapes]


def _ones(shapes: Shapes) -> list[Any]:
    return [keras.Variable("ones", shape, "float32") for shape in shapes]


def _jax_step(update: Callable[[Any, Any], Any], state: Any, gradients: Any) -> Step:
    import jax

    compiled, held = jax.jit(update, donate_argnums=0), [state]

    def step() -> None:
        held[0] = jax.block_until_ready(compiled(held[0], gradients))

    return step


def _tensorflow_step(update: Callable[[Any], Any], gradients: Any, xla: bool) -> Step:
    import tensorflow as tf

    from keras_clipada._backends.tensorflow.runner import TensorFlowRunner

    def as_in_a_new_process(gradients: Any) -> None:
        # Otherwise the last contenders to be traced would get no XLA.
        TensorFlowRunner.spent_on_xla = 0
        update(gradients)

    compiled = tf.function(as_in_a_new_process, jit_compile=xla, autograph=False)
    return lambda: (compiled(gradients), tf.test.experimental.sync_devices())


def _torch_step(update: Step) -> Step:
    import torch

    def step() -> None:
        with torch.no_grad():
            update()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()

    return step


def keras_step(
    optimizer: Any, shapes: Shapes, gradients: Any, xla: bool = False
) -> Step:
    """Return the optimizer's step, run the way `fit` runs it."""
    variables = _ones(shapes)
    optimizer.build(variables)
    if BACKEND == "tensorflow":
        # `fit` turns XLA on by itself where there is a GPU.
        xla = xla or _tensorflow_has_gpu()
        return _tensorflow_step(lambda g: optimizer.apply(g, variables), gradients, xla)
    if BACKEND == "torch":
        return _torch_step(lambda: optimizer.apply(gradients, variables))
    state = [v.value for v in variables], [v.value for v in optimizer.variables]
    return _jax_step(
        lambda s, g: optimizer.stateless_apply(s[1], g, s[0]), state, gradients
    )


def _tensorflow_has_gpu() -> bool:
    import tensorflow as tf

    return bool(tf.config.list_physical_devices("GPU"))


def three_passes(shapes: Shapes, gradients: Any) -> Step:
    """Return x -= a * g, which reads two arrays and writes one."""
    x = [v.value for v in _ones(shapes)]
    if BACKEND == "torch":
        import torch

        return _torch_step(lambda: torch._foreach_add_(x, gradients, alpha=-0.1))
    if BACKEND == "jax":
        return _jax_step(
            lambda x, g: keras.tree.map_structure(lambda a, b: a - 0.1 * b, x, g),
            x,
            gradients,
        )

    def update(gradients: Any) -> None:
        for variable, gradient in zip(x, gradients, strict=True):
            variable.assign_sub(0.1 * gradient)

    return _tensorflow_step(update, gradients, xla=True)


def _optax(shapes: Shapes, gradients: Any) -> Step:
    import optax

    chain = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))
    x = [v.value for v in _ones(shapes)]

    def update(state: Any, gradients: Any) -> Any:
        changes, slots = chain.update(gradients, state[1])
        return optax.apply_updates(state[0], changes), slots

    return _jax_step(update, (x, chain.init(x)), gradients)


def _torch_fused(shapes: Shapes, gradients: Any) -> Step:
    import torch

    x = [v.value for v in _ones(shapes)]
    for parameter, gradient in zip(x, gradients, strict=True):
        parameter.grad = gradient.clone()
    adam = torch.optim.Adam(x, fused=True)
    return _torch_step(lambda: (torch.nn.utils.clip_grad_norm_(x, 1.0), adam.step()))


def _of(cls: Any, xla: bool = False, **options: Any) -> Callable[[Shapes, Any], Step]:
    return lambda shapes, gradients: keras_step(cls(**options), shapes, gradients, xla)


_Adam, _Adagrad = keras.optimizers.Adam, keras.optimizers.Adagrad
CONTENDERS = {
    "x -= a * g": three_passes,
    "ClipAdam": _of(ClipAdam),
    "ClipAdam, auto": _of(ClipAdam, clip_level="auto"),
    "Keras Adam": _of(_Adam, clipnorm=1.0),
    "Keras Adam, global": _of(_Adam, xla=True, global_clipnorm=1.0),
    "ClipRAdaGradD": _of(ClipRAdaGradD),
    "ClipRAdaGradD, auto": _of(ClipRAdaGradD, clip_level="auto"),
    "ClipRAdaGradD, coordinate": _of(ClipRAdaGradD, accumulator_mode="coordinate"),
    "ClipRAdaGradD, factored": _of(ClipRAdaGradD, accumulator_mode="factored"),
    "ClipAdam, factored": _of(ClipAdam, accumulator_mode="factored", beta_1=0),
    "Keras Adagrad": _of(_Adagrad, global_clipnorm=1.0),
} | {
    "tensorflow": {
        "Keras Adam, XLA": _of(_Adam, xla=True, clipnorm=1.0),
        "Keras Adagrad, XLA": _of(_Adagrad, xla=True, global_clipnorm=1.0),
    },
    "jax": {"Optax Adam": _optax} if find_spec("optax") else {},
    "torch": {"PyTorch fused Adam": _torch_fused},
}[BACKEND]


WRAPPED = {
    "Adam": _Adam,
    "Lion": keras.optimizers.Lion,
    "Lamb": keras.optimizers.Lamb,
    "Nesterov SGD": partial(keras.optimizers.SGD, momentum=0.9, nesterov=True),
}


def _decayed(cls: Any) -> Callable[[Shapes, Any], Step]:
    # Keras numbers the variables that have no name. This gives them nine rates.
    multipliers = {f"{digit}$": 0.9**digit for digit in range(1, 9)}
    return _of(cls, learning_rate_multipliers=multipliers)


def option_contenders(name: str) -> dict[str, Callable[[Shapes, Any], Step]]:
    """Return one of our classes as it comes, and with each option for fine-tuning."""
    cls = {"ClipAdam": ClipAdam, "ClipRAdaGradD": ClipRAdaGradD}[name]
    schedule = keras.optimizers.schedules.CosineDecay(1.0, 10_000)
    relative = RelativeClipLevel(0.001)
    options = {
        "rates by layer": _decayed(cls),
        "schedule": _of(cls, clip_level=schedule),
        "variable": _of(lambda: cls(clip_level=keras.Variable(1.0, trainable=False))),
        "`skip_above`": _of(cls, skip_above=1000),
        "by unit": _of(cls, clip_level=0.1, clip_mode="unit"),
        "relative": _of(cls, clip_level=relative),
        "relative, by unit": _of(cls, clip_level=relative, clip_mode="unit"),
    }
    return {name: _of(cls)} | {f"{name}, {k}": each for k, each in options.items()}


def wrapped_contenders(name: str) -> dict[str, Callable[[Shapes, Any], Step]]:
    """Return `Clipped` around an optimizer, and that optimizer's `global_clipnorm`."""
    cls = WRAPPED[name]
    contenders = {
        f"Clipped({name})": _of(lambda: Clipped(cls())),
        f"Keras {name}": _of(cls, global_clipnorm=1.0),
    }
    if BACKEND == "tensorflow":
        contenders[f"Keras {name}, XLA"] = _of(cls, xla=True, global_clipnorm=1.0)
    return contenders
