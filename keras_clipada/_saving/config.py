"""Our arguments in a form that can be saved, and back."""

from typing import Any

import keras

from keras_clipada._clipping.clip_config import KERAS_CLIPPING, Assigned

_MULTIPLIERS = "learning_rate_multipliers"
# Its value says whether `weight_decay` had been assigned as a variable.
DECAY_KEY = "weight_decay_is_variable"


def saved_arguments(
    arguments: dict[str, Any], assigned: Assigned | None
) -> dict[str, Any]:
    config = dict(arguments)
    if config.get("clip_mode", "") is None:
        del config["clip_mode"]  # The constructor chooses it again.
    level = config.get("clip_level")
    if isinstance(level, keras.Variable):
        config["clip_level"] = {"variable": float(level.numpy()), "dtype": level.dtype}
    elif not isinstance(level, float | str | None):
        config["clip_level"] = keras.saving.serialize_keras_object(level)
    if config.get(_MULTIPLIERS) is not None:
        # As pairs: the first match wins, and tools that handle a dict may sort it.
        config[_MULTIPLIERS] = list(map(list, config[_MULTIPLIERS].items()))
    return config if assigned is None else config | {assigned.form: assigned.level}


def loaded_arguments(
    config: dict[str, Any], custom_objects: dict[str, Any] | None
) -> tuple[dict[str, Any], Assigned | None]:
    """Return the constructor's arguments, and the clipping that was assigned later."""
    config = dict(config)
    level = config.get("clip_level")
    if isinstance(level, dict) and "variable" in level:
        config["clip_level"] = variable(level["variable"], "level", level["dtype"])
    for name in ("clip_level", "inner_optimizer"):
        if isinstance(config.get(name), dict):
            config[name] = keras.saving.deserialize_keras_object(
                config[name], custom_objects
            )
    if config.get(_MULTIPLIERS) is not None:
        config[_MULTIPLIERS] = dict(config[_MULTIPLIERS])
    forms = {form: config.pop(form, None) for form in KERAS_CLIPPING}
    assigned = [
        Assigned(f, max(float(x), 0.0)) for f, x in forms.items() if x is not None
    ]
    # Keras takes the first one that is positive.
    return config, min(assigned, key=lambda each: not each.level, default=None)


def variable(value: float, name: str, dtype: str = "float32") -> keras.Variable:
    return keras.Variable(value, dtype=dtype, trainable=False, name=name)
