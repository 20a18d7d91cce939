"""Fits the names in a state tree, such as an Orbax checkpoint's, to a model.

Keras restores a tree by the variables' paths, and passes over any that differ in
silence. But Keras numbers each new optimizer of a process, and before 3.16 it loads a
`Sequential` model without the model's name in its paths.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import keras

from keras_clipada._keras.internals import unnumbered

_Flat: TypeAlias = dict[str, Any]
_WEIGHTS = ("trainable_variables", "non_trainable_variables")
_OPTIMIZER = "optimizer_variables"


def optimizer_count(tree: Mapping[str, Any]) -> int:
    return len(_flat(tree.get(_OPTIMIZER, {})))


def renamed(tree: Mapping[str, Any], model: keras.Model) -> dict[str, Any]:
    """Return the tree with the paths that the model's variables have."""
    result, moved = dict(tree), dict[str, str]()
    for key in filter(tree.__contains__, _WEIGHTS):
        saved = _flat(tree[key])
        paths = _weight_paths(saved, getattr(model, key))
        result[key] = {paths.get(path, path): x for path, x in saved.items()}
        moved |= paths
    if _OPTIMIZER in tree:
        result[_OPTIMIZER] = _optimizer_state(_flat(tree[_OPTIMIZER]), moved, model)
    return result


def _weight_paths(saved: _Flat, variables: Sequence[keras.Variable]) -> dict[str, str]:
    """Return the new path for each saved one that has gained or lost its beginning."""
    free = {v.path: v for v in variables if v.path not in saved}
    paths = {}
    for path in sorted(saved.keys() - {v.path for v in variables}):
        fits = [p for p in free if path.endswith(f"/{p}") or p.endswith(f"/{path}")]
        twins = [p for p in free if unnumbered(p) == unnumbered(path)]
        if len(fits) == 1:
            paths[path] = free.pop(fits[0]).path
        elif fits or twins:
            raise ValueError(
                "Keras restores this state by name, and cannot tell which weight "
                f"{path!r} is. Use `load_model`, or give the model and its layers "
                f"names of your own. Received: a model with {(fits or twins)[0]!r}"
            )
    return paths


def _optimizer_state(saved: _Flat, moved: dict[str, str], model: keras.Model) -> _Flat:
    variables = model.optimizer.variables
    own = {v.path for v in variables}
    if saved.keys() <= own:
        return saved
    # A slot's name starts with its weight's path.
    starts = {f"{old}/": f"{new}/" for old, new in moved.items()}
    starts = {old.replace("/", "_"): x.replace("/", "_") for old, x in starts.items()}
    free: dict[str, list[keras.Variable]] = {}
    for variable in sorted(variables, key=lambda v: _by_number(v.path)):
        free.setdefault(_role(variable.path, {}), []).append(variable)
    state, lost = {}, []
    for path in sorted(saved, key=_by_number):
        fits = free.get(_role(path, starts))
        if fits and tuple(fits[0].shape) == tuple(getattr(saved[path], "shape", ())):
            state[fits.pop(0).path] = saved[path]
        else:
            lost.append(path)
    if not lost:
        return state
    warnings.warn(
        f"Skipping variable loading for the optimizer '{model.optimizer.name}', which "
        f"has no place for {lost[0]!r}. The model's weights are loaded, and the "
        "optimizer stays as it was: a new one starts afresh.",
        stacklevel=2,
    )
    return {}


def _role(path: str, starts: dict[str, str]) -> str:
    """Return the optimizer's name without its number, and the variable's name."""
    *_, owner, name = f"/{path}".split("/")
    old = max(filter(name.startswith, starts), key=len, default="")
    return f"{unnumbered(owner)}/{starts.get(old, '')}{name.removeprefix(old)}"


def _by_number(path: str) -> tuple[int, str]:
    """Return a key that sorts numbered paths in the order of their numbers."""
    return len(path), path


def _flat(tree: Mapping[str, Any]) -> _Flat:
    return {"/".join(path): x for path, x in keras.tree.flatten_with_path(dict(tree))}
