"""`ClipMonitor`, on a model whose gradient norms are known in advance."""

import collections
import csv
import threading

import keras
import numpy as np
import pytest
from helpers import BACKEND, fit, only_on, several_steps, skips, small_model
from helpers.known_norms import NORMS, linear_model, run

from keras_clipada import (
    AdaGrad,
    ClipMonitor,
    ClipSGD,
    NonFiniteGuard,
    QuantileClipLevel,
)
from keras_clipada._backends import ops
from keras_clipada.diagnostics import _job_queue


def logged(history, epoch=0, prefix=""):
    names = ["grad_norm", "max_grad_norm", "clip_level", "clip_rate", "skipped_steps"]
    return pytest.approx([history[prefix + name][epoch] for name in names], rel=1e-5)


@pytest.mark.parametrize(
    "steps_per_execution", [1, pytest.param(4, marks=several_steps)]
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_logs_are_exact_and_restart_each_epoch(steps_per_execution, wrapped):
    optimizer = keras.optimizers.LossScaleOptimizer(ClipSGD()) if wrapped else ClipSGD()
    model = linear_model(optimizer, steps_per_execution=steps_per_execution)
    monitor = ClipMonitor()
    history = run(model, NORMS, monitor, epochs=2)
    assert logged(history, 0) == [2, 8, 1, 2 / 6, 0]
    assert logged(history, 1) == [2, 8, 1, 2 / 6, 0]
    assert logged(run(model, [0.5] * 6, monitor)) == [0.5, 0.5, 1, 0, 0]
    assert monitor.spike == (pytest.approx(8), 2, "linear/kernel")


def test_with_accumulation_the_norms_are_those_of_the_updates():
    model = linear_model(ClipSGD(gradient_accumulation_steps=2))
    assert logged(run(model, NORMS, ClipMonitor())) == [2, 4.375, 1, 2 / 3, 0]


def test_the_level_is_the_automatic_one_or_infinite():
    model = linear_model(
        ClipSGD(clip_level=QuantileClipLevel(0.5, 2), clip_mode="variable")
    )
    assert run(model, NORMS[:3], ClipMonitor())["clip_level"] == pytest.approx([0.5])
    assert run(linear_model(AdaGrad()), NORMS, ClipMonitor())["clip_level"] == [np.inf]


def test_numbers_reach_the_progress_bar_and_the_csv_file(tmp_path, capsys):
    logger = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    # That version's bar averages what it gets after each batch and after the epoch, by
    # the order in which they come. This callback keeps Keras from using threads.
    averages = keras.__version__.startswith("3.10.")
    in_order = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: None)
    callbacks = [logger, ClipMonitor(), *[in_order] * averages]
    run(linear_model(ClipSGD()), NORMS, *callbacks, verbose=1)
    shown = np.mean([0.5, 0.5, 8, 8, 8, 8, 8]) if averages else 8
    assert f"max_grad_norm: {shown:.4f}" in capsys.readouterr().out
    (row,) = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert float(row["clip_rate"]) == pytest.approx(2 / 6)


@only_on("tensorflow")
def test_numbers_reach_tensorboard(tmp_path):
    pytest.importorskip("tensorboard")
    import tensorflow as tf

    board = keras.callbacks.TensorBoard(tmp_path, write_graph=False, update_freq=1)
    run(linear_model(ClipSGD()), NORMS, ClipMonitor(), board)
    (path,) = (tmp_path / "train").glob("events*")
    scalars = collections.defaultdict(list)
    for event in tf.compat.v1.train.summary_iterator(str(path)):
        for value in event.summary.value:
            scalars[value.tag].append(float(tf.make_ndarray(value.tensor)))
    assert scalars["epoch_max_grad_norm"] == pytest.approx([8])
    assert scalars["batch_step_grad_norm"] == pytest.approx(NORMS)


def test_two_monitors_watch_the_two_optimizers_of_a_gan():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [self.add_weight((), "zeros") for _ in range(2)]
            self.both = [ClipSGD(), ClipSGD(clip_level=5.0)]
            for optimizer, part in zip(self.both, self.parts, strict=True):
                optimizer.build([part])
            # So that JAX's `fit` carries them from step to step.
            self.carried = [v for optimizer in self.both for v in optimizer.variables]

        def call(self, x):
            return x

        def update(self, x):
            for scale, optimizer in enumerate(self.both, start=1):
                optimizer.apply([scale * x[0, 0] / 0.6])

        def train_step(self, *arguments):
            *state, (x, _) = arguments
            if not state:
                self.update(x)
                # TensorFlow's `fit` refuses empty logs.
                return {"loss": x[0, 0]}
            ((trainable, others, *rest),) = state
            variables = self.trainable_variables + self.non_trainable_variables
            with keras.StatelessScope(
                list(zip(variables, [*trainable, *others], strict=True))
            ):
                self.update(x)
                trainable = [v.value for v in self.trainable_variables]
                others = [v.value for v in self.non_trainable_variables]
            return {}, (trainable, others, *rest)

    model = Pair()
    model.compile()
    monitors = [
        ClipMonitor(o, prefix)
        for o, prefix in zip(model.both, ["g_", "d_"], strict=True)
    ]
    history = run(model, NORMS, *monitors, NonFiniteGuard())
    assert logged(history, prefix="g_") == [2, 8, 1, 2 / 6, 0]
    assert logged(history, prefix="d_") == [4, 16, 5, 1 / 6, 0]


@pytest.mark.parametrize(("length", "warnings"), [(9, 0), (10, 1)])
def test_a_long_run_of_skips_is_warned_of_even_inside_one_execution(length, warnings):
    model = linear_model(ClipSGD(), steps_per_execution=1 if BACKEND == "torch" else 12)
    with pytest.warns(RuntimeWarning) as caught:
        history = run(model, [np.nan, 0.5, *[np.nan] * length, 0.5], ClipMonitor())
    assert sum("in a row" in str(w.message) for w in caught) == warnings
    assert logged(history) == [0.5, 0.5, 1, 0, length + 1]


def test_the_plot_has_every_norm_and_takes_a_name_as_text():
    monitor = ClipMonitor()
    with pytest.raises(ValueError, match="nothing to plot"):
        monitor.plot()
    # A TensorFlow graph cannot have such a name.
    run(linear_model(ClipSGD(), name=r"$\oops$", run_eagerly=True), NORMS, monitor)
    axes = monitor.plot()
    axes.figure.canvas.draw()
    lines = {line.get_label(): line for line in axes.lines}
    np.testing.assert_allclose(lines["clipped"].get_data(), [[2, 4], [8, 2]], rtol=1e-5)
    assert list(lines["not clipped"].get_xdata()) == [0, 1, 3, 5]
    assert set(lines["clip level"].get_ydata()) == {1}


def test_another_optimizer_is_refused():
    with pytest.raises(ValueError, match="Received: Adam"):
        fit(small_model(keras.optimizers.Adam()), callbacks=[ClipMonitor()])


@skips
def test_an_epoch_without_an_update_has_no_mean_norm():
    history = run(linear_model(ClipSGD()), [np.nan] * 3, ClipMonitor())
    names = "grad_norm", "max_grad_norm", "clip_rate"
    assert np.isnan([history[name] for name in names]).all()
    assert history["skipped_steps"] == [3]
    history = run(linear_model(ClipSGD(skip_above=2)), [5, 9], ClipMonitor())
    assert history["max_grad_norm"] == pytest.approx([9])
    assert np.isnan(history["grad_norm"]).all()


class LateReader(keras.callbacks.Callback):
    """Keras ends its batches in other threads, as it does for the progress bar."""

    async_safe = True

    def __init__(self):
        super().__init__()
        self.seen = {}

    def on_train_batch_end(self, batch, logs=None):
        self.seen[batch] = logs["step_grad_norm"]


@only_on("jax", "torch")
@pytest.mark.parametrize("is_read", [False, True])
def test_the_training_thread_fetches_nothing_within_an_epoch(is_read, monkeypatch):
    threads, fetch = [], ops.fetch

    def noting(x):
        threads.append(threading.current_thread())
        return fetch(x)

    monkeypatch.setattr(ops, "fetch", noting)
    monitor, reader, norms = ClipMonitor(), LateReader(), np.linspace(9, 0.1, 200)
    monkeypatch.setattr(_job_queue, "_LONGEST_DELAY", 0)
    run(linear_model(ClipSGD()), norms, monitor, *[reader] * is_read)
    assert threads[1:-1].count(threading.current_thread()) == 0
    np.testing.assert_allclose(monitor.trace["norm"], norms, rtol=1e-5)
    seen = [reader.seen[batch] for batch in sorted(reader.seen)]
    np.testing.assert_allclose(seen, list(norms) * is_read, rtol=1e-5)


def test_batches_that_end_out_of_order_are_done_in_order_and_get_their_own_result():
    jobs, done = _job_queue.JobQueue(), []
    for first in (0, 4, 8):
        jobs.add(first, lambda first=first: done.append(first) or f"from {first}")
    assert (jobs.result(7), done) == ("from 4", [0, 4])
    assert [jobs.result(last) for last in (9, 3, 9)] == ["from 8", "from 0", None]


def test_after_an_interruption_the_trace_has_every_step_and_the_model_is_as_before():
    def interrupt(batch, logs):
        if batch == 4:
            raise KeyboardInterrupt

    model, monitor = linear_model(ClipSGD()), ClipMonitor()
    stop = keras.callbacks.LambdaCallback(on_train_batch_begin=interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(model, NORMS, monitor, stop)
    np.testing.assert_allclose(monitor.trace["norm"], NORMS[:4], rtol=1e-5)
    assert set(run(model, NORMS)) == {"loss"}
    assert len(monitor.trace["norm"]) == 4


def test_a_train_function_of_the_user_s_stays_in_use():
    model, calls = linear_model(ClipSGD()), []
    model.make_train_function()
    plain = model.train_function
    model.train_function = lambda *arguments: calls.append(1) or plain(*arguments)
    assert logged(run(model, NORMS, ClipMonitor())) == [2, 8, 1, 2 / 6, 0]
    assert len(calls) == len(NORMS)
