"""On eight JAX devices, the weights are those of one device with the whole batch."""

import keras
import numpy as np
import pytest
from helpers import assert_close, dirty, fit, module_needs, replicas
from helpers.known_norms import linear_model
from helpers.spoiled import (
    assert_bad_batches_leave_no_trace,
    assert_state_stays_finite,
    normalized,
)

from keras_clipada import ClipMonitor, ClipSGD, NonFiniteGuard

jax = module_needs("jax")


def devices():
    found = keras.distribution.list_devices("cpu")
    assert len(found) == 8
    return found


def data_parallel():
    return keras.distribution.DataParallel(devices=devices())


def model_parallel():
    mesh = keras.distribution.DeviceMesh((2, 4), ["batch", "model"], devices())
    layouts = keras.distribution.LayoutMap(mesh)
    # These match no slot, so only the layout of its variable can shard one.
    layouts[".*hidden/kernel"] = (None, "model")
    layouts[".*/embeddings"] = (None, "model")
    return keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


def check(case, distribution):
    with distribution().scope():
        model, data = replicas.build(case)
        fit(model, data)
    assert_close(model.get_weights(), replicas.on_one_device(case))


@replicas.skips_spikes
@pytest.mark.parametrize("case", replicas.CASES, ids=str)
@pytest.mark.parametrize("distribution", [data_parallel, model_parallel])
def test_fit_equals_one_device(case, distribution):
    check(case, distribution)


@pytest.mark.parametrize("case", replicas.WRAPPED, ids=str)
def test_every_wrapped_optimizer_equals_one_device(case):
    check(case, data_parallel)


@pytest.mark.parametrize("name", ["ClipAdam", "Adam"])
def test_slots_are_sharded_like_their_variables(name):
    with model_parallel().scope():
        model, data = replicas.build((name, {"gradient_accumulation_steps": 2}, False))
        fit(model, data)
    kernel = model.get_layer("hidden").kernel.value
    slots = [v.value for v in model.optimizer.variables if "hidden_kernel" in v.name]
    assert len(slots) == 3
    for array in (kernel, *slots):
        assert array.sharding.shard_shape(array.shape) == (3, 2)


@pytest.mark.parametrize(
    "distribution",
    [data_parallel, model_parallel],
)
def test_the_guard_undoes_a_bad_row_on_any_device(distribution):
    with distribution().scope():
        model = normalized(steps_per_execution=2)
        assert_bad_batches_leave_no_trace(model, normalized())


def test_with_no_callback_the_statistics_stay_finite():
    with model_parallel().scope():
        assert_state_stays_finite(normalized(), normalized())


@pytest.mark.parametrize(
    "distribution",
    [data_parallel, model_parallel],
)
def test_clip_rows_finds_a_bad_row_on_any_device(distribution):
    dirty.assert_replicas_equal_one_device(distribution().scope)


@pytest.mark.slow
def test_clip_rows_masks_and_mends_on_any_device(capsys):
    with data_parallel().scope():
        result = dirty.fit_with_gaps()
    assert "backward pass, the layer 'lambda" in capsys.readouterr().out
    dirty.assert_gaps_as_on_one_device(*result)


@pytest.mark.parametrize("steps", [1, 2])
def test_the_monitor_traces_the_norm_of_the_whole_batch(steps):
    x = np.outer(np.repeat([5, 5, 0.5, 0.5], 8) * np.tile([0, 2], 16), [0.6, 0.8])
    with data_parallel().scope():
        model, monitor = (
            linear_model(ClipSGD(), steps_per_execution=steps),
            ClipMonitor(),
        )
        fit(model, (x, x[:, 0]), 8, epochs=2, callbacks=[monitor, NonFiniteGuard()])
    assert_close(monitor.trace["norm"], np.repeat([5, 0.5] * 2, 2 // steps))
