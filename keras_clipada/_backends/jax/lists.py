"""On JAX, small gradients of one shape have their norms taken together."""

from collections import defaultdict
from collections.abc import Hashable

import jax.numpy as jnp
import numpy as np

from keras_clipada._backends.protocols.lists import Lists
from keras_clipada._types import Gradients, Tensor

# Up to this size, copying a gradient costs less than a kernel of its own.
_SMALL = 2**14


class JaxLists(Lists):
    def sums_of_squares(
        self, values: Gradients, dtype: str, factor: Tensor | None = None
    ) -> Tensor:
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, g in enumerate(values):
            is_small = g is not None and jnp.size(g) <= _SMALL
            # The abstract value also has any explicit sharding.
            groups[jnp.asarray(g).aval if is_small else None].append(index)
        alone = groups.pop(None, [])
        sums = []
        for group in groups.values():
            x = jnp.stack([values[index] for index in group])
            x = x if factor is None else x * factor
            sums.append(jnp.sum(x * x, axis=range(1, x.ndim)))
        if alone:
            sums.append(
                super().sums_of_squares([values[i] for i in alone], dtype, factor)
            )
        order = np.concatenate([*groups.values(), alone])
        return jnp.concatenate(sums)[np.argsort(order)]
