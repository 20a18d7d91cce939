"""Two JAX processes on this machine. As a script, this is one of them."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(os.environ.get("KERAS_BACKEND") != "jax", reason="needs JAX")
def test_a_monitor_on_one_process_alone_sees_the_whole_batch(tmp_path):
    # Keras must not be imported before the script has joined the other process.
    from helpers import KERAS, assert_close, finish_all, start_python

    if KERAS < (3, 13):
        pytest.skip("Keras takes only a tf.data.Dataset on several processes")

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    finish_all(
        start_python(__file__, rank, port, tmp_path, JAX_NUM_CPU_DEVICES="2")
        for rank in range(2)
    )
    first, second = (json.loads((tmp_path / f"{i}.json").read_text()) for i in "01")
    assert_close(first["norms"], [8, 0.5, 2] * 2)
    assert_close(first["history"]["grad_norm"], [3.5, 3.5])
    assert_close(first["weights"], second["weights"], 0)
    # Each epoch's clipped norms add up to 2.5.
    assert_close(first["moved"], [0.01 * 5 * 0.6, 0.01 * 5 * 0.8])


def train(rank, port, folder):
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )

    import keras
    import numpy as np
    from helpers.known_norms import linear_model

    from keras_clipada import ClipMonitor, ClipSGD

    keras.utils.set_random_seed(0)
    # The mean of the two processes' rows has each of the norms.
    norms = np.repeat([8, 0.5, 2], 2) * (0.5 + rank)
    x = np.outer(norms, [0.6, 0.8]).astype("float32")
    with keras.distribution.DataParallel(auto_shard_dataset=False).scope():
        model, monitor = linear_model(ClipSGD(0.01)), ClipMonitor()
        start = model.get_weights()
        options = {"shuffle": False, "verbose": 0, "callbacks": [monitor] * (rank == 0)}
        history = model.fit(x, x[:, 0], 2, epochs=2, **options).history
        weights = [w.item() for w in model.get_weights()]
    moved = [old.item() - new for old, new in zip(start, weights, strict=True)]
    norms = monitor.trace["norm"].tolist()
    result = {"history": history, "norms": norms, "weights": weights, "moved": moved}
    (folder / f"{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    train(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
