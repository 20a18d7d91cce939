"""Reads variables between steps on JAX, where `fit` holds their values."""

from functools import cached_property, partial
from typing import Any

import jax
import keras

from keras_clipada._backends.protocols.fit import Reading, VariableReader
from keras_clipada._types import Tensor


class JaxReader(VariableReader):
    _places: dict[str, tuple[int, int]] | None = None

    def take(self, outputs: Any = None) -> tuple[Tensor, Any]:
        if outputs is None:
            self._places = None  # Before the next epoch, layers can be frozen.
            return self._read(), None
        logs, state = outputs
        if self.wraps_step:
            return logs.pop(self._key), outputs
        if self._places is None:
            self._places = self._find_places(self.model)
        if not (places := self._places):
            return self._read(), outputs
        state = list(map(list, state))
        result, written = self._compiled(
            {n: state[i][j] for n, (i, j) in places.items()}
        )
        for name, value in written.items():
            part, index = places[name]
            state[part][index] = value
        return result, (logs, tuple(state))

    def _read(self) -> Tensor:
        variables = self.variables()
        result, written = self._compiled({n: v.value for n, v in variables.items()})
        for name, value in written.items():
            variables[name].assign(value)
        return result

    def _can_wrap(self, model: keras.Model) -> bool:
        # All processes must run the same step, and another may have no monitor.
        return jax.process_count() == 1 and bool(self._find_places(model))

    def _find_places(self, model: Any) -> dict[str, tuple[int, int]]:
        """Return each variable's place in the state of `fit`, if that has them all."""
        optimizer, variables = getattr(model, "optimizer", None), self.variables()
        # A GAN's optimizers are among its non-trainable variables.
        parts = model.non_trainable_variables, optimizer.variables if optimizer else []
        known = {
            id(variable): (part, index)
            for part, group in enumerate(parts, start=1)
            for index, variable in enumerate(group)
        }
        places = {n: known[id(v)] for n, v in variables.items() if id(v) in known}
        return places if len(places) == len(variables) else {}

    @cached_property
    def _compiled(self) -> Reading:
        compiled = jax.jit(self.reading)
        is_alone = jax.process_count() == 1
        return compiled if is_alone else partial(_on_own_copies, compiled)


def _on_own_copies(reading: Reading, values: dict[str, Any]) -> Any:
    """Read this process's copies. Work on the whole arrays would need all processes."""
    result, written = reading({n: x.addressable_data(0) for n, x in values.items()})
    return result, {n: _in_place_of(values[n], x) for n, x in written.items()}


def _in_place_of(old: jax.Array, new: Any) -> Tensor:
    copies = [jax.device_put(new, shard.device) for shard in old.addressable_shards]
    return jax.make_array_from_single_device_arrays(old.shape, old.sharding, copies)
