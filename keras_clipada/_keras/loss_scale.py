"""The joint with Keras' `LossScaleOptimizer`, which `compile` puts around ours.

It drops a non-finite batch without a word to its inner optimizer, and gives that no
reference to itself.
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


def before_each_drop(wrapper: LossScaleOptimizer, action: Callable[[], None]) -> None:
    """Have `action` run inside the step, before this one wrapper lowers its scale."""
    lower_scale = wrapper._stateful_handle_non_finite_grads

    def drop() -> None:
        action()
        lower_scale()

    def stateless_drop(
        optimizer_variables: Sequence[Tensor], trainable_variables: Sequence[Tensor]
    ) -> Any:
        variables = wrapper.variables
        with keras.StatelessScope(
            list(zip(variables, optimizer_variables, strict=True))
        ):
            drop()
            return trainable_variables, [v.value for v in variables]

    wrapper._stateful_handle_non_finite_grads = drop
    wrapper._stateless_handle_non_finite_grads = stateless_drop


def load_inner_apart(wrapper: LossScaleOptimizer) -> None:
    """Keep this one wrapper from loading its inner optimizer's variables unchecked.

    Keras saves those twice, and gives the other copy to the inner optimizer itself.
    """
    load_all = wrapper.load_own_variables

    def load(store: Any) -> None:
        if len(store.keys()) != len(wrapper.variables):
            return load_all(store)  # It warns, and loads nothing.
        for position, variable in enumerate(wrapper._variables):
            variable.assign(store[str(position)])

    wrapper.load_own_variables = load
