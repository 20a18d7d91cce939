"""In two PyTorch processes, the weights are those of one with the whole batch.

As a script, this is one of the two.
"""

import json
import sys

import keras
import numpy as np
import pytest
import replicas
from helpers import assert_close, finish_all, fit, module_needs, start_python, values

from keras_clipada import ClipMonitor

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


def sharded(case, mesh_shape, rank):
    distribution = keras.distribution
    devices = distribution.list_devices()
    mesh = distribution.DeviceMesh(mesh_shape, ["batch", "model"], devices)
    layouts = distribution.LayoutMap(mesh)
    layouts[".*hidden/kernel"] = (None, "model")
    layouts[".*hidden/bias"] = ("model",)
    options = {"batch_dim_name": "batch", "auto_shard_dataset": False}
    with distribution.ModelParallel(layout_map=layouts, **options).scope():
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
has_dtensor = pytest.mark.skipif(
    tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16),
    reason="needs ModelParallel on PyTorch",
)


@replicas.skips_spikes
@pytest.mark.parametrize(
    "way",
    [
        "ddp",
        pytest.param("split_variables", marks=has_dtensor),
        pytest.param("split_batch", marks=[has_dtensor, pytest.mark.slow("torch")]),
    ],
)
def test_two_processes_equal_one(way, tmp_path):
    finish_all(
        start_python(__file__, way, rank, tmp_path, GLOO_SOCKET_IFNAME=LOOPBACK)
        for rank in range(2)
    )
    for rank in range(2):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        for weights, case in zip(results, replicas.CASES, strict=True):
            assert_close(weights, replicas.on_one_device(case))


if __name__ == "__main__":
    way, rank, folder = sys.argv[1:]
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/group", rank=int(rank), world_size=2
    )
    with keras.device("cpu"):
        results = [WAYS[way](case, int(rank)) for case in replicas.CASES]
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump(results, file, default=np.ndarray.tolist)
    torch.distributed.destroy_process_group()
