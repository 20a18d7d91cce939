"""Around a step on TensorFlow, where each replica runs it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_clipada._backends.protocols.fit import (
    Decision,
    Screen,
    StateCopies,
    Step,
    Watcher,
)
from keras_clipada._backends.tensorflow.branches import is_under_xla, native
from keras_clipada._backends.tensorflow.ops import read_copy
from keras_clipada._backends.tensorflow.runner import on_each_device
from keras_clipada._backends.tensorflow.taps import TensorFlowTap
from keras_clipada._keras import internals, model_internals, model_link, spying
from keras_clipada._types import Tensor, Variable

_READS = ("ReadVariableOp", "ResourceGather")


class _Copies(StateCopies):
    """A value that was read shares the variable's memory, until that is written."""

    def take(self, variables: Sequence[Variable]) -> list[Tensor]:
        return list(map(read_copy, variables))

    def is_written(self, variable: Variable, copy: Tensor) -> bool:
        if tf.executing_eagerly():
            return True
        uses = tf.convert_to_tensor(native(variable).handle).consumers()
        return any(use.type not in _READS for use in uses)


state_copies = _Copies
make_tap = TensorFlowTap


def plain(model: keras.Model, phase: model_link.Phase) -> Step:
    return Step(phase, getattr(model, f"{phase}_step"))


def watched(model: keras.Model, watcher: Watcher, step: Step) -> Step:
    anchor = internals.batch_count(model_internals.optimizers(model)[0])
    # A trace that creates variables is followed by one that finds them.
    must_build = model.run_eagerly and not model_internals.has_own_train_step(model)

    def run(batch: Any) -> Any:
        nonlocal must_build
        if must_build:
            must_build = False
            # A model that only runs eagerly is built by its first step, as in Keras.
            with suppress(RuntimeError, ValueError):
                model_internals.build_for(model, batch)
        before = watcher.before()
        on_each_device(anchor, lambda _: watcher.prepare())
        try:
            logs = step.run(batch)
            votes = watcher.votes(before)
            verdict = None if votes is None else _summed(tf.cast(votes, "float32")) > 0
            on_each_device(
                anchor, lambda _, *both: watcher.restore(*both), before, verdict
            )
        except BaseException:
            # Ctrl-C can stop an eager step half way. It lets a graph finish.
            if tf.executing_eagerly() and not tf.distribute.has_strategy():
                watcher.restore_after_error(before)
            raise
        return watcher.logs(logs, before, verdict)

    return Step(step.phase, run, (*step.own, *watcher.own_variables()))


def screened(model: keras.Model, screen: Screen, step: Step) -> Step:
    """Under XLA, looking at the rows and the step are compiled apart.

    The choice between them stays outside. Inside XLA, a branch would slow a CPU's
    convolutions, and undoing a step would need a copy of the weights.
    """
    own = screen.own_variables()
    # Such a step may give the model other inputs than the batch's, so it must build it.
    step_builds = (
        step.phase == "train"
        and model_internals.has_own_train_step(model)
        and not any(each.built for each in [model, *model_internals.optimizers(model)])
    )

    def examine(batch: Any) -> Any:
        with suppress(Exception):  # The screen meets the same error, and reports it.
            spying.build_by_calling(model, batch, step.phase == "train")
        return screen.examine(batch)

    def take(finding: Any, decision: Decision) -> Any:
        with screen.cleaned(finding, decision) as rows:
            return step.run(rows)

    is_compiled = (
        bool(model.jit_compile)
        and not model.run_eagerly
        and model.distribute_strategy.num_replicas_in_sync == 1
    )
    if is_compiled:
        examine, take = _with_xla(examine), _with_xla(take)

    def run(batch: Any) -> Any:
        nonlocal step_builds
        if step_builds and not tf.executing_eagerly():
            step_builds = False
            # TensorFlow drops a trace that creates variables, and makes another.
            return step.run(batch)
        finding, tally = examine(batch)
        decision = screen.decide(_summed(tally))
        logs = _only_if(decision.is_usable, partial(take, finding, decision))
        on_each_device(own[0], lambda _, total: screen.record(total), decision.total)
        return screen.logs(logs, decision)

    return Step(step.phase, run, (*step.own, *own), is_compiled)


def function(model: keras.Model, step: Step) -> model_link.StepFunction:
    attributes = {"jit_compile": False} if step.is_compiled else {}
    return model_link.function_for(model, step.phase, step.run, **attributes)


def _with_xla(function: Callable[..., Any]) -> Any:
    return tf.function(function, jit_compile=True, autograph=False)


def _only_if(condition: Any, take: Callable[[], Any]) -> Any:
    """Return what `take` does, if a condition holds that all replicas agree on."""
    if is_under_xla() or tf.__internal__.distribute.strategy_supports_no_merge_call():
        return _branch(condition, take)

    # These replicas are threads, which cannot meet inside a branch. So the branch goes
    # around all of them, as it does in Keras' `LossScaleOptimizer`.
    def merged(strategy: tf.distribute.Strategy, condition: Any, take: Any) -> Any:
        on_all = partial(strategy.extended.call_for_each_replica, _call, (take,))
        return _branch(strategy.experimental_local_results(condition)[0], on_all)

    return tf.distribute.get_replica_context().merge_call(merged, (condition, take))


def _call(function: Callable[[], Any]) -> Any:
    return function()


def _branch(condition: Tensor, take: Callable[[], Any]) -> Any:
    """If the condition does not hold, return None, or in a trace zeros."""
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
