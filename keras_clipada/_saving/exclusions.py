"""Weight-decay exclusions in a form that can be saved; Keras forgets its own.

A group is an optimizer that decays weights: one of our classes, the optimizer inside
`Clipped`, or a member of a `MultiOptimizer` there. One of our classes saves a dict,
and `Clipped` a list with one for each group:

    var_names   the patterns
    in_model    the variables' places among the model's weights, and the count of those
    saved       their paths, which serve without that model. Earlier releases wrote
                places among the optimizer's variables here
    among       for an optimizer that was built and was saved alone: the paths of all
                its variables, and the places of the excluded ones
"""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from keras_clipada._keras import internals, model_link
from keras_clipada._keras.internals import unnumbered
from keras_clipada._types import Variable

EXCLUSIONS_KEY = "exclude_from_weight_decay"
# From Keras 3.16, an optimizer that is built takes no more exclusions.
_ADVICE = (
    "To choose others, make a new optimizer from the same config, and call its "
    "`exclude_from_weight_decay` before it trains."
)


@dataclass
class Exclusions:
    """One optimizer's exclusions, as far as Keras does not keep them.

    Attributes:
        listed: Variables that were excluded. Keras keeps only keys for them.
        waiting: Each group's loaded `saved` and `among`, until the build finds them.
    """

    listed: list[Variable] = field(default_factory=list)
    waiting: dict[int, dict[str, Any]] = field(default_factory=dict)

    def save(self, optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
        """Return the entry for the optimizer's config, if anything is excluded."""
        weights = model_link.weights_in_transit()
        own = internals.model_variables(optimizer)
        configs = []
        for number, group in enumerate(internals.rate_holders(optimizer)):
            patterns, found = internals.exclusions(group, weights or own or self.listed)
            config: dict[str, Any] = {
                "var_names": patterns,
                "saved": _paths(found.values()),
            }
            if waiting := self.waiting.get(number):
                config |= waiting | {"saved": config["saved"] + waiting["saved"]}
            elif found and weights:
                config["in_model"] = {"places": list(found), "of": len(weights)}
            elif found and own:
                config["among"] = {"places": list(found), "paths": _paths(own)}
            configs.append(config)
        if not any(any(config.values()) for config in configs):
            return {}
        is_wrapper = hasattr(optimizer, "inner_optimizer")
        return {EXCLUSIONS_KEY: configs if is_wrapper else configs[0]}

    def load(self, optimizer: keras.optimizers.Optimizer, entry: Any) -> None:
        configs = [entry] if isinstance(entry, dict) else entry
        weights = model_link.weights_in_transit()
        pairs = zip(internals.rate_holders(optimizer), configs, strict=False)
        for number, (group, config) in enumerate(pairs):
            in_model, found = config.get("in_model"), []
            if in_model and in_model["of"] == len(weights):
                found = [weights[place] for place in in_model["places"]]
            elif config["saved"]:
                self.waiting[number] = {
                    key: config[key] for key in ("saved", "among") if key in config
                }
            self.listed += found
            _exclude(group, found, config["var_names"])

    def restore(
        self, optimizer: keras.optimizers.Optimizer, variables: Sequence[Variable]
    ) -> None:
        """At the build, find the loaded exclusions among the variables."""
        for number, waiting in self.waiting.items():
            group = internals.rate_holders(optimizer)[number]
            patterns, listed = internals.exclusions(group, variables)
            found = _find_all(variables, **waiting)
            _exclude(group, [*listed.values(), *found], patterns)
        self.waiting = {}


def _exclude(
    group: keras.optimizers.Optimizer, variables: list[Variable], patterns: list[str]
) -> None:
    # Keras' own method: ours would forget what other groups wait for.
    keras.optimizers.Optimizer.exclude_from_weight_decay(group, variables, patterns)


def _paths(variables: Iterable[Variable]) -> list[str]:
    return list(map(internals.path, variables))


def _find_all(
    variables: Sequence[Variable],
    saved: list[int | str],
    among: dict[str, Any] | None = None,
) -> list[Variable]:
    """Find the saved variables by path, or by place if only layer numbers differ."""
    fits = [_fitting(reference, variables) for reference in saved]
    is_clear = all(len(found) == 1 for found in fits)
    paths = _paths(variables)
    if among and not is_clear and _are_alike(paths, among["paths"]):
        found = [variables[place] for place in among["places"]]
        if paths != among["paths"]:
            warnings.warn(
                f"{saved} were saved as excluded from weight decay. The layers to "
                f"train have other numbers, so {_paths(found)} are now excluded, which "
                f"are in the same places. {_ADVICE}",
                stacklevel=2,
            )
        return found
    for reference, found in zip(saved, fits, strict=True):
        if len(found) != 1:
            warnings.warn(
                f"{reference!r} was saved as excluded from weight decay, and that fits "
                f"{len(found)} of the variables to train, which are now excluded. "
                f"{_ADVICE}",
                stacklevel=2,
            )
    return [variable for found in fits for variable in found]


def _are_alike(paths: list[str], others: list[str]) -> bool:
    return list(map(unnumbered, paths)) == list(map(unnumbered, others))


def _fitting(reference: int | str, variables: Sequence[Variable]) -> list[Variable]:
    """Return the variable at a place, or those whose paths end most like this one."""
    if isinstance(reference, int):
        return list(variables[reference : reference + 1])
    parts = reference.split("/")
    paths = [path.split("/") for path in _paths(variables)]
    found: list[Variable] = []
    # At least the layer's name must agree, as well as the variable's.
    for size in range(min(len(parts), 2), len(parts) + 1):
        pairs = zip(variables, paths, strict=True)
        found = [v for v, path in pairs if path[-size:] == parts[-size:]] or found
    return found
