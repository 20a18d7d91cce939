"""In two PyTorch processes, the weights are those of one with the whole batch.

As a script, this is one of the two.
"""

import json
import sys

import keras
import numpy as np
import pytest
from helpers import (
    KERAS,
    assert_close,
    dirty,
    finish_all,
    fit,
    module_needs,
    replicas,
    small_data,
    spoiled,
    start_python,
    values,
)

from keras_clipada import ClipAdam, ClipMonitor, NonFiniteGuard

torch = module_needs("torch")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def train(model, forward, batches):
    variables = model.trainable_variables
    for x, y in batches:
        model.zero_grad()
        torch.mean((forward(x) - y) ** 2).backward()
        model.optimizer.apply([v.value.grad for v in variables], variables)
    return values(model.weights)


def with_ddp(case, rank):
    model, data = replicas.build(case)
    forward = torch.nn.parallel.DistributedDataParallel(model)
    halves = (torch.from_numpy(array).split(8)[rank::2] for array in data)
    return train(model, forward, zip(*halves, strict=True))


def model_parallel(mesh_shape, split_layer):
    distribution = keras.distribution
    devices = distribution.list_devices()
    mesh = distribution.DeviceMesh(mesh_shape, ["batch", "model"], devices)
    layouts = distribution.LayoutMap(mesh)
    layouts[f".*{split_layer}/kernel"] = (None, "model")
    layouts[f".*{split_layer}/bias"] = ("model",)
    options = {"batch_dim_name": "batch", "auto_shard_dataset": False}
    return distribution.ModelParallel(layout_map=layouts, **options)


def sharded(case, mesh_shape, rank):
    with model_parallel(mesh_shape, "hidden").scope():
        model, data = replicas.build(case)
        ways = mesh_shape[0]
        own = [array[rank % ways :: ways] for array in data]
        fit(model, own, batch_size=16 // ways, callbacks=[ClipMonitor()])
        kernel = model.get_layer("hidden").kernel.value
        assert kernel.to_local().shape[-1] == 8 // mesh_shape[1]
        return values(model.weights)


WAYS = {
    "ddp": with_ddp,
    "split_variables": lambda case, rank: sharded(case, (1, 2), rank),
    "split_batch": lambda case, rank: sharded(case, (2, 1), rank),
}
has_dtensor = pytest.mark.skipif(KERAS < (3, 16), reason="needs Keras' distribution")


def with_nan_on_one_rank(rank):
    """Return the state after a few bad batches, and after a run of them."""
    keras.config.set_dtype_policy("mixed_float16")
    with keras.distribution.DataParallel(auto_shard_dataset=False).scope():
        scaled = keras.optimizers.LossScaleOptimizer(ClipAdam(), initial_scale=1024.0)
        model, results = spoiled.normalized(scaled), []
        for bad in (slice(None, None, 32), slice(None)):
            x, y = (array[rank::2] for array in small_data(rows=256))
            x[bad] = np.nan if rank else x[bad]
            fit(model, (x, y), 8, callbacks=[NonFiniteGuard(patience=5)])
            assert np.isfinite(values(model.non_trainable_weights)).all()
            counts = [scaled.dynamic_scale, scaled.inner_optimizer.skipped_steps]
            results.append(values(counts + model.trainable_weights))
    return results


def fully_sharded(rank):
    from torch.distributed.fsdp import fully_shard

    model, data = replicas.build(replicas.CASES[0])
    fully_shard(model)
    with pytest.raises(ValueError, match="`fully_shard`") as caught:
        fit(model, data)
    return str(caught.value)


def with_bad_rows(rank, mesh_shape=None):
    x, y = dirty.table()
    x = dirty.spoiled(dirty.spoiled(x), -999, [31, 100])
    keras.utils.set_random_seed(0)
    if mesh_shape:
        distribution = model_parallel(mesh_shape, "dense")  # The first layer only.
    else:
        distribution = keras.distribution.DataParallel(auto_shard_dataset=False)
    with distribution.scope():
        model = dirty.net(metrics=["mae"])
        ways = mesh_shape[0] if mesh_shape else 2
        own = [array[rank % ways :: ways] for array in (x, y)]
        history = dirty.fit_rows(model, *own, dirty.BATCH // ways)
        return values(model.weights), history


def with_gaps(rank, mesh_shape=None):
    distribution = keras.distribution.DataParallel(auto_shard_dataset=False)
    ways = mesh_shape[0] if mesh_shape else 2
    with (model_parallel(mesh_shape, "dense") if mesh_shape else distribution).scope():
        return dirty.fit_with_gaps(slice(rank % ways, None, ways), dirty.BATCH // ways)


JOBS = {
    "gaps": with_gaps,
    "gaps_split_variables": lambda rank: with_gaps(rank, (1, 2)),
    "gaps_split_batch": lambda rank: with_gaps(rank, (2, 1)),
    "rows": with_bad_rows,
    "rows_split_variables": lambda rank: with_bad_rows(rank, (1, 2)),
    "rows_split_batch": lambda rank: with_bad_rows(rank, (2, 1)),
    "nan": with_nan_on_one_rank,
    "fully_shard": fully_sharded,
}


def on_two_ranks(job, folder):
    finish_all(
        start_python(__file__, job, rank, folder, GLOO_SOCKET_IFNAME=LOOPBACK)
        for rank in range(2)
    )
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@replicas.skips_spikes
@pytest.mark.parametrize(
    "way",
    [
        "ddp",
        pytest.param("split_variables", marks=[has_dtensor, pytest.mark.slow]),
        pytest.param("split_batch", marks=[has_dtensor, pytest.mark.slow]),
    ],
)
def test_two_processes_equal_one(way, tmp_path):
    for results in on_two_ranks(way, tmp_path):
        for weights, case in zip(results, replicas.CASES, strict=True):
            assert_close(weights, replicas.on_one_device(case))


@has_dtensor
@pytest.mark.slow
def test_under_the_guard_both_ranks_drop_and_stop_together(tmp_path):
    first, second = on_two_ranks("nan", tmp_path)
    assert first == second
    assert [state[:2] for state in first] == [[1024, 4], [1024, 9]]


@has_dtensor
@pytest.mark.slow
@pytest.mark.parametrize("job", ["rows", "rows_split_variables", "rows_split_batch"])
def test_clip_rows_weighs_the_good_rows_of_both_ranks_alike(job, tmp_path):
    reference = dirty.net(metrics=["mae"])
    expected = dirty.fit_good(reference, dirty.table())
    for weights, history in on_two_ranks(job, tmp_path):
        assert history["rows_left_out"] == [4]
        assert_close(weights, values(reference.weights))
        assert_close([history[name] for name in expected], expected.values())


@has_dtensor
@pytest.mark.slow
@pytest.mark.parametrize("job", ["gaps", "gaps_split_variables", "gaps_split_batch"])
def test_clip_rows_masks_and_mends_on_both_ranks(job, tmp_path):
    for result in on_two_ranks(job, tmp_path):
        dirty.assert_gaps_as_on_one_device(*result)


@pytest.mark.slow
def test_fully_shard_is_refused(tmp_path):
    assert all("ModelParallel" in e for e in on_two_ranks("fully_shard", tmp_path))


if __name__ == "__main__":
    way, rank, folder = sys.argv[1:]
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/group", rank=int(rank), world_size=2
    )
    with keras.device("cpu"):
        if way in JOBS:
            results = JOBS[way](int(rank))
        else:
            results = [WAYS[way](case, int(rank)) for case in replicas.CASES]
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump(results, file, default=np.ndarray.tolist)
    torch.distributed.destroy_process_group()
