"""How far the gradients of minibatches lie from the gradient of all rows."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_clipada._backends import models, ops, rows
from keras_clipada._backends.protocols.models import map_batch
from keras_clipada._keras import internals, model_internals, patching
from keras_clipada._types import Tensor
from keras_clipada.diagnostics._minibatches import Source


def noise_norms(
    model: keras.Model, source: Source, samples: int, verbose: bool
) -> tuple[list[float], float]:
    """Return the noise of up to `samples` draws, and the full gradient's norm."""
    progress = keras.utils.Progbar(
        len(source) + samples, verbose=int(verbose), unit_name="batch"
    )

    with measuring(model, source):
        gradient_of = partial(
            _unscaled, models.gradient_function(model), lower_scales(model)
        )
        full: list[Any] = [0.0] * len(model.trainable_variables)
        seen = 0
        for batch in source.everything():
            seen += batch.size
            pairs = zip(full, gradient_of(*batch.as_tensors()), strict=True)
            full = [mean + (g - mean) * (batch.size / seen) for mean, g in pairs]
            progress.add(1)
        full_norm = _norm(full)
        norms = []
        for batch in itertools.islice(source.draws(), samples):
            pairs = zip(full, gradient_of(*batch.as_tensors()), strict=True)
            norms.append(_norm([g - mean for mean, g in pairs]))
            progress.add(1)

    if len(norms) < samples:
        progress.update(len(source) + samples)
    return norms, full_norm


def lower_scales(model: keras.Model) -> list[float]:
    """Return the loss scales to try, in turn, for a gradient that is not finite.

    In float16 a sound gradient can overflow, and `fit` lowers its scale as well.
    """
    is_half = model_internals.computes_in_float16(model)
    return [2.0**-8, 2.0**-16, 2.0**-24] if is_half else []


def _unscaled(
    gradient_of: Callable[..., list[Tensor]], scales: list[float], *batch: Any
) -> list[Tensor]:
    gradients = gradient_of(*batch)
    for scale in scales:
        if math.isfinite(sum(float(ops.sum_of_squares(g)) for g in gradients)):
            break
        gradients = [g / scale for g in gradient_of(*batch, scale=scale)]
    return gradients


def check_model(model: keras.Model) -> None:
    if not getattr(model, "compiled", False):
        raise ValueError(
            "`model` must be compiled, so that it has a loss: call `compile`."
        )
    if not model_internals.has_call(model):
        raise ValueError(
            "`model` must have a `call` method, since its gradients come from calling "
            "it on the rows. Of a model with only a `train_step`, such as a GAN, "
            "compile and pass one part. "
            f"Received: a {type(model).__name__}, which has none"
        )


@contextlib.contextmanager
def measuring(model: keras.Model, source: Source) -> Iterator[None]:
    """Create the variables of a first call, and afterwards put the state back."""
    x, y, sample_weight = next(source.everything()).as_tensors()
    if not all(layer.built for layer in model_internals.layers(model)):
        with keras.StatelessScope():
            model(x, training=False)
    with _state_kept(model), rows.lenient():
        # A target that the loss refuses is for the measurement to find.
        blank = map_batch(keras.ops.zeros_like, y)
        model.compute_loss(x, blank, model(x, training=False), sample_weight)
    if not model.trainable_variables:
        raise ValueError("`model` has no trainable variables, so it has no gradient.")
    internals.check_real(model.trainable_variables)
    with _state_kept(model):
        yield


def _norm(gradients: list[Tensor]) -> float:
    norm = math.sqrt(sum(float(ops.sum_of_squares(g)) for g in gradients))
    if not math.isfinite(norm):
        raise ValueError(
            "A gradient is not finite, or its square overflows. Look for NaN or huge "
            "values in the data and the weights."
        )
    return norm


@contextlib.contextmanager
def _state_kept(model: keras.Model) -> Iterator[None]:
    variables = model.non_trainable_variables + model.metrics_variables
    before = [np.array(v.numpy()) for v in variables]
    with contextlib.ExitStack() as stack:
        # Rows come in any order and number here, so none has a state to start from.
        for layer in model_internals.layers(model):
            if isinstance(layer, keras.layers.RNN) and layer.built:
                stack.enter_context(patching.replaced(layer, stateful=False))
        for variable, value in zip(variables, before, strict=True):
            stack.callback(variable.assign, value)
        yield
