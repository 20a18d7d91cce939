"""What the tests of the accelerator's path share."""

from functools import partial

import keras
import numpy as np

from helpers import BACKEND, make, problem, reference
from helpers.reference import CLASSES
from keras_clipada import ClipAdam, Clipped, ClipSGD, QuantileClipLevel


def pretend(monkeypatch):
    """Make the step take the path that it takes on a GPU."""
    if BACKEND == "torch":
        monkeypatch.setattr("torch.Tensor.is_cpu", False)
    elif BACKEND == "jax":
        monkeypatch.setattr("jax.lax.platform_dependent", lambda cuda, **_: cuda())
    else:
        import tensorflow as tf

        found, gpu = tf.config.list_logical_devices, tf.config.LogicalDevice("", "GPU")
        monkeypatch.setattr(
            tf.config,
            "list_logical_devices",
            lambda device_type=None: (
                [gpu] if device_type == "GPU" else found(device_type)
            ),
        )


def _wrapped(**options):
    return Clipped(keras.optimizers.Adam(), **options)


_CLIPPING = {name: partial(make, name) for name in CLASSES if CLASSES[name][1]}
_CLIPPING["Clipped"] = _wrapped
# Every class as it comes, every class that clips with "auto", and the other levels.
OPTIMIZERS = {
    **{name: partial(make, name) for name in CLASSES},
    "Clipped": _wrapped,
    **{
        f"{name}-auto": partial(build, clip_level="auto", skip_above=10)
        for name, build in _CLIPPING.items()
    },
    "decay": partial(ClipAdam, weight_decay=0.1, track_variables=True),
    "coordinate": partial(make, "ClipAdaGrad", clip_mode="coordinate"),
    "factored": partial(make, "ClipRAdaGradD", accumulator_mode="factored"),
    "factored-Adam": partial(ClipAdam, accumulator_mode="factored", weight_decay=0.1),
    "capped": partial(ClipAdam, 1.0, rate_cap="auto"),
    "no-epsilon": partial(ClipAdam, epsilon=0),
    "quantile": partial(
        ClipSGD, clip_level=QuantileClipLevel(0.5), clip_mode="variable"
    ),
    "unguarded": partial(ClipAdam, skip_nonfinite=False),
}


def eventful():
    """Return an optimizer, weights, gradients with a NaN and a spike, and the end."""
    chosen = {"learning_rate": 0.3, "clip_level": 0.8, "clip_mode": "variable"}
    chosen |= {"beta_1": 0.8, "beta_2": 0.9, "b0": 0.0, "epsilon": 0.01}
    chosen |= {"accumulator_mode": "coordinate", "bias_correction": True}
    chosen |= {"weight_decay": 0.1}
    weights, gradients = problem()
    gradients[1][0][0, 0] = 3e38
    expected = reference.run("ClipAdam", weights, gradients, **chosen)
    gradients.insert(3, [np.full_like(g, np.nan) for g in gradients[0]])
    return ClipAdam(**chosen), weights, gradients, expected
