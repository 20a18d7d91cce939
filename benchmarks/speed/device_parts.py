"""The measurements of `device.py`. Each runs in a process of its own."""

import json
import sys
from importlib import import_module

import keras
import numpy as np

from benchmarks.speed.cases import BACKEND, CONTENDERS
from benchmarks.speed.diagnostics import LOGITS
from benchmarks.speed.encoders import plain_bert, token_rows
from benchmarks.speed.memory import OPTIMIZERS
from benchmarks.speed.parts import epoch_seconds, interleaved, peak_megabytes, steps_on
from keras_clipada import ClipRows

_STEPS = [
    "Keras Adam, global",
    "Optax Adam",
    "PyTorch fused Adam",
    "ClipAdam",
    "ClipRAdaGradD",
]
# The blocks and the width. ALBERT has the weights of one block.
_SIZES = {"bert": (12, 768), "albert": (1, 768), "tiny": (1, 64)}
_TOKENS, _BATCHES = 128, 8


def _device() -> tuple[str, float | None]:
    """Return the name of Keras' device, and its peak of bytes unless it is the CPU."""
    device, library = keras.Variable(0.0).value.device, import_module(BACKEND)
    if BACKEND == "jax":
        statistics = device.memory_stats() or {}
        return device.device_kind, statistics.get("peak_bytes_in_use")
    if BACKEND == "torch" and device.type == "cuda":
        return library.cuda.get_device_name(), library.cuda.max_memory_allocated()
    if BACKEND == "tensorflow" and "GPU" in device:
        config = library.config.experimental
        details = config.get_device_details(config.list_physical_devices("GPU")[0])
        return details.get("device_name", "GPU"), config.get_memory_info(device)["peak"]
    return str(device).rpartition("device:")[2], None


def setting() -> tuple[str, str]:
    """Return Keras' backend, and a line that names the device and the software."""
    version = import_module(BACKEND).__version__
    return BACKEND, f"{_device()[0]}, Keras {keras.__version__}, {BACKEND} {version}"


def steps(model: str) -> dict[str, float]:
    """Return the milliseconds of each optimizer's step alone."""
    names = [name for name in _STEPS if name in CONTENDERS]
    times = interleaved(steps_on(model, names), 10)
    return {name: float(np.median(ms)) for name, ms in times.items()}


def fit(name: str, model: str, batch_size: str) -> tuple[float, float]:
    """Return the milliseconds of a step of `fit`, and the peak megabytes.

    On a CPU, the peak is what the process gains after its imports.
    """
    before, rows = peak_megabytes(), int(batch_size)
    optimizer, _, callback = name.partition(" and ")
    network = plain_bert(*_SIZES[model])
    network.compile(OPTIMIZERS[optimizer](1e-5), LOGITS)
    x, y = token_rows(rows * _BATCHES, _TOKENS)
    ours = [ClipRows()] if callback else []

    def epoch(callbacks: list[keras.callbacks.Callback]) -> None:
        network.fit(x["token_ids"], y, rows, callbacks=[*ours, *callbacks], verbose=0)

    _compiling, *seconds = (epoch_seconds(epoch) for _ in range(3))
    peak = _device()[1]
    megabytes = peak_megabytes() - before if peak is None else peak / 2**20
    return 1000 * min(seconds) / _BATCHES, megabytes


if __name__ == "__main__":
    part, *arguments = sys.argv[1:]
    print(json.dumps(globals()[part](*arguments)))
