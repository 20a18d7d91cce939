"""Follows Keras' `LossScaleOptimizer`, which `compile` can put around ours.

That wrapper drops a non-finite batch without telling its inner optimizer.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras

from keras_clipada._types import Tensor

LossScaleOptimizer: TypeAlias = keras.optimizers.LossScaleOptimizer


def drop_together(
    wrapper: LossScaleOptimizer, all_agree: Callable[[Tensor], Tensor]
) -> None:
    """Have all replicas drop a batch if one does. The others would wait for it."""
    check_finite = wrapper.check_finite
    wrapper.check_finite = lambda grads: all_agree(check_finite(grads))


def around_each_batch(
    wrapper: LossScaleOptimizer, before: Callable[[], Any], after: Callable[[Any], None]
) -> None:
    """Have this wrapper call `before()` ahead of each batch, and `after(result)`."""
    keras_apply, keras_stateless_apply = wrapper.apply, wrapper.stateless_apply

    def holding(state: Sequence[Tensor]) -> keras.StatelessScope:
        return keras.StatelessScope(list(zip(wrapper.variables, state, strict=False)))

    def apply(grads: Any, trainable_variables: Any = None) -> None:
        found = before()
        keras_apply(grads, trainable_variables)
        after(found)

    def stateless_apply(
        optimizer_variables: Sequence[Tensor], grads: Any, trainable_variables: Any
    ) -> Any:
        weights, state = keras_stateless_apply(
            optimizer_variables, grads, trainable_variables
        )
        with holding(optimizer_variables):
            found = before()
        with holding(state):
            after(found)
            return weights, [v.value for v in wrapper.variables]

    wrapper.apply, wrapper.stateless_apply = apply, stateless_apply


def load_inner_apart(wrapper: LossScaleOptimizer, fits: Callable[[int], bool]) -> None:
    """Keep this one wrapper from loading its inner optimizer's variables unchecked.

    Keras saves those twice, and gives the other copy to the inner optimizer itself.
    `fits` says whether a file with so many variables can be loaded.
    """
    load_all = wrapper.load_own_variables

    def load(store: Any) -> None:
        if not fits(len(store.keys())):
            return load_all(store)  # It warns, and loads nothing.
        for position, variable in enumerate(wrapper._variables):
            variable.assign(store[str(position)])

    wrapper.load_own_variables = load
