"""Under `tf.distribute`, the weights are those of one device with the whole batch."""

import json
import socket

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    count,
    dirty,
    finish_all,
    fit,
    module_needs,
    replicas,
    small_model,
    spoiled,
    start_python,
    values,
)
from helpers.known_norms import linear_model
from helpers.spoiled import assert_bad_batches_leave_no_trace, normalized

from keras_clipada import ClipAdam, ClipMonitor, Clipped, ClipSGD

tf = module_needs("tensorflow")


@pytest.fixture(scope="module")
def strategy():
    return replicas.mirrored()


def copies(strategy, variables):
    """Return each replica's own values of the variables."""
    local = [strategy.experimental_local_results(v.value) for v in variables]
    return [[v.numpy() for v in replica] for replica in zip(*local, strict=True)]


def apply_per_replica(strategy, build, gradients, compiled=True):
    with strategy.scope():
        x, optimizer = keras.Variable([0.0]), build()
        optimizer.build([x])

    def step():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        optimizer.apply([tf.gather(tf.constant(gradients), [replica])], [x])

    def run():
        strategy.run(step)

    (tf.function(run, autograph=False) if compiled else run)()
    return np.ravel(copies(strategy, [x])), optimizer


def wrapped_adam(*args, **options):
    return Clipped(keras.optimizers.Adam(*args, **options))


each_adam = pytest.mark.parametrize("adam", [ClipAdam, wrapped_adam])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("gradients", [[10.0, -9.0], [10.0, 10.0]])
@pytest.mark.parametrize(
    "build",
    [lambda: ClipSGD(1), lambda: Clipped(keras.optimizers.SGD(1.0))],
    ids=["own", "wrapped"],
)
def test_the_sum_over_replicas_is_what_is_clipped(strategy, build, gradients, compiled):
    x, _ = apply_per_replica(strategy, build, gradients, compiled)
    assert_close(x, [-1, -1])


@each_adam
def test_an_infinity_on_the_second_replica_is_skipped_under_loss_scaling(
    strategy, adam
):
    def build():
        return keras.optimizers.LossScaleOptimizer(adam())

    x, optimizer = apply_per_replica(strategy, build, [1.0, np.inf])
    assert_close(x, [0, 0], 0)
    assert count(optimizer.inner_optimizer.skipped_steps) == 1


@replicas.skips_spikes
@pytest.mark.parametrize(
    "case",
    [
        *replicas.CASES,
        *replicas.WRAPPED,
    ],
    ids=str,
)
def test_mirrored_fit_equals_one_device(strategy, case, either_path):
    with strategy.scope():
        model, data = replicas.build(case)
    fit(model, data)
    for weights in copies(strategy, model.weights):
        assert_close(weights, replicas.on_one_device(case))
    assert_close(*copies(strategy, model.optimizer.variables), 0)


def test_a_level_can_be_made_outside_the_strategy(strategy, either_path):
    level = keras.Variable(2.0, trainable=False)
    x, _ = apply_per_replica(strategy, lambda: ClipSGD(1, clip_level=level), [9.0, 9.0])
    assert_close(x, [-2, -2])


@each_adam
def test_mirrored_accumulation_equals_one_large_batch(strategy, adam):
    with strategy.scope():
        model = small_model(adam(0.05, gradient_accumulation_steps=2))
    large = small_model(adam(0.05))
    fit(model, batch_size=8)
    fit(large, batch_size=16)
    assert_close(values(model.weights), values(large.weights))


@each_adam
def test_mirrored_moving_averages_equal_one_device(strategy, adam):
    def build():
        return small_model(
            adam(0.05, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3)
        )

    with strategy.scope():
        model = build()
    single = build()
    fit(model)
    fit(single)
    assert_close(values(model.weights), values(single.weights))


@replicas.skips_spikes
@pytest.mark.slow
def test_two_workers_equal_one_device_and_drop_an_overflow_together(tmp_path):
    cases = replicas.CASES
    with socket.socket() as first, socket.socket() as second:
        for s in (first, second):
            s.bind(("127.0.0.1", 0))
        cluster = {
            "worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (first, second)]
        }
    workers = [
        start_python(
            replicas.__file__,
            tmp_path / f"{index}.json",
            json.dumps(cases),
            TF_CONFIG=json.dumps(
                {"cluster": cluster, "task": {"type": "worker", "index": index}}
            ),
            CUDA_VISIBLE_DEVICES="",
            no_proxy="127.0.0.1",
        )
        for index in range(2)
    ]
    finish_all(workers)
    for index in range(2):
        *results, after_overflow = json.loads((tmp_path / f"{index}.json").read_text())
        # Both workers halve the scale to 4, and then add up two gradients of 1 / 4.
        assert after_overflow == [[-0.5], [4.0]]
        for weights, case in zip(results, cases, strict=True):
            assert_close(weights, replicas.on_one_device(case))


def test_a_strategy_without_mirrored_variables_is_refused():
    central = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with central.scope(), pytest.raises(ValueError, match="Received: CentralStorage"):
        ClipAdam()


@pytest.mark.parametrize("scales_loss", [False, True])
def test_the_guard_undoes_a_bad_row_on_either_replica(strategy, scales_loss):
    def make():
        optimizer = ClipAdam()
        if scales_loss:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 64.0)
        return normalized(optimizer)

    with strategy.scope():
        model, reference = make(), make()
    assert_bad_batches_leave_no_trace(model, reference)
    # Keras keeps moving statistics for each replica apart.
    actual, expected = (copies(strategy, m.weights)[1] for m in (model, reference))
    assert_close(actual, expected)


def test_with_no_callback_each_replica_keeps_finite_statistics(strategy):
    with strategy.scope():
        model = normalized()
    with pytest.warns(RuntimeWarning, match="has skipped 2 "):
        fit(model, spoiled.data()[0])
    assert np.isfinite(copies(strategy, model.non_trainable_weights)).all()


def test_load_weights_builds_the_optimizer_under_the_strategy(strategy, tmp_path):
    with strategy.scope():
        model, resumed = small_model(ClipAdam()), small_model(ClipAdam())
    fit(model)
    model.save_weights(tmp_path / "model.weights.h5")
    resumed.load_weights(tmp_path / "model.weights.h5")
    fit(model)
    fit(resumed)
    assert_close(values(resumed.weights), values(model.weights), 0)


def test_the_monitor_traces_the_norm_of_the_whole_batch(strategy):
    with strategy.scope():
        model = linear_model(ClipSGD(track_variables=True))
    monitor, x = ClipMonitor(), np.float32([[0, 8], [6, 0], [1, 0], [0, 0]])
    fit(model, (x, x[:, 0]), 2, callbacks=[monitor])
    assert_close(monitor.trace["norm"], [5, 0.5])
    assert list(monitor.trace["variable"]) == ["linear/kernel", "first/kernel"]


@pytest.mark.parametrize("rows", [112, 97], ids=["short", "empty_replica"])
@pytest.mark.slow
def test_clip_rows_finds_a_bad_row_on_either_replica(strategy, rows):
    dirty.assert_replicas_equal_one_device(strategy.scope, rows)


@pytest.mark.slow
def test_clip_rows_masks_and_mends_on_either_replica(strategy, capsys):
    with strategy.scope():
        result = dirty.fit_with_gaps()
    assert "backward pass, the layer 'lambda" in capsys.readouterr().out
    dirty.assert_gaps_as_on_one_device(*result)


@pytest.mark.filterwarnings("ignore:.*That is so many")
def test_if_one_replica_has_no_good_row_the_batch_changes_nothing(strategy, capsys):
    with strategy.scope():
        model = dirty.net(keras.layers.BatchNormalization(), optimizer=ClipAdam())
    x, y = dirty.table(rows=32)
    dirty.fit_rows(model, x, y)
    variables = model.variables + model.optimizer.variables
    before = copies(strategy, variables)
    dirty.fit_rows(model, dirty.spoiled(x, rows=range(16, 32)), y)
    for replica, old in zip(copies(strategy, variables), before, strict=True):
        assert_close(replica, old, 0)
    assert "16 in a batch of which one device had no" in capsys.readouterr().out
