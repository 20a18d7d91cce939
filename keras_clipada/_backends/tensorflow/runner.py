"""A step on TensorFlow: the sum over replicas, then an XLA function on each device."""

import warnings
from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_clipada._backends.protocols.lists import Lists
from keras_clipada._backends.protocols.runner import Action, DeviceStep, Runner
from keras_clipada._backends.tensorflow import branches, in_place, ops, sparse
from keras_clipada._keras import global_state, internals, one_device
from keras_clipada._types import (
    Condition,
    Gradients,
    JitCompile,
    StepScalars,
    Tensor,
    Variable,
)

# `jit_compile="auto"` leaves larger models to the graph executor, because XLA's
# compile time grows with the number of variables.
_MOST_VARIABLES_FOR_XLA = 500
# TensorFlow never frees what XLA has compiled: some MB and 300 of the 65,530 memory
# maps that Linux allows, for a small model. So a process that trains many models gets
# XLA only for the first. A step counts as its variables and so many more.
_XLA_ALLOWANCE, _COST_OF_ANY_STEP = 1000, 25


class TensorFlowRunner(Runner):
    """Holds the compiled steps, where Keras' and TensorFlow's trackers miss them."""

    spent_on_xla = 0
    has_warned = False

    def __init__(
        self, optimizer: keras.optimizers.Optimizer, jit_compile: JitCompile
    ) -> None:
        if tf.distribute.has_strategy():
            _check_strategy(tf.distribute.get_strategy())
        super().__init__(optimizer, jit_compile)
        self._compiled: dict[Hashable, DeviceStep] = {}
        self._has_rows = False

    def reduce(self, gradients: Gradients, keeps_rows: Container[int]) -> Gradients:
        context = tf.distribute.get_replica_context()
        if context is None:
            raise ValueError(
                "Under a distribution strategy, call `apply` inside `strategy.run`. "
                "Received: a call in the cross-replica context."
            )
        variables = internals.model_variables(self._optimizer)
        sums = {
            index: tf.IndexedSlices(g.values, g.indices, g.dense_shape)
            if isinstance(g, tf.IndexedSlices)
            else g
            for index, g in enumerate(gradients)
            if g is not None and not internals.is_overwritten(variables[index])
        }
        if context.num_replicas_in_sync > 1:
            sums = context.all_reduce(tf.distribute.ReduceOp.SUM, sums)
        return [
            self._without_repeats(sums[index], variable, index in keeps_rows)
            if index in sums
            else gradients[index]
            for index, variable in enumerate(variables)
        ]

    def for_devices(
        self, step: DeviceStep, compile_key: Callable[[], Hashable]
    ) -> DeviceStep:
        anchor = internals.batch_count(self._optimizer)
        return partial(on_each_device, anchor, partial(self._run, step, compile_key))

    def on_each_device(self, action: Callable[..., None], *tensors: Any) -> None:
        anchor = internals.batch_count(self._optimizer)
        on_each_device(anchor, lambda _, *own: action(*own), *tensors)

    def all_agree(self, condition: Tensor) -> Tensor:
        # Otherwise Keras follows the first replica, and our step sees the others.
        if not _replicas_decide_apart():
            return condition
        context = tf.distribute.get_replica_context()
        dissent = tf.cast(~condition, tf.float32)
        return context.all_reduce(tf.distribute.ReduceOp.SUM, dissent) == 0

    def when(self, condition: Condition, *actions: Action) -> None:
        run_all = partial(_run_all, actions)
        if isinstance(condition, bool):
            _run_all(actions if condition else ())
        # Selecting would pass over a whole table, of which a few rows have changed.
        elif branches.selects() and not self._has_rows:
            before = [(v, ops.read_copy(v)) for v in self._all_variables()]
            run_all()
            Lists(ops).assign_if(~condition, before)
        else:
            tf.cond(condition, run_all, lambda: None)

    def apply_inner(
        self,
        inner: keras.optimizers.Optimizer,
        gradients: Gradients,
        variables: Sequence[Variable],
    ) -> None:
        # Keras' arithmetic on sparse rows needs the shape of the whole table.
        gradients = [
            sparse.DivisibleSlices(g.values, g.indices, tf.constant(list(v.shape)))
            if isinstance(g, tf.IndexedSlices)
            else g
            for g, v in zip(gradients, variables, strict=True)
        ]
        members = internals.with_nested(inner)
        with ExitStack() as stack:
            if tf.distribute.has_strategy():
                stack.enter_context(one_device.on_this_device(members))
            for member in members:
                stack.enter_context(in_place.writing_in_order(member))
            inner.apply(gradients, variables)

    def _run(
        self,
        step: DeviceStep,
        compile_key: Callable[[], Hashable],
        anchor: Any,
        gradients: Gradients,
        scalars: StepScalars,
    ) -> None:
        self._has_rows = any(isinstance(g, tf.IndexedSlices) for g in gradients)
        if self._compiles():
            # A trace holds one device's variables.
            key = None if anchor is None else anchor.device, compile_key()
            if key not in self._compiled:
                TensorFlowRunner.spent_on_xla += _COST_OF_ANY_STEP + len(gradients)
                self._compiled[key] = tf.function(
                    step, jit_compile=True, autograph=False
                )
            step = self._compiled[key]
        step(gradients, scalars)

    def _without_repeats(
        self, gradient: tf.Tensor, variable: Variable, keeps_rows: bool
    ) -> Tensor:
        """Return a gradient in which no row occurs twice, and of a steady shape."""
        shape = variable.shape
        if not isinstance(gradient, tf.IndexedSlices):
            return tf.ensure_shape(gradient, shape)
        values = tf.ensure_shape(gradient.values, [None, *shape[1:]])
        count = gradient.indices.shape[0]
        if not keeps_rows or (count is not None and count >= shape[0]):
            return tf.math.unsorted_segment_sum(values, gradient.indices, shape[0])
        rows = sparse.sum_duplicates(tf.IndexedSlices(values, gradient.indices))
        return sparse.pad(rows) if self._compiles() else rows

    def _compiles(self) -> bool:
        """Say whether to compile the step with XLA. Inside XLA, there is no need."""
        if branches.is_under_xla():
            return False
        if self._jit_compile != "auto":
            return self._jit_compile
        count = len(internals.model_variables(self._optimizer))
        if count > _MOST_VARIABLES_FOR_XLA or tf.executing_eagerly():
            return False
        can_reach_all = tf.distribute.has_strategy() or self._has_one_device()
        if not (can_reach_all and global_state.allows_xla()):
            return False
        if self._compiled or TensorFlowRunner.spent_on_xla < _XLA_ALLOWANCE:
            return True
        if not TensorFlowRunner.has_warned:
            TensorFlowRunner.has_warned = True
            warnings.warn(
                "From now on, this process runs the step of each new keras-clipada "
                "optimizer without XLA, which can be slower. TensorFlow never frees "
                "what XLA compiles, so more models could run out of memory. To compile "
                "them all the same, pass `jit_compile=True` to the optimizer.",
                stacklevel=2,
            )
        return False

    def _has_one_device(self) -> bool:
        """Say whether all variables are on one device, as an XLA function needs."""
        return len({branches.native(v).device for v in self._all_variables()}) == 1

    def _all_variables(self) -> list[Variable]:
        variables = (
            internals.model_variables(self._optimizer) + self._optimizer.variables
        )
        if not tf.distribute.has_strategy():
            return variables
        # A level can be made outside the strategy. It is read before the step.
        has_copies = tf.distribute.get_strategy().extended.variable_created_in_scope
        return [v for v in variables if has_copies(branches.native(v))]


def on_each_device(anchor: Variable, action: Callable[..., None], *args: Any) -> None:
    """Call `action` with each device's copy of `anchor`, or None without a strategy."""
    if not tf.distribute.has_strategy():
        action(None, *args)
        return

    # In `update`, reads and writes of every mirrored variable go to one device's copy,
    # and control flow is allowed because nothing merges replicas.
    def merged(strategy: tf.distribute.Strategy, *args: Any) -> None:
        strategy.extended.update(anchor.value, action, args, group=False)

    tf.__internal__.distribute.interim.maybe_merge_call(
        merged, tf.distribute.get_strategy(), *args
    )


def _run_all(actions: Sequence[Action]) -> None:
    for action in actions:
        action()


def _replicas_decide_apart() -> bool:
    strategy = tf.distribute.get_strategy()
    return strategy.num_replicas_in_sync > 1 and (
        isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        or tf.__internal__.distribute.strategy_supports_no_merge_call()
    )


def _check_strategy(strategy: tf.distribute.Strategy) -> None:
    synchronous = (
        tf.distribute.OneDeviceStrategy,
        tf.distribute.MirroredStrategy,
        tf.distribute.MultiWorkerMirroredStrategy,
        tf.distribute.TPUStrategy,
        tf.distribute.experimental.TPUStrategy,
    )
    if not isinstance(strategy, synchronous):
        raise ValueError(
            "Clipping the gradient of the whole batch needs synchronous replicas that "
            "each hold every variable: use MirroredStrategy, "
            "MultiWorkerMirroredStrategy, TPUStrategy or OneDeviceStrategy. "
            f"Received: {type(strategy).__name__}"
        )
