"""Weight-decay exclusions in a form that can be saved; Keras forgets its own.

A group is an optimizer that decays weights: one of our classes, the optimizer inside
`Clipped`, or a member of a `MultiOptimizer` there. One of our classes saves a dict,
and `Clipped` a list with one for each group:

    var_names   the patterns
    in_model    the variables' places among the model's weights, and the count of those
    saved       what serves without that model: paths, or places among the variables of
                an optimizer that was built and was saved alone
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from keras_clipada._keras import internals, model_link
from keras_clipada._types import Variable

EXCLUSIONS_KEY = "exclude_from_weight_decay"


@dataclass
class Exclusions:
    """What the groups of one optimizer do not keep themselves.

    Attributes:
        listed: Variables that were excluded. Keras keeps only keys for them.
        waiting: By the number of a group, what is `saved` and needs the build.
    """

    listed: list[Variable] = field(default_factory=list)
    waiting: dict[int, list[int | str]] = field(default_factory=dict)

    def save(self, optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
        """Return the entry for the optimizer's config, if anything is excluded."""
        weights = model_link.weights_in_transit()
        own = internals.model_variables(optimizer)
        configs = []
        for number, group in enumerate(_groups(optimizer)):
            patterns, found = internals.exclusions(group, weights or own or self.listed)
            saved: list[int | str] = [
                place if own and not weights else internals.path(variable)
                for place, variable in found.items()
            ]
            waiting = self.waiting.get(number, [])
            configs.append({"var_names": patterns, "saved": saved + waiting})
            if weights and found and not waiting:
                configs[-1]["in_model"] = {"places": list(found), "of": len(weights)}
        if not any(any(config.values()) for config in configs):
            return {}
        is_wrapper = hasattr(optimizer, "inner_optimizer")
        return {EXCLUSIONS_KEY: configs if is_wrapper else configs[0]}

    def load(self, optimizer: keras.optimizers.Optimizer, entry: Any) -> None:
        configs = [entry] if isinstance(entry, dict) else entry
        weights = model_link.weights_in_transit()
        pairs = zip(_groups(optimizer), configs, strict=False)
        for number, (group, config) in enumerate(pairs):
            in_model, found = config.get("in_model"), []
            if in_model and in_model["of"] == len(weights):
                found = [weights[place] for place in in_model["places"]]
            elif config["saved"]:
                self.waiting[number] = list(config["saved"])
            self.listed += found
            _exclude(group, found, config["var_names"])

    def restore(
        self, optimizer: keras.optimizers.Optimizer, variables: Sequence[Variable]
    ) -> None:
        """Exclude what has waited for the variables of the build."""
        for number, saved in self.waiting.items():
            group = _groups(optimizer)[number]
            patterns, listed = internals.exclusions(group, variables)
            found = [v for reference in saved for v in _find(reference, variables)]
            _exclude(group, [*listed.values(), *found], patterns)
        self.waiting = {}


def _groups(optimizer: keras.optimizers.Optimizer) -> list[keras.optimizers.Optimizer]:
    return internals.groups(getattr(optimizer, "inner_optimizer", optimizer))


def _exclude(
    group: keras.optimizers.Optimizer, variables: list[Variable], patterns: list[str]
) -> None:
    # Keras' own method: ours would forget what other groups wait for.
    keras.optimizers.Optimizer.exclude_from_weight_decay(group, variables, patterns)


def _find(reference: int | str, variables: Sequence[Variable]) -> Sequence[Variable]:
    """Return the variable at a place, or the one whose path ends most like this one."""
    if isinstance(reference, int):
        return variables[reference : reference + 1]
    parts = reference.split("/")
    paths = [internals.path(variable).split("/") for variable in variables]
    found: list[Variable] = []
    # At least the layer's name must agree, as well as the variable's.
    for size in range(min(len(parts), 2), len(parts) + 1):
        pairs = zip(variables, paths, strict=True)
        found = [v for v, path in pairs if path[-size:] == parts[-size:]] or found
    if len(found) != 1:
        warnings.warn(
            f"{reference!r} was saved as excluded from weight decay, and that fits "
            f"{len(found)} of the variables to train, which are now excluded. Call "
            "`exclude_from_weight_decay` again to choose.",
            stacklevel=2,
        )
    return found
