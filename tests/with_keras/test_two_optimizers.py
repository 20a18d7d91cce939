"""A model with a train step of its own and two optimizers, as a GAN has."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, fit, skips, small_model, spoiled

from keras_clipada import ClipAdam, NonFiniteGuard


class Pair(keras.Model):
    """Trains each of two parts with an optimizer of its own."""

    def __init__(self, place):
        super().__init__()
        self.parts = [
            keras.Sequential(
                [keras.Input((3,)), keras.layers.BatchNormalization(), small_model()]
            )
            for _ in range(2)
        ]
        self.tracker = keras.metrics.Mean(name="part_loss")
        self.place, self.built = place, True
        self.compile(jit_compile=False)
        if place == "dict":
            self.by_name = {"first": ClipAdam(0.1), "second": ClipAdam(0.1)}
        else:
            for part in self.parts:
                part.compile(ClipAdam(0.1))
        for part, optimizer in self.pairs():
            optimizer.build(part.trainable_variables)

    @property
    def metrics(self):
        return [self.tracker]

    def call(self, x):
        return self.parts[0](x)

    def pairs(self):
        if self.place == "dict":
            return zip(self.parts, self.by_name.values(), strict=True)
        return [(part, part.optimizer) for part in self.parts]

    def train_step(self, data):
        for part, optimizer in self.pairs():
            loss, gradients = loss_and_gradients(part, *data)
            optimizer.apply(gradients, part.trainable_variables)
            self.tracker.update_state(loss)
        return {"part_loss": self.tracker.result()}


def loss_and_gradients(part, x, y):
    def find_loss():
        return keras.ops.mean((part(x, training=True) - y) ** 2)

    if BACKEND == "torch":
        part.zero_grad()
        (loss := find_loss()).backward()
        return loss.detach(), [v.value.grad for v in part.trainable_variables]
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = find_loss()
    return loss, tape.gradient(loss, part.trainable_variables)


class StatelessPair(Pair):
    """On JAX, the optimizers' variables travel among the model's own."""

    def __init__(self, place):
        super().__init__(place)
        for number, (_, optimizer) in enumerate(self.pairs()):
            setattr(self, f"state_{number}", list(optimizer.variables))

    def train_step(self, state, data):
        import jax

        groups = (
            self.trainable_variables,
            self.non_trainable_variables,
            self.optimizer.variables,
            self.metrics_variables,
        )
        flat = zip(keras.tree.flatten(groups), keras.tree.flatten(state), strict=True)
        with keras.StatelessScope(list(flat)):
            for part, optimizer in self.pairs():
                others = [v.value for v in part.non_trainable_variables]

                def find_loss(weights, part=part, others=others):
                    x, y = data
                    result, new = part.stateless_call(weights, others, x, training=True)
                    return keras.ops.mean((result - y) ** 2), new

                weights = [v.value for v in part.trainable_variables]
                (loss, new), gradients = jax.value_and_grad(find_loss, has_aux=True)(
                    weights
                )
                for variable, x in zip(part.non_trainable_variables, new, strict=True):
                    variable.assign(x)
                optimizer.apply(gradients, part.trainable_variables)
                self.tracker.update_state(loss)
            logs = {"part_loss": self.tracker.result()}
            return logs, tuple([v.value for v in group] for group in groups)


@skips
@pytest.mark.parametrize("place", ["dict", "parts"])
@pytest.mark.parametrize("guarded", [False, True])
def test_bad_batches_leave_no_trace_wherever_the_optimizers_are(place, guarded):
    make = StatelessPair if BACKEND == "jax" else Pair
    model, reference, (bad, good) = make(place), make(place), spoiled.data()
    loss = fit(model, bad, callbacks=[NonFiniteGuard()] * guarded).history["part_loss"]
    expected = fit(reference, good).history["part_loss"]
    for part, other in zip(model.parts, reference.parts, strict=True):
        assert_close(part.get_weights(), other.get_weights())
    np.testing.assert_allclose(loss, expected if guarded else np.nan, 1e-5)
