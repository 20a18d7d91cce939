"""Reads variables between steps on TensorFlow, or more cheaply inside a step."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import keras
import tensorflow as tf

from keras_clipada._backends.protocols.fit import VariableReader
from keras_clipada._backends.tensorflow.branches import native
from keras_clipada._backends.tensorflow.ops import read
from keras_clipada._types import Tensor


class TensorFlowReader(VariableReader):
    def take(self, outputs: Any = None) -> tuple[Tensor, Any]:
        if isinstance(outputs, dict) and self._key in outputs:
            return outputs.pop(self._key), outputs
        return self._graph(len(self.variables())), outputs

    def _read(self) -> Tensor:
        variables, strategy = self.variables(), tf.distribute.get_strategy()
        result, written = self.reading({n: read(v) for n, v in variables.items()})
        for name, value in written.items():
            for copy in strategy.experimental_local_results(native(variables[name])):
                copy.assign(value)
        return result

    def _can_wrap(self, model: keras.Model) -> bool:
        # Keras takes the mean of the replicas' outputs, which would round the counts.
        return model.distribute_strategy.num_replicas_in_sync == 1

    @cached_property
    def _graph(self) -> Callable[[int], Tensor]:
        """`_read`, but ten times as fast. Another `count` of variables traces anew."""
        return tf.function(lambda count: self._read(), autograph=False)
