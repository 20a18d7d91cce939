"""Around a train step on TensorFlow, where each replica runs it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import keras
import tensorflow as tf

from keras_clipada._backends.protocols.fit import StateCopies, Watcher
from keras_clipada._backends.tensorflow.branches import native
from keras_clipada._backends.tensorflow.ops import read_copy
from keras_clipada._backends.tensorflow.runner import on_each_device
from keras_clipada._keras import internals, model_internals, model_link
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


def watched(model: keras.Model, watcher: Watcher) -> model_link.TrainFunction:
    train_step = model.train_step
    anchor = internals.batch_count(model_internals.optimizers(model)[0])
    # A trace that creates variables is followed by one that finds them.
    must_build = model.run_eagerly and not model_internals.has_own_train_step(model)

    def step(data: Any) -> Any:
        nonlocal must_build
        if must_build:
            must_build = False
            # A model that only runs eagerly is built by its first step, as in Keras.
            with suppress(RuntimeError, ValueError):
                model_internals.build_for(model, data)
        before = watcher.before()
        on_each_device(anchor, lambda _: watcher.prepare())
        logs = train_step(data)
        verdict = _on_any_replica(watcher.votes(before))
        on_each_device(anchor, lambda _, *both: watcher.restore(*both), before, verdict)
        return watcher.logs(logs, before, verdict)

    return model_link.train_function_for(model, step)


def _on_any_replica(votes: Tensor | None) -> Tensor | None:
    if votes is None:
        return None
    context = tf.distribute.get_replica_context()
    return context.all_reduce("SUM", tf.cast(votes, tf.float32)) > 0
