"""Test set-up. `KERAS_BACKEND` picks the backend; `make test` runs all three."""

import gc
import os
from collections import defaultdict
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Without spare threads, logical devices can wait for each other for good.
os.environ.setdefault("PJRT_NPROC", "32")
# Threads only get in the way on tiny tensors, and suites run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Importing and tracing make millions of objects, which the collector would rescan.
gc.set_threshold(100_000)

import keras
import pytest

TUTORIALS = Path(__file__).parents[1] / "tutorials"
BACKEND = keras.backend.backend()
if BACKEND == "tensorflow":
    import tensorflow as tf

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0],
        [tf.config.LogicalDeviceConfiguration()] * 2,
    )

    class _UntunedOptions(tf.data.Options):
        """Otherwise `fit` ends by waiting up to seconds for a thread that is asleep."""

        def __init__(self):
            super().__init__()
            self.autotune.enabled = False

    tf.data.Options = _UntunedOptions
elif BACKEND == "jax":
    import jax

    # JAX 0.5 does not read this from the environment.
    jax.config.update("jax_num_cpu_devices", int(os.environ["JAX_NUM_CPU_DEVICES"]))


def pytest_sessionfinish():
    # Collecting all that the tests have traced would delay the exit by 20 seconds.
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Choose what `make test` leaves out on JAX and TensorFlow, which compile.

    They run the first case of each file's first test, and of each test that is for
    particular backends. PyTorch runs every case.
    """
    seen = defaultdict(set)
    for item in items:
        only = [mark.args for mark in item.iter_markers("only_on")]
        if any(BACKEND not in backends for backends in only):
            item.add_marker(pytest.mark.skip(f"needs {only}"))
            continue
        earlier, name = seen[item.path], item.name.partition("[")[0]
        is_wanted = not earlier or only or item.path.parent.name == "backends"
        if name in earlier:
            item.add_marker("repeat")
        if BACKEND != "torch" and (name in earlier or not is_wanted):
            item.add_marker("slow")
        earlier.add(name)


@pytest.fixture(autouse=True)
def _fresh_keras():
    keras.utils.set_random_seed(0)
    if BACKEND == "tensorflow":
        from keras_clipada._backends.tensorflow.runner import TensorFlowRunner

        TensorFlowRunner.spent_on_xla = 0
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(params=["as_found", pytest.param("gpu", marks=pytest.mark.slow)])
def either_path(request, monkeypatch):
    """Run a test as it comes, and again on the path that the step takes on a GPU."""
    if request.param == "gpu":
        from helpers.accelerators import pretend

        pretend(monkeypatch)


@pytest.fixture
def run_notebook(tmp_path, monkeypatch):
    import papermill

    monkeypatch.delenv("MPLBACKEND")

    def run(name, shows="image/png", **parameters):
        """Return what a notebook prints. It must also show something of this type."""
        notebook = papermill.execute_notebook(
            TUTORIALS / f"{name}.ipynb", None, parameters, cwd=tmp_path
        )
        outputs = [o for cell in notebook.cells for o in cell.get("outputs", [])]
        shown = [o.get("data", {}) for o in outputs]
        assert any(shows in data for data in shown)
        tables = [data.get("text/markdown", "") for data in shown]
        return "".join([*(o.get("text", "") for o in outputs), *tables])

    return run
