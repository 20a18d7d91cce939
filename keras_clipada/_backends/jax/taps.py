"""Between two steps on JAX, where `fit` holds the values and the variables do not."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import jax
import keras

from keras_clipada._backends.protocols.fit import Reading, Step, Tap
from keras_clipada._types import Tensor, Variable


class JaxTap(Tap):
    _places: list[tuple[int, int]] | None = None

    def take(self, outputs: Any = None) -> tuple[Tensor, Any]:
        if outputs is None:
            self._places = None  # Before the next epoch, layers can be frozen.
            return self._from_variables(), None
        logs, state = outputs
        if self.joins_step:
            return logs.pop(self._key), outputs
        if self._places is None:
            self._places = _find(self.model, self.variables())
        if not self._places:
            return self._from_variables(), outputs
        result, state = _from_state(self._compiled, state, self._places)
        return result, (logs, state)

    def joined(self, step: Step) -> Step:
        def run(state: Any, batch: Any) -> Any:
            logs, state = step.run(state, batch)
            places = _find(self.model, self.variables())
            result, state = _from_state(self.reading, state, places)
            return logs | {self._key: result}, state

        return step._replace(run=run)

    def _can_join(self, model: keras.Model) -> bool:
        # All processes must run the same step, and another may have no monitor.
        return jax.process_count() == 1 and bool(_find(model, self.variables()))

    def _from_variables(self) -> Tensor:
        variables = self.variables()
        result, written = self._compiled([v.value for v in variables])
        for variable, value in zip(variables, written, strict=False):
            variable.assign(value)
        return result

    @cached_property
    def _compiled(self) -> Reading:
        compiled = jax.jit(self.reading)
        is_alone = jax.process_count() == 1
        return compiled if is_alone else partial(_on_own_copies, compiled)


def _from_state(reading: Reading, state: Any, places: list[tuple[int, int]]) -> Any:
    state = list(map(list, state))
    result, written = reading([state[part][index] for part, index in places])
    for (part, index), value in zip(places, written, strict=False):
        state[part][index] = value
    return result, tuple(state)


def _find(model: Any, variables: Sequence[Variable]) -> list[tuple[int, int]]:
    """Return where each is in the state of `fit`, unless that does not have them all.

    A GAN's optimizers are among its non-trainable variables.
    """
    optimizer = getattr(model, "optimizer", None)
    parts: Any = (
        [],
        model.non_trainable_variables,
        optimizer.variables if optimizer else [],
    )
    known = {
        id(variable): (part, index)
        for part, group in enumerate(parts)
        for index, variable in enumerate(group)
    }
    places = [known[id(v)] for v in variables if id(v) in known]
    return places if len(places) == len(variables) else []


def _on_own_copies(reading: Reading, values: list[Any]) -> tuple[Tensor, list[Tensor]]:
    """Work on an array that spans processes would need them all to take part."""
    result, written = reading([x.addressable_data(0) for x in values])
    return result, list(map(_in_place_of, values, written))


def _in_place_of(old: jax.Array, new: Any) -> Tensor:
    copies = [jax.device_put(new, shard.device) for shard in old.addressable_shards]
    return jax.make_array_from_single_device_arrays(old.shape, old.sharding, copies)
