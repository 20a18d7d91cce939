"""Around a step on TensorFlow, where each replica runs it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import tensorflow as tf

from keras_clipada._backends.protocols import fit
from keras_clipada._backends.tensorflow.branches import is_under_xla, native
from keras_clipada._backends.tensorflow.ops import read_copy
from keras_clipada._backends.tensorflow.reader import TensorFlowReader
from keras_clipada._backends.tensorflow.recording import recording
from keras_clipada._backends.tensorflow.runner import on_each_device
from keras_clipada._keras import internals, model_calls, model_internals, model_link
from keras_clipada._types import Tensor, Variable


class _Step(fit.ModelStep):
    """If a wrapper may skip the step, XLA compiles `inspect` and the step apart.

    The choice between them stays outside. Inside XLA, a branch would slow a CPU's
    convolutions, and undoing a step would need a copy of the weights.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model, optimizers = self._model, model_internals.optimizers(self._model)
        has_own_step = model_internals.has_own_step(model, "train")
        self._mirrored = [*self._own, *map(internals.batch_count, optimizers)]
        self._must_build = model.run_eagerly and not has_own_step
        # A user's step may give the model other inputs than the batch's.
        self._first_trace_builds = (
            bool(self._wrapper and self._wrapper.may_skip)
            and self._phase == "train"
            and has_own_step
            and not any(each.built for each in [model, *optimizers])
        )
        self._is_compiled_apart = (
            any(wrapper.may_skip for wrapper in self._wrappers)
            and bool(model.jit_compile)
            and not model.run_eagerly
            and model.distribute_strategy.num_replicas_in_sync == 1
        )
        self._part = cache(self._make_part)

    def function(self) -> model_link.StepFunction:
        attributes = {"jit_compile": False} if self._is_compiled_apart else {}
        return model_link.function_for(self._model, self._phase, self.run, **attributes)

    def run(self, batch: Any) -> Any:
        if self._first_trace_builds and not tf.executing_eagerly():
            self._first_trace_builds = False
            # TensorFlow drops a trace that creates variables, and makes another.
            return self._inner.run(batch)
        return super().run(batch)

    def inspect(self, examine: fit.Examine, batch: Any) -> tuple[Any, Tensor]:
        finding, counts = self._part(self._build_and_examine, examine)(batch)
        return finding, _summed(counts)

    def run_if(
        self, condition: Any, batch: Any, setup: fit.Setup, *tensors: Any
    ) -> Any:
        return _only_if(condition, partial(self._part(self._run_in, setup), *tensors))

    def build(self, batch: Any) -> None:
        if self._must_build:
            self._must_build = False
            # A model that only runs eagerly is built by its first step, as in Keras.
            with suppress(RuntimeError, ValueError):
                model_internals.build_for(self._model, batch)

    def summed(self, counts: Tensor, batch: Any) -> Tensor:
        return _summed(counts)

    def on_any_replica(self, conditions: Tensor) -> Tensor:
        return _summed(tf.cast(conditions, "float32")) > 0

    def write(self, action: Callable[..., None], *tensors: Any) -> None:
        on_each_device(self._mirrored[0], lambda _, *own: action(*own), *tensors)

    def can_stop_half_way(self) -> bool:
        # Ctrl-C lets a graph finish. Under a strategy, one replica cannot write alone.
        return tf.executing_eagerly() and not tf.distribute.has_strategy()

    def _build_and_examine(self, examine: fit.Examine, batch: Any) -> Any:
        with suppress(Exception):  # `examine` meets the same error, and reports it.
            model_calls.build_by_calling(self._model, batch, self._phase == "train")
        return examine(batch)

    def _make_part(self, method: Callable[..., Any], first: Any) -> Any:
        """Return `method` with its first argument, under XLA if that is wanted."""
        if not self._is_compiled_apart:
            return partial(method, first)
        compiled = partial(tf.function, jit_compile=True, autograph=False)
        return compiled(lambda *tensors: method(first, *tensors))


def _only_if(condition: Any, take: Callable[[], Any]) -> Any:
    """Do as `_branch`, for a condition that all replicas share."""
    if is_under_xla() or tf.__internal__.distribute.strategy_supports_no_merge_call():
        return _branch(condition, take)

    # These replicas are threads, which cannot meet inside a branch. So the branch goes
    # around all of them, as it does in Keras' `LossScaleOptimizer`.
    def merged(strategy: tf.distribute.Strategy, condition: Any, take: Any) -> Any:
        on_all = partial(strategy.extended.call_for_each_replica, lambda f: f(), [take])
        return _branch(strategy.experimental_local_results(condition)[0], on_all)

    return tf.distribute.get_replica_context().merge_call(merged, (condition, take))


def _branch(condition: Tensor, take: Callable[[], Any]) -> Any:
    """Return `take()`. If the condition is false, return None, or zeros in a trace."""
    if tf.executing_eagerly():
        return take() if condition else None
    each = partial(tf.nest.map_structure, expand_composites=True)
    traced = []

    def taken() -> Any:
        traced.append(each(tf.convert_to_tensor, take()))
        return traced[0]

    def blank() -> Any:
        return each(lambda x: tf.zeros([n or 0 for n in x.shape], x.dtype), traced[0])

    return tf.cond(condition, taken, blank)


def _summed(x: Tensor) -> Tensor:
    return tf.distribute.get_replica_context().all_reduce("SUM", x)


class _Copies(fit.StateCopies):
    """A value that was read shares the variable's memory, until that is written."""

    def take(self, variables: Sequence[Variable]) -> list[Tensor]:
        return list(map(read_copy, variables))

    def is_written(self, variable: Variable, copy: Tensor) -> bool:
        if tf.executing_eagerly():
            return True
        uses = tf.convert_to_tensor(native(variable).handle).consumers()
        return any(use.type not in ("ReadVariableOp", "ResourceGather") for use in uses)


FIT = fit.FitBackend(_Step, TensorFlowReader, _Copies, recording)
