"""Gives a keras-hub task that is being loaded the optimizer that it was saved with.

Keras does not compile a loaded model whose class has its own `compile`, since it cannot
know that method's arguments. A task's only fills in defaults, and the file has what it
then gave to Keras.
"""

import warnings
from typing import Any

import keras

from keras_clipada._keras import lora

_TWO_LINES = (
    "call `task.compile(your_optimizer)` as for the saved run, and then "
    '`task.load_weights("task.keras")`.'
)


def advice_for(model: keras.Model | None) -> str:
    """Return what to add to an error about the optimizer of a model that is a task."""
    if not _is_task(model):
        return ""
    return (
        "\nA keras-hub task has Keras' Adam after `from_preset`, and after a "
        f"`load_model` that could not restore ours. To resume it, {_TWO_LINES}"
    )


def warn_of_lost_state(model: keras.Model, had_lora: bool) -> None:
    """Explain, for a task, why its file has the state of other variables."""
    if not _is_task(model):
        return
    if had_lora and not lora.has_adapters(model):
        cause = (
            "saves LoRA's adapters merged into its kernels, and comes back without "
            "them. To resume it, call `task.backbone.enable_lora` as before"
        )
    else:
        cause = (
            "forgets which of its layers were frozen, and which had LoRA. To resume "
            "it, set them up as before"
        )
    warnings.warn(
        f"The optimizer's state was not loaded. A keras-hub task {cause}, {_TWO_LINES}",
        stacklevel=2,
    )


def saved_arguments(model: keras.Model, config: dict[str, Any]) -> dict[str, Any]:
    """Return a task's arguments for Keras' own `compile`, or none."""
    if not _is_from_hub(type(model).compile):
        return {}
    try:
        return keras.saving.deserialize_keras_object(config)
    except (TypeError, ValueError):
        # A loss or a schedule is unknown here. Keras opens such a file, and warns.
        return {}


def _is_task(model: keras.Model | None) -> bool:
    return any(map(_is_from_hub, type(model).__mro__))


def _is_from_hub(thing: Any) -> bool:
    return thing.__module__.startswith("keras_hub.")
