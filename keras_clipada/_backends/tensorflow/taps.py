"""Between two steps on TensorFlow, or at the end of one, which costs far less."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import keras
import tensorflow as tf

from keras_clipada._backends.protocols.fit import Step, Tap
from keras_clipada._backends.tensorflow.branches import native
from keras_clipada._backends.tensorflow.ops import read
from keras_clipada._types import Tensor


class TensorFlowTap(Tap):
    def take(self, outputs: Any = None) -> tuple[Tensor, Any]:
        if isinstance(outputs, dict) and self._key in outputs:
            return outputs.pop(self._key), outputs
        return self._graph(len(self.variables())), outputs

    def joined(self, step: Step) -> Step:
        return step._replace(
            run=lambda batch: step.run(batch) | {self._key: self._run()}
        )

    def _can_join(self, model: keras.Model) -> bool:
        # Keras takes the mean of the replicas' outputs, which would round the counts.
        return model.distribute_strategy.num_replicas_in_sync == 1

    @cached_property
    def _graph(self) -> Callable[[int], Tensor]:
        """Reading the variables outside a graph takes ten times as long.

        Its argument is their number, so that a new one brings a new trace.
        """
        return tf.function(lambda count: self._run(), autograph=False)

    def _run(self) -> Tensor:
        variables, strategy = self.variables(), tf.distribute.get_strategy()
        result, written = self.reading(list(map(read, variables)))
        for variable, value in zip(variables, written, strict=False):
            for copy in strategy.experimental_local_results(native(variable)):
                copy.assign(value)
        return result
