"""Ways to see and to change what happens during one call of a model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from keras_clipada._keras import model_internals
from keras_clipada._keras.global_state import get_stateless_scope
from keras_clipada._keras.patching import copy_with, intercepted, replaced

mask_of = get_keras_mask


def masked(x: Any, mask: Any) -> Any:
    if mask is not None:
        set_keras_mask(x, mask)
    return x


class ScratchScope(keras.StatelessScope):
    """A scope in which variables read as they do outside, and writes are dropped."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(collect_losses=True)
        if model_internals.has_own_loss(model):
            # Keras gives a regularizer None for a variable that the scope lacks.
            self.state_mapping = {id(v): v.value for v in model.trainable_weights}
        if outer := get_stateless_scope():
            self.state_mapping |= outer.state_mapping


def calls_of(
    layer: keras.Operation, handler: Callable[..., Any], decorate: Any = None
) -> AbstractContextManager[None]:
    """Intercept the method that does the work of a layer or another operation."""
    is_quantized = getattr(layer, "quantization_mode", None) is not None
    name = "quantized_call" if is_quantized else "call"
    return intercepted(layer, name, handler, decorate)


@contextmanager
def in_float32(operation: keras.Operation) -> Iterator[None]:
    """Have the `call` of a layer with mixed precision compute in float32."""
    is_layer = isinstance(operation, keras.Layer)
    wide = {"_dtype_policy": keras.DTypePolicy("float32")}
    with ExitStack() as changes:
        for layer in model_internals.layers(operation) if is_layer else []:
            changes.enter_context(replaced(layer, **wide))
        yield


def moments_of(
    layer: keras.layers.BatchNormalization, moments: Callable[[Any], Any]
) -> AbstractContextManager[None]:
    """Have the layer get its batch's mean and variance from `moments(inputs)`."""
    return intercepted(layer, "_moments", lambda _, inputs, mask: moments(inputs))


@contextmanager
def without_remat(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Run the layers of a `RematScope` plainly, so that their tensors can be seen."""

    def plain(_: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call

    with ExitStack() as hooks:
        for layer in layers:
            if layer._remat_mode:
                hooks.enter_context(intercepted(layer, "rematerialized_call", plain))
        yield


@contextmanager
def keeping_numbers(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Put back the Python numbers of the user's layers, such as a count of calls."""
    own = [vars(layer) for layer in layers if not model_internals.is_keras_own(layer)]
    before = [
        {k: v for k, v in each.items() if type(v) in (int, float)} for each in own
    ]
    try:
        yield
    finally:
        for attributes, numbers in zip(own, before, strict=True):
            attributes.update(numbers)


def losses_through(
    model: keras.Model, handler: Callable[..., Any], decorate: Any = None
) -> AbstractContextManager[None]:
    """Call `handler(loss, y, predictions, weights)` in place of each compiled loss."""
    group = model._compile_loss
    if group is None or not group.built:
        return nullcontext()
    entries = [e._replace(loss=partial(handler, e.loss)) for e in group._flat_losses]
    call = partial(type(group).call, copy_with(group, _flat_losses=entries))
    return intercepted(group, "call", lambda _, *args: call(*args), decorate)


def predictions_for_losses(
    model: keras.Model, change: Callable[[Any], Any], decorate: Any = None
) -> AbstractContextManager[None]:
    """Give the compiled losses `change(predictions)`. The metrics see no change."""
    if model._compile_loss is None:
        return nullcontext()

    def handler(call: Any, y: Any, predictions: Any, *others: Any) -> Any:
        return call(y, change(predictions), *others)

    return intercepted(model._compile_loss, "call", handler, decorate)


def build_by_calling(model: keras.Model, batch: Any, training: bool) -> None:
    """Build what TensorFlow's first step would, apart from the optimizer."""
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    compiled = filter(None, [model._compile_loss, model._compile_metrics])
    if all(part.built for part in [*model_internals.layers(model), *compiled]):
        return
    with keras.StatelessScope(), keeping_numbers(model_internals.layers(model)):
        predictions = model_internals.predict(model, x, training)
    with ScratchScope(model):
        model_internals.loss(model, x, y, predictions, weights)
        group = model._compile_metrics
        if group and y is not None and not group.built:
            group.build(y, predictions)
