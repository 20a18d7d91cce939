"""What a fine-tuning run is: a recipe's choices for each task, and the overrides."""

import inspect
from dataclasses import dataclass
from typing import Any

import keras

import keras_clipada
from keras_clipada.experiments._errors import InputError
from keras_clipada.optimizers.paper import PaperOptimizer
from keras_clipada.schedules import WarmupLinearDecay

TASKS = ("cola", "rte")

_CLASSES = {"Adam": keras.optimizers.Adam} | {
    name: member
    for name, member in inspect.getmembers(keras_clipada, inspect.isclass)
    if issubclass(member, PaperOptimizer)
}

# From the paper's section 4 and appendix D.2.
_ADAM_RATE = 1e-5
_ADAM_LEVEL = {
    "cola": {"variable": 1.0, "coordinate": 0.02},
    "rte": {"variable": 2.0, "coordinate": 0.005},
}
# The "epsilon" tuned for each eta of the delayed Adam. In the authors' code it is b^2.
_B0_SQUARED: dict[str, dict[float | str, float]] = {
    "cola": {1.0: 2e-6, 0.001: 5e-6, _ADAM_RATE: 2e-6, "lr_squared": 8e-6},
    "rte": {1.0: 2e-6, 0.001: 5e-5, _ADAM_RATE: 5e-5, "lr_squared": 5e-5},
}
# Keras' own clipping, the paper's other configurations, and those that we recommend.
# Each name begins with its class.
_VARIANTS: dict[str, dict[str, Any]] = {
    "Adam-global-clipnorm": {"global_clipnorm": 1.0, "epsilon": 1e-7},
    "ClipAdam-coordinate": {"clip_mode": "coordinate"},
    "ClipAdam-auto": {"clip_level": "auto"},
    "ClipAdam-factored": {
        "clip_level": "auto",
        "accumulator_mode": "factored",
        "beta_1": 0.0,
    },
    "ClipRAdaGradD-factored": {
        "learning_rate": 0.03,  # Chosen on held-out training rows of CoLA.
        "clip_level": "auto",
        "accumulator_mode": "factored",
    },
    "ClipRAdamD-eta-0.001": {"eta": 0.001},
    "ClipRAdamD-eta-lr": {"eta": _ADAM_RATE},
    "ClipRAdamD-eta-lr-squared": {"eta": "lr_squared"},
}
OPTIMIZERS = (*_CLASSES, *_VARIANTS)
# The paper fine-tunes with no AdaGrad. These were found for ClipRAdaGradD on CoLA.
_ADAGRAD = {"learning_rate": 0.025, "clip_level": 1.0, "b0": 1.0}


@dataclass(frozen=True)
class Recipe:
    """The defaults of a run. `adam` is laid over the paper's arguments, by task."""

    optimizer: str
    epochs: int
    batch_size: dict[str, int]
    adam: dict[str, dict[str, Any]]


_NO_DECAY = "exclude_from_weight_decay"
_BEST = {
    "clip_level": "auto",
    "learning_rate_multipliers": {"logits/": 10},
    "weight_decay": 0.01,
    _NO_DECAY: ["bias", "gamma", "beta"],
}
RECIPES = {
    "paper": Recipe("ClipAdam", 1, {"cola": 16, "rte": 8}, {"cola": {}, "rte": {}}),
    # The rates are those of public runs of ALBERT Base v2.
    "best": Recipe(
        "ClipAdamW",
        4,
        {"cola": 16, "rte": 16},
        {
            "cola": _BEST | {"learning_rate": 1e-5},
            "rte": _BEST | {"learning_rate": 2e-5},
        },
    ),
}


@dataclass(frozen=True)
class Settings:
    """All that decides a run's result, apart from the data and the seed."""

    task: str
    optimizer: str
    arguments: dict[str, Any]
    batch_size: int
    preset: str
    epochs: int
    warmup_ratio: float
    max_length: int
    by_length: bool
    validate_every: int

    def make_optimizer(self, total_steps: int) -> keras.optimizers.Optimizer:
        """Return a new optimizer on the paper's schedule."""
        arguments = dict(self.arguments)
        no_decay = arguments.pop(_NO_DECAY, None)
        try:
            rate = arguments.pop("learning_rate")
            schedule = WarmupLinearDecay(rate, total_steps, self.warmup_ratio)
            optimizer = _class_of(self.optimizer)(schedule, **arguments)
        except ValueError as error:
            raise InputError(f"--optimizer {self.optimizer}: {error}") from error
        if no_decay:
            optimizer.exclude_from_weight_decay(var_names=no_decay)
        return optimizer


def choose(
    task: str,
    optimizer: str,
    overrides: dict[str, Any],
    batch_size: int | None,
    epochs: int | None,
    recipe: Recipe,
    **others: Any,
) -> Settings:
    """Return a recipe's settings under `overrides`, which are optimizer arguments."""
    cls, overrides = _class_of(optimizer), _VARIANTS.get(optimizer, {}) | overrides
    offered = _defaults(task, cls.__name__, overrides, recipe)
    takes = {*inspect.signature(cls.__init__).parameters, "weight_decay", _NO_DECAY}
    settings = Settings(
        task,
        optimizer,
        {name: value for name, value in offered.items() if name in takes} | overrides,
        batch_size or recipe.batch_size[task],
        epochs=epochs or recipe.epochs,
        **others,
    )
    settings.make_optimizer(total_steps=1)
    return settings


def _class_of(optimizer: str) -> Any:
    return _CLASSES[optimizer.partition("-")[0]]


def _defaults(
    task: str, optimizer: str, overrides: dict[str, Any], recipe: Recipe
) -> dict[str, Any]:
    if "Adam" not in optimizer:
        return _ADAGRAD
    mode = overrides.get("clip_mode", "variable")
    level = _ADAM_LEVEL[task].get(mode, 1.0)
    arguments = {
        "learning_rate": _ADAM_RATE,
        "clip_level": level,
        "clip_mode": mode,
        "epsilon": 1e-6,
    } | recipe.adam[task]
    if mode not in ("global", "variable"):  # The other modes have no automatic level.
        arguments["clip_level"] = level
    if (arguments | overrides)["clip_level"] == "auto":
        arguments["clip_mode"] = "global"
    if optimizer.endswith("D"):
        eta = overrides.get("eta", 1.0)
        b0 = _B0_SQUARED[task].get(eta, _B0_SQUARED[task][1.0]) ** 0.5
        arguments |= {"eta": eta, "b0": b0, "epsilon": 0.0}
    return arguments
