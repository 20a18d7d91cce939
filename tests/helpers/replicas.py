"""Training under a TensorFlow strategy. As a script, it is one of two workers."""

import functools
import json
import sys

import keras
import numpy as np
import pytest

import keras_clipada
from helpers import count, fit, small_data, small_model
from helpers.inner import INNER

# A class of ours or one to wrap, its arguments, and whether the model has an embedding.
CASES = [
    ("ClipRAdaGradD", {"clip_mode": "global"}, True),
    ("ClipAdam", {"clip_mode": "variable", "weight_decay": 0.1}, True),
    (
        "ClipAdaGrad",
        {"clip_mode": "coordinate", "accumulator_mode": "coordinate"},
        True,
    ),
    ("ClipAdam", {"clip_mode": "global", "gradient_accumulation_steps": 2}, True),
    ("ClipAdaGradD", {"clip_level": "auto", "clip_mode": "variable"}, False),
    ("Lion", {"clip_mode": "variable", "weight_decay": 0.1}, True),
    ("Nadam", {"clip_level": "auto", "gradient_accumulation_steps": 2}, True),
    ("SGD", {"clip_level": "auto", "momentum": 0.99}, True),
    (
        "ClipAdamW",
        {
            "clip_level": "relative",
            "clip_mode": "unit",
            "skip_above": 3,
            "learning_rate_multipliers": {"embeddings": 0, "hidden": 0.5},
        },
        True,
    ),
    ("Adam", {"clip_level": "schedule", "skip_above": 10}, True),
    ("ClipSGD", {"clip_level": "variable", "gradient_accumulation_steps": 2}, False),
    ("ClipRAdaGradD", {"accumulator_mode": "factored", "eta": 1, "b0": 0.1}, True),
    ("ClipAdaGrad", {"rate_cap": 0.1, "weight_decay": 0.1}, True),
    ("AdamW", {"rate_cap": 0.01}, True),
]
# A case goes to a worker as JSON, so it names a level that is an object.
LEVELS = {
    "relative": lambda: keras_clipada.RelativeClipLevel(0.1),
    "schedule": lambda: keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.8),
    "variable": lambda: keras.Variable(0.3, trainable=False),
}
skips_spikes = pytest.mark.filterwarnings("ignore:.* has skipped.*skip_above")
# `Clipped` around each optimizer that it can wrap.
WRAPPED = [(name, {}, True) for name in INNER]


@functools.cache
def mirrored():
    """Return the one strategy of this process: two would reuse each other's keys."""
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def build(case):
    """Return the compiled model and the data of a case."""
    name, options, embedding = case
    options = {"clip_level": 0.3} | options
    if options["clip_level"] in LEVELS:
        options["clip_level"] = LEVELS[options["clip_level"]]()
    if name in INNER:
        own = ("clip", "skip", "rate_cap")
        ours = {k: options.pop(k) for k in list(options) if k.startswith(own)}
        optimizer = keras_clipada.Clipped(INNER[name](0.02, **options), **ours)
    else:
        optimizer = getattr(keras_clipada, name)(0.02, **options)
    return small_model(optimizer, embedding), small_data(96, embedding)


@functools.cache
def _on_one_device(index):
    model, data = build([*CASES, *WRAPPED][index])
    fit(model, data)
    if model.optimizer.skip_above:
        assert 0 < count(model.optimizer.skipped_steps) < 6
    return model.get_weights()


def on_one_device(case):
    """Return the weights that a case ends with. It is trained only once."""
    return _on_one_device([*CASES, *WRAPPED].index(case))


def train_as_worker(strategy, case):
    import tensorflow as tf

    with strategy.scope():
        model, (x, y) = build(case)
        model.optimizer.build(model.trainable_variables)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(x) - y) ** 2) / 16
        variables = model.trainable_variables
        model.optimizer.apply(tape.gradient(loss, variables), variables)

    run = tf.function(lambda *batch: strategy.run(step, batch), autograph=False)
    for start in range(8 * strategy.cluster_resolver.task_id, len(x), 16):
        run(tf.constant(x[start : start + 8]), tf.constant(y[start : start + 8]))
    return model.get_weights()


def overflow_on_the_second_worker(strategy):
    """Return a weight and the loss scale, after an overflow and then a sound step."""
    import tensorflow as tf

    with strategy.scope():
        x = keras.Variable([0.0])
        optimizer = keras.optimizers.LossScaleOptimizer(keras_clipada.ClipSGD(1), 8.0)
        optimizer.build([x])
    run = tf.function(
        lambda g: strategy.run(lambda: optimizer.apply([g], [x])), autograph=False
    )
    for gradient in ([1.0, np.inf][strategy.cluster_resolver.task_id], 1.0):
        run(tf.constant([gradient]))
    return x.numpy(), [float(optimizer.dynamic_scale.numpy())]


if __name__ == "__main__":
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    results = [train_as_worker(strategy, case) for case in json.loads(sys.argv[2])]
    results.append(overflow_on_the_second_worker(strategy))
    with open(sys.argv[1], "w") as file:
        json.dump(results, file, default=np.ndarray.tolist)
