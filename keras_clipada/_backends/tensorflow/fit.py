"""Around a step on TensorFlow, where each replica runs it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import keras
import tensorflow as tf

from keras_clipada._backends.protocols.fit import Screen, StateCopies, Step, Watcher
from keras_clipada._backends.tensorflow.branches import is_under_xla, native
from keras_clipada._backends.tensorflow.ops import assign, read_copy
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
        logs = step.run(batch)
        votes = watcher.votes(before)
        verdict = None if votes is None else _summed(tf.cast(votes, tf.float32)) > 0
        on_each_device(anchor, lambda _, *both: watcher.restore(*both), before, verdict)
        return watcher.logs(logs, before, verdict)

    return Step(step.phase, run, (*step.own, *watcher.own_variables()))


def screened(model: keras.Model, screen: Screen, step: Step) -> Step:
    own = screen.own_variables()

    def run(batch: Any) -> Any:
        spying.build_by_calling(model, batch)
        finding, tally = screen.examine(batch)
        total = _summed(tally)

        def take() -> Any:
            with screen.cleaned(finding, total) as rows:
                return step.run(rows)

        is_usable = screen.is_usable(total)
        # Replicas cannot meet inside a branch. Under XLA, one has a GPU wait for the
        # host, and slows a CPU's convolutions.
        if tf.distribute.has_strategy() or is_under_xla():
            written = [
                *model_internals.written(model, step.phase == "train"),
                *step.own,
            ]
            logs = _undone_unless(is_usable, take, written, own[0])
        else:
            logs = _only_if(is_usable, take)
        on_each_device(own[0], lambda _, total: screen.record(total), total)
        return screen.logs(logs, total)

    return Step(step.phase, run, (*step.own, *own))


def function(model: keras.Model, step: Step) -> model_link.StepFunction:
    return model_link.function_for(model, step.phase, step.run)


def _only_if(condition: Tensor, take: Callable[[], Any]) -> Any:
    if tf.executing_eagerly():
        return take() if condition else None
    traced = []

    def taken() -> Any:
        traced.append(tf.nest.map_structure(tf.convert_to_tensor, take()))
        return traced[0]

    def blank() -> Any:
        return tf.nest.map_structure(lambda x: tf.zeros(x.shape, x.dtype), traced[0])

    return tf.cond(condition, taken, blank)


def _undone_unless(
    condition: Tensor,
    take: Callable[[], Any],
    written: list[Variable],
    anchor: Variable,
) -> Any:
    before = list(map(read_copy, written))
    logs = take()

    def undo(_: Any, condition: Tensor, before: list[Tensor]) -> None:
        for variable, old in zip(written, before, strict=True):
            assign(variable, tf.where(condition, native(variable).read_value(), old))

    on_each_device(anchor, undo, condition, before)
    return logs


def _summed(x: Tensor) -> Tensor:
    return tf.distribute.get_replica_context().all_reduce("SUM", x)
