"""The factor that `learning_rate_multipliers` gives each variable, and its saving.

The factors are saved beside the patterns, since loading a model can change its paths.
"""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from keras_clipada._keras import internals, model_link
from keras_clipada._keras.internals import unnumbered
from keras_clipada._types import Variable

# For each of the model's weights and, to serve without that model, for each path to
# which the patterns would now give another factor.
_BY_WEIGHT, _BY_PATH = "multipliers_by_weight", "multipliers_by_path"
# For each of the optimizer's variables, in case their layers have been numbered anew.
_BY_POSITION = "multipliers_by_position"


@dataclass
class RateMultipliers:
    """An optimizer's factors.

    Attributes:
        values: A factor for each variable. Until the build, those from a config.
        by_id: The factors that a file gave to its model's weights.
        by_path: The factors from a config that override the patterns.
    """

    values: Sequence[float] = ()
    by_id: dict[int, float] = field(default_factory=dict)
    by_path: dict[str, float] = field(default_factory=dict)
    is_loaded: bool = False

    def resolve(
        self, optimizer: keras.optimizers.Optimizer, variables: Sequence[Variable]
    ) -> None:
        """Set `values`. An unmatched pattern is an error, or a warning if loaded."""
        patterns = _patterns(optimizer)
        paths = list(map(internals.path, variables))
        if all(self._given(v) is None for v in variables):
            if len(self.values) == len(paths) and _are_renumbered(patterns, paths):
                self.by_path |= zip(paths, self.values, strict=True)
                warnings.warn(
                    "The layers to train have other numbers than the saved "
                    f"`learning_rate_multipliers`, {list(patterns)}. Each variable "
                    "gets the factor of the one that was in its place. To match by "
                    "path, name the layers.",
                    stacklevel=2,
                )
            else:
                _check_patterns(patterns, paths, self.is_loaded)
        self.values = [self._factor(patterns, v) for v in variables]

    def save(self, optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
        if not (patterns := _patterns(optimizer)):
            return {}
        weights = model_link.weights_in_transit()
        by_path = self.by_path | {
            internals.path(v): factor
            for v in internals.model_variables(optimizer)
            if (factor := self._factor(patterns, v)) != _first_match(patterns, v)
        }
        config = {
            _BY_WEIGHT: [self._factor(patterns, w) for w in weights],
            _BY_PATH: list(map(list, by_path.items())),
            _BY_POSITION: list(self.values),
        }
        return {key: factors for key, factors in config.items() if factors}

    @classmethod
    def load(cls, config: dict[str, Any]) -> "RateMultipliers":
        """Take what `save` returned out of `config`."""
        weights, saved = model_link.weights_in_transit(), config.pop(_BY_WEIGHT, ())
        pairs = zip(map(id, weights), saved, strict=True)
        by_id = dict(pairs) if len(saved) == len(weights) else {}
        by_path = dict(config.pop(_BY_PATH, ()))
        return cls(config.pop(_BY_POSITION, ()), by_id, by_path, is_loaded=True)

    def _given(self, variable: Variable) -> float | None:
        return self.by_id.get(id(variable), self.by_path.get(internals.path(variable)))

    def _factor(self, patterns: Mapping[str, float], variable: Variable) -> float:
        given = self._given(variable)
        return _first_match(patterns, variable) if given is None else given


def _patterns(optimizer: keras.optimizers.Optimizer) -> Mapping[str, float]:
    return getattr(optimizer, "learning_rate_multipliers", None) or {}


def _first_match(patterns: Mapping[str, float], variable: Variable) -> float:
    """Return the factor of the first pattern in the variable's path."""
    path = internals.path(variable)
    return next((x for pattern, x in patterns.items() if re.search(pattern, path)), 1.0)


def _unmatched(patterns: Iterable[str], paths: list[str]) -> list[str]:
    return [p for p in patterns if not any(map(re.compile(p).search, paths))]


def _are_renumbered(patterns: Iterable[str], paths: list[str]) -> bool:
    """Return whether a pattern has no match, and only the layers' numbers are why."""
    return bool(_unmatched(patterns, paths)) and not _unmatched(
        map(unnumbered, patterns), list(map(unnumbered, paths))
    )


def _check_patterns(patterns: Iterable[str], paths: list[str], only_warn: bool) -> None:
    if not (unmatched := _unmatched(patterns, paths)):
        return
    examples = ", ".join(dict.fromkeys(map(repr, paths[:2] + paths[-2:])))
    message = (
        "Each pattern in `learning_rate_multipliers` must match the path of a "
        f"trainable variable. Paths here look like {examples}. "
        f"Received: no match for {', '.join(map(repr, unmatched))}"
    )
    if not only_warn:
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)
