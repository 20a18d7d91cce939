"""Keeps the batches of a call on TensorFlow, where Keras fetches them in a graph."""

from functools import partial
from typing import Any

import tensorflow as tf

from keras_clipada._backends.protocols.fit import Recorded
from keras_clipada._keras import global_state, model_internals


def recording(
    model: Any, function: Any, arguments: Any, insists: bool, batches: Recorded
) -> Any:
    (iterator,), steps = arguments, model.steps_per_execution
    # A function of the user's may need the iterator itself.
    is_keras_own = model_internals.is_from_keras(function)
    can_fetch = is_keras_own and hasattr(iterator, "get_next_as_optional")
    if not can_fetch or (steps > 1 and not insists):
        return function(iterator)

    fetched = _fetch(iterator, steps)
    split = model.distribute_strategy.experimental_local_results
    batches += [partial(split, batch) for batch in fetched]
    if model.run_eagerly or not global_state.fetches_in_graph(steps):
        return function(iter(fetched))
    # The step must see the shapes that it sees in Keras, where some are unknown.
    signature = [iterator.element_spec] * len(fetched)
    graphs = vars(function).setdefault("graphs", [])
    graph = next((each for known, each in graphs if known == signature), None)
    if graph is None:
        graph = tf.function(
            lambda *given: function(iter(given)), signature, autograph=False
        )
        graphs.append((signature, graph))
    return graph(*fetched)


def _fetch(iterator: Any, count: int) -> list[Any]:
    fetched: list[Any] = []
    while len(fetched) < count:
        if not (batch := iterator.get_next_as_optional()).has_value():
            break
        fetched.append(batch.get_value())
    if not fetched:
        raise StopIteration
    return fetched
