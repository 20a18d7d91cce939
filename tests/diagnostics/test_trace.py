"""Single steps in `ClipMonitor`: the trace, its spikes, and each variable's norm."""

import math
import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import (
    KINDS,
    assert_close,
    assert_resumes,
    built,
    fit,
    once,
    only_on,
    several_steps,
    sgd,
    skips,
    small_model,
    stepper,
    values,
)
from helpers.known_norms import NORMS, linear_model, run

from keras_clipada import ClipAdam, ClipMonitor, Clipped, ClipSGD
from keras_clipada._backends import ops


def by_hand(optimizer, gradients, start=0):
    """Return a monitor that has followed a loop of one's own."""
    variables = [keras.Variable([0.0], name=name) for name in "ab"]
    step, monitor = stepper(optimizer, variables), ClipMonitor(optimizer)
    optimizer.variables[0].assign(start)
    monitor.on_epoch_begin(0)
    for batch, (a, b) in enumerate(gradients):
        step([[float(a)], [float(b)]])
        monitor.on_train_batch_end(batch)
    return monitor


def spikes_of(norms, **options):
    return by_hand(ClipSGD(), [(norm, 0) for norm in norms]).spikes(**options)


@skips
@pytest.mark.parametrize("kind", KINDS)
def test_the_trace_and_the_batch_logs_have_each_step_s_own_norm(kind):
    seen, monitors = [], [ClipMonitor(), ClipMonitor(prefix="again_")]
    reader = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: seen.append(logs["step_grad_norm"])
    )
    norms = [3.6, 506, 4.8, math.nan, 0.5, 0]
    history = run(linear_model(sgd(kind)), norms, *monitors, reader, epochs=2)
    assert "step_grad_norm" not in history
    np.testing.assert_allclose(seen, norms * 2, rtol=1e-5)
    first, second = "first/kernel", "linear/kernel"
    expected = pd.DataFrame(
        {
            "step": range(12),
            "norm": norms * 2,
            "level": 1.0,
            "clipped": [True, True, True, False, False, False] * 2,
            "skipped": [False, False, False, True, False, False] * 2,
            "variable": [second, second, second, first, second, first] * 2,
        }
    )
    for monitor in monitors:
        actual = pd.DataFrame(monitor.trace)
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False)


@skips
@several_steps
def test_an_execution_shows_its_largest_norm_or_the_step_that_was_not_finite():
    monitor = ClipMonitor()
    norms = [0.5, 8, 0.25, 0.5, 0.75, 0.25, 30, math.nan, 0.5, 0.25, 0.5]
    history = run(linear_model(ClipSGD(), steps_per_execution=3), norms, monitor)
    trace = monitor.trace
    assert list(trace["step"]) == [1, 4, 7, 10]
    np.testing.assert_allclose(trace["norm"], [8, 0.75, math.nan, 0.5], rtol=1e-5)
    assert list(trace["skipped"]) == [False, False, True, False]
    assert list(trace["clipped"]) == [True, False, False, False]
    assert history["max_grad_norm"] == pytest.approx([30])
    assert monitor.spike.step == 6


@once
@pytest.mark.parametrize("start", [0, 2**18 - 2, 2**31 - 9])
def test_a_skipped_step_has_its_number_and_its_variable_however_long_the_run(start):
    gradients = [(0, 2), (1, math.inf), (math.nan, 1), (0, 50), (0.5, 0)]
    trace = by_hand(ClipSGD(skip_above=10), gradients, start).trace
    assert list(trace["step"]) == list(range(start, start + 5))
    np.testing.assert_array_equal(trace["norm"], [2, math.nan, math.nan, 50, 0.5])
    assert list(trace["skipped"]) == [False, True, True, True, False]
    assert "".join(trace["variable"]) == "bbaba"


@once
def test_a_window_is_one_row_and_a_nan_that_was_applied_is_not_a_skip():
    optimizer = ClipSGD(gradient_accumulation_steps=2, skip_nonfinite=False)
    trace = by_hand(optimizer, [(1, 0), (5, 0), (math.nan, 0), (1, 0)]).trace
    assert list(trace["step"]) == [1, 3]
    np.testing.assert_array_equal(trace["norm"], [3, math.nan])
    assert not trace["skipped"].any()


@once
def test_a_late_spike_beats_a_larger_but_ordinary_early_gradient():
    norms = 100 * 0.95 ** np.arange(150)
    norms[[60, 120]] *= 5, 40
    worst, next_worst = spikes_of(norms, top=2)
    assert (worst.step, next_worst.step, worst.variable) == (120, 60, "a")
    assert worst.norm == pytest.approx(norms[120])
    assert worst.ratio == pytest.approx(norms[120] / np.median(norms[110:120]))


@once
def test_a_first_step_can_be_a_spike_and_a_lasting_rise_is_none():
    norms = [9, *[1] * 20, math.nan, *[50] * 20]
    assert spikes_of(norms) == [(0, 9, 9, "a")]
    assert spikes_of([]) == spikes_of([3]) == spikes_of([0, 0, 0]) == []
    with pytest.raises(ValueError, match="`top`"):
        spikes_of([], top=0)


@once
def test_a_step_takes_under_40_bytes_and_one_fetch(monkeypatch):
    optimizer, fetches, fetch = ClipSGD(), [], ops.fetch
    monitor = by_hand(optimizer, [(1, 2)])
    monkeypatch.setattr(ops, "fetch", lambda x: fetches.append(1) or fetch(x))
    monkeypatch.setattr(keras.Variable, "numpy", None)
    gradients = [keras.ops.ones((1,))] * 2
    tracemalloc.start()
    for batch in range(500):
        optimizer.apply(gradients)
        monitor.on_train_batch_end(batch)
    held = tracemalloc.take_snapshot().filter_traces(
        [tracemalloc.Filter(True, "*/diagnostics/*")]
    )
    tracemalloc.stop()
    assert 0 < sum(trace.size for trace in held.traces) < 40 * 500
    assert sum(column.nbytes for column in monitor.trace.values()) < 40 * 501
    assert len(fetches) == 500


@once
def test_the_plot_marks_skipped_steps_even_if_there_is_nothing_else():
    axes = by_hand(ClipSGD(skip_above=3), [(1, 0), (9, 0), (math.nan, 0)]).plot()
    steps = {line.get_label(): list(line.get_xdata()) for line in axes.lines}
    assert (steps["skipped"], steps["not finite"]) == ([1], [2])
    by_hand(ClipSGD(), [(math.nan, 0)]).plot().figure.canvas.draw()


@pytest.mark.parametrize("kind", KINDS)
def test_variable_norms_are_those_of_the_last_update_before_clipping(kind):
    optimizer = sgd(kind, track_variables=True)
    variables = [keras.Variable([0.0, 0.0]) for _ in range(2)]
    step = stepper(optimizer, variables, compiled=True)
    step([[3.0, 4.0], [3e20, 4e20]])
    step([[1.0, math.nan], [1.0, 1.0]])
    assert_close(values([optimizer.variable_norms]), [[5, 5e20]])


@once
@pytest.mark.parametrize(
    "make", [ClipAdam, lambda **options: Clipped(keras.optimizers.Adam(), **options)]
)
def test_tracking_adds_one_saved_variable_and_only_when_it_is_on(make, tmp_path):
    plain, model = built(make()).optimizer, small_model(make(track_variables=True))
    with pytest.raises(AttributeError, match="track_variables=False"):
        _ = plain.variable_norms
    assert plain.get_config()["track_variables"] is False
    fit(model)
    assert len(model.optimizer.variables) == len(plain.variables) + 1
    assert assert_resumes(model, tmp_path).optimizer.track_variables


def test_one_call_plots_each_variable_and_takes_its_name_as_text():
    monitor = by_hand(ClipSGD(), [(1, 2)])
    with pytest.raises(ValueError, match="track_variables=True"):
        monitor.plot_variables()
    monitor = ClipMonitor()
    # A TensorFlow graph cannot have such a name.
    model = linear_model(ClipSGD(track_variables=True), r"_$\oops$", run_eagerly=True)
    run(model, NORMS, monitor)
    axes = monitor.plot_variables()
    axes.figure.canvas.draw()
    names = [text.get_text() for text in axes.get_legend().get_texts()]
    assert names == [r"_$\oops$/kernel", "first/kernel"]
    drawn = [line.get_ydata() for line in axes.lines]
    assert_close(drawn, np.outer([0.8, 0.6], NORMS))


@only_on("jax")
def test_a_stateless_loop_reads_the_numbers_from_its_state():
    import jax

    optimizer, x = ClipSGD(track_variables=True), keras.Variable([0.0, 0.0])
    optimizer.build([x])

    @jax.jit
    def step(weights, state, gradients):
        weights, state = optimizer.stateless_apply(state, gradients, weights)
        with keras.StatelessScope(zip(optimizer.variables, state, strict=True)):
            return optimizer.grad_norm.value, optimizer.variable_norms.value

    state = [v.value for v in optimizer.variables]
    assert_close(step([x.value], state, [np.float32([3, 4])]), [5, [5]])


@once
def test_a_long_run_is_drawn_with_fewer_points_and_keeps_its_spike():
    gradients = [(50 if step == 124 else 1, 2) for step in range(250)]
    spiky, _ = by_hand(ClipSGD(track_variables=True), gradients).plot_variables().lines
    assert len(spiky.get_xdata()) <= 100
    assert [(x, y) for x, y in spiky.get_xydata() if y != 1] == [(123, 50)]
