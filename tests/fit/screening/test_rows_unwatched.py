"""Where `ClipRows` cannot judge, it does what Keras does, and says so once."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, only_on, skips
from helpers.dirty import assert_no_harm, compiled, fit_rows, net, spoiled, table, twice

from keras_clipada import ClipAdam, ClipRows, NonFiniteGuard

layers, ops = keras.layers, keras.ops


def assert_stands_aside(make, x, y, words, **options):
    with pytest.warns(UserWarning, match="ClipRows is not watching") as caught:
        assert_no_harm(make, x, y, **options)
    (message,) = [str(w.message) for w in caught if "ClipRows" in str(w.message)]
    assert words in message


class Linear(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1)

    def call(self, x):
        return self.dense(x)


def test_a_model_without_call():
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.built = True

        def _symbolic_build(self, *args, **kwargs):
            self.optimizer.build([])

        def train_step(self, *arguments):
            logs = {"seen": ops.sum(arguments[-1][1])}
            return (logs, arguments[0]) if BACKEND == "jax" else logs

    assert_stands_aside(lambda: compiled(Gan(), None), *table(), "no `call`", epochs=2)


class Measuring(Linear):
    """Its own step only reports a number."""

    def train_step(self, *arguments):
        logs = {"seen": ops.sum(arguments[-1][1])}
        return (logs, arguments[0]) if BACKEND == "jax" else logs


def measuring(loss):
    model = Measuring()
    model(table()[0])
    return compiled(model, loss)


def test_a_step_with_targets_and_no_compiled_loss():
    assert_stands_aside(lambda: measuring(None), *table(), "watching the targets")


def test_a_step_that_ignores_its_compiled_loss():
    x, y = table()
    with pytest.warns(UserWarning, match="not the one from `compile`"):
        assert fit_rows(measuring("mse"), spoiled(x), y)["rows_left_out"] == [4]


@pytest.mark.parametrize("phase", ["train", "test"])
def test_a_function_of_the_model_s_own(phase):
    def make_function(self, force=False):
        def function(*arguments):
            if BACKEND == "tensorflow":
                next(arguments[0])
            return ({"own": 7.0}, arguments[0]) if BACKEND == "jax" else {"own": 7.0}

        setattr(self, f"{phase}_function", function)

    kind = type("Own", (Linear,), {f"make_{phase}_function": make_function})

    def make():
        model = kind()
        model(x)
        return compiled(model)

    x, y = table()
    words = f"own {phase} function"
    assert_stands_aside(make, x, y, words, validation_data=(x, y))


@pytest.mark.parametrize("sizes", [[3], [3, 40]], ids=["known", "varying"])
def test_a_part_without_rows(sizes):
    class Graph(Linear):
        def call(self, x):
            return super().call(x[0]) + ops.mean(x[1])

    x, y = table(rows=32)
    x[0, 0] = -999

    def losses(*callbacks):
        keras.utils.set_random_seed(0)
        batches = [((x, table(size)[0]), y) for size in sizes * 3]
        batches.append(((x[:9], table(5)[0]), y[:9]))
        model = Graph()
        model.compile(ClipAdam(), "mse")
        options = {"steps_per_epoch": len(batches), "shuffle": False, "verbose": 0}
        run = model.fit((b for b in batches), callbacks=list(callbacks), **options)
        return run.history["loss"]

    with pytest.warns(UserWarning, match="rows on their first axis|differed in length"):
        assert_close(losses(ClipRows()), losses())


@only_on("tensorflow")
def test_an_output_that_exists_only_in_training():
    class Auxiliary(Linear):
        def call(self, x, training=False):
            result = super().call(x)
            return (result, 2 * result) if training else result

    x, y = table()
    assert_stands_aside(
        lambda: compiled(Auxiliary(), ("mse", "mae")), x, (y, y), "in inference mode"
    )


@only_on("tensorflow")
def test_ragged_rows():
    import tensorflow as tf

    class Bag(Linear):
        def call(self, x):
            return super().call(tf.reduce_sum(x, 1)[:, None])

    x, y = table()
    x = tf.ragged.constant([row[: 1 + i % 4] for i, row in enumerate(x)], tf.float32)
    assert_stands_aside(lambda: compiled(Bag()), x, y, "Pad ragged rows")


@only_on("tensorflow")
def test_a_step_that_gives_its_unbuilt_model_other_inputs():
    class Slicing(Linear):
        def train_step(self, batch):
            return super().train_step((batch[0][:, :2], batch[1]))

    assert_stands_aside(lambda: compiled(Slicing()), *table(), "in inference mode")


def test_a_loss_that_overrides_call_and_has_no_rows():
    class Whole(keras.losses.Loss):
        def __call__(self, y, p, sample_weight=None):
            return ops.mean((y - p) ** 2)

    x, y = table()
    assert_stands_aside(lambda: net(loss=Whole()), x, y, "one number for the whole")
    with pytest.warns(UserWarning, match="one number for the whole"):
        history = fit_rows(net(loss=Whole()), x, spoiled(y))
    assert history["rows_left_out"] == [4]
    assert np.isfinite(history["loss"]).all()


@only_on("jax")
def test_a_layer_inside_a_mapping_is_judged_by_the_model_s_output():
    class Mapping(Linear):
        def build(self, shape):
            self.dense.build(shape)

        def call(self, x):
            return ops.vectorized_map(self.dense, x[:, None])[:, 0]

    x, y = table()
    with pytest.warns(UserWarning, match="the activations of dense"):
        history = fit_rows(compiled(Mapping()), spoiled(x, -999), y)
    assert history["rows_left_out"] == [4]


class OwnNormalization(layers.Layer):
    def build(self, shape):
        self.mean = self.add_weight(shape[-1:], "zeros", trainable=False)

    def call(self, x, training=False):
        if not training:
            return x - self.mean
        self.mean.assign(0.99 * self.mean + 0.01 * ops.mean(x, 0))
        return x - ops.mean(x, 0)


def exponential(front):
    last = layers.Dense(1, "exponential", kernel_initializer="ones")
    return compiled(keras.Sequential([keras.Input((4,)), front, last]), "poisson")


@pytest.mark.parametrize("offset", [22, 2000], ids=["some", "all"])
def test_rows_that_overflow_only_with_the_moving_statistics_of_a_user_s_layer(offset):
    x, y = table()
    words = "not finite in inference mode"
    assert_stands_aside(
        lambda: exponential(OwnNormalization()), x / 2 + offset, abs(y), words
    )


def test_a_model_that_fails_in_inference_mode_trains_after_two_batches():
    class Untrusty(Linear):
        def call(self, x, training=False):
            return super().call(x if training else x * np.nan)

    x, y = table(rows=256)
    model, reference = compiled(Untrusty()), compiled(Untrusty())
    model(x), reference(x)
    reference.set_weights(model.get_weights())
    with (
        pytest.warns(RuntimeWarning, match="left out 64 of 256"),
        pytest.warns(UserWarning, match="not finite in inference mode"),
    ):
        fit_rows(model, x, y)
    reference.fit(x[64:], y[64:], shuffle=False, verbose=0)
    assert_close(model.get_weights(), reference.get_weights())


@skips
@pytest.mark.parametrize("rows", [32, 640], ids=["one batch an epoch", "many"])
def test_the_guard_stops_a_run_whose_weights_are_nan(rows):
    model = net(optimizer=ClipAdam())
    model.weights[-1].assign([np.nan])
    with warnings.catch_warnings(record=True, action="always") as caught:
        history = fit_rows(model, *table(rows), callbacks=[NonFiniteGuard(5)], epochs=9)
    messages = " ".join(str(w.message) for w in caught)
    assert "NonFiniteGuard stopped the training" in messages
    assert "bias' has NaN" in messages
    assert len(history["loss"]) == (7 if rows == 32 else 1)
    assert not any(history["rows_left_out"])


@pytest.mark.parametrize("phase", ["train", "test"])
def test_an_interrupt_before_a_batch_leaves_the_next_call_as_in_keras(phase):
    def interrupt(batch, logs=None):
        raise KeyboardInterrupt

    (x, y), model, stop = table(), net(), keras.callbacks.Callback()
    setattr(stop, f"on_{phase}_batch_begin", interrupt)
    run = model.fit if phase == "train" else model.evaluate
    with pytest.raises(KeyboardInterrupt):
        run(x, y, verbose=0, callbacks=[ClipRows(), stop])
    result = run(x, spoiled(y, rows=[0]), len(x), verbose=0)
    assert np.isnan(result.history["loss"] if phase == "train" else result)


def test_two_threads_can_share_a_loss():
    """The first thread to call the loss waits there until the other has trained."""
    is_inside, is_done = threading.Event(), threading.Event()

    class Waiting(keras.losses.MeanSquaredError):
        def call(self, y, p):
            if self.reduction is None and not is_inside.is_set():
                is_inside.set()
                assert is_done.wait(120)
            return super().call(y, p)

    loss, (x, y) = Waiting(), table()
    first, second = twice(lambda: net(loss=loss))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(fit_rows, first, spoiled(x), y)
        assert is_inside.wait(120)
        try:
            history = fit_rows(second, spoiled(x), y)
        finally:
            is_done.set()
        assert waiting.result() == history
    assert history["rows_left_out"] == [4]
    assert loss.reduction == "sum_over_batch_size"
    assert_close(first.get_weights(), second.get_weights(), 0)
