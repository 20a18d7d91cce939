"""Ways to drive an optimizer that are the same on every backend."""

import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_clipada
from helpers.reference import CLASSES

BACKEND = keras.backend.backend()
TESTS = Path(__file__).parents[1]
ROOT, SAVED = TESTS.parent, TESTS / "saved"
SHAPES = [(3, 2), (4,), ()]
KINDS = ["own", "wrapped"]
CLIP_CLASSES = [name for name, switches in CLASSES.items() if switches[1]]
only_on = pytest.mark.only_on
KERAS = tuple(map(int, keras.__version__.split(".")[:2]))
several_steps = pytest.mark.skipif(
    BACKEND == "torch" and KERAS < (3, 16), reason="needs `steps_per_execution`"
)
# For a model that Keras 3.15 has written: its layers have arguments that are newer.
reads_new_layers = pytest.mark.skipif(KERAS < (3, 15), reason="needs Keras 3.15")
# For slow tests of code that is the same on every backend: PyTorch compiles nothing.
once = only_on("torch")
# Otherwise the warning of a skipped update is an error.
skips = pytest.mark.filterwarnings("ignore:.* has skipped:RuntimeWarning")


def make(name, *args, **kwargs):
    return getattr(keras_clipada, name)(*args, **kwargs)


def sgd(kind, rate=1.0, gradient_accumulation_steps=None, **clipping):
    """Return clipped SGD of one of `KINDS`. Its step shows the clipped gradient."""
    window = {"gradient_accumulation_steps": gradient_accumulation_steps}
    if kind == "own":
        return keras_clipada.ClipSGD(rate, **window, **clipping)
    return keras_clipada.Clipped(keras.optimizers.SGD(rate, **window), **clipping)


def problem(steps=6, shapes=SHAPES, seed=0):
    """Return weights, and gradients whose norms fall on both sides of 1."""
    rng = np.random.default_rng(seed)

    def draw(scale):
        return [np.asarray(scale * rng.normal(size=s), "float32") for s in shapes]

    return draw(1.0), [draw([0.1, 3.0, 0.5][t % 3]) for t in range(steps)]


def stepper(optimizer, variables, compiled=False):
    """Return a function that applies one list of gradients to `variables`."""
    optimizer.build(variables)

    def apply(gradients):
        optimizer.apply(gradients, variables)

    if compiled and BACKEND == "tensorflow":
        import tensorflow as tf

        apply = tf.function(apply, autograph=False)
    elif compiled and BACKEND == "jax":
        import jax

        stateless = jax.jit(optimizer.stateless_apply)

        def apply(gradients):
            state = [v.value for v in optimizer.variables]
            new, state = stateless(state, gradients, [v.value for v in variables])
            everything = variables + optimizer.variables
            for variable, value in zip(everything, new + state, strict=True):
                variable.assign(value)

    def as_tensor(g):
        is_array = isinstance(g, np.ndarray | np.generic | list | float)
        # Unless it is given the type, Keras 3.16 rounds float64 on PyTorch.
        dtype = getattr(g, "dtype", None) if BACKEND == "torch" else None
        return keras.ops.convert_to_tensor(g, dtype) if is_array else g

    return lambda gradients: apply([as_tensor(g) for g in gradients])


def train(optimizer, weights, gradients, compiled=False, dtype="float32"):
    """Return the weights after one `apply` for each item of `gradients`."""
    dtypes = [dtype] * len(weights) if isinstance(dtype, str) else dtype
    variables = [
        keras.Variable(np.array(w), dtype=d)
        for w, d in zip(weights, dtypes, strict=True)
    ]
    step = stepper(optimizer, variables, compiled)
    for g in gradients:
        step(g)
    return values(variables)


def rates(model, multipliers):
    """Return each variable's step along a gradient of 1, by its path."""
    variables = model.trainable_variables
    before = values(variables)
    optimizer = sgd("own", clip_level=None, learning_rate_multipliers=multipliers)
    stepper(optimizer, variables)([np.ones(v.shape, "float32") for v in variables])
    steps = zip(variables, before, values(variables), strict=True)
    return {v.path: float(np.mean(old - new)) for v, old, new in steps}


def values(variables):
    return [np.array(keras.ops.convert_to_numpy(v), "float64") for v in variables]


def count(variable):
    return int(variable.numpy())


def assert_close(actual, expected, tolerance=1e-5):
    for a, e in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            a, e, rtol=tolerance, atol=tolerance, equal_nan=False
        )


def small_model(optimizer=None, embedding=False, **compile_options):
    """Return a regression model, with the same weights every time."""
    layers = keras.layers
    front = [layers.Embedding(50, 4), layers.Flatten()] if embedding else []
    model = keras.Sequential(
        [
            keras.Input((3,), dtype="int32" if embedding else "float32"),
            *front,
            layers.Dense(8, activation="tanh", name="hidden"),
            layers.Dense(1, name="out"),
        ]
    )
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(size=tuple(w.shape)) / 2 for w in model.weights])
    if optimizer is not None:
        model.compile(optimizer=optimizer, loss="mse", **compile_options)
    return model


def built(optimizer):
    """Return `small_model`, with the optimizer's state made and ready to load into."""
    model = small_model(optimizer)
    model.optimizer.build(model.trainable_variables)
    return model


def reloaded(model, folder):
    """Return the model as it comes back from a `.keras` file."""
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def assert_resumes(model, folder):
    """Check that a saved copy goes on as the model does, and return the copy."""
    loaded = reloaded(model, folder)
    fit(model)
    fit(loaded)
    assert_close(everything(loaded), everything(model))
    return loaded


def everything(model):
    return values(model.weights + model.optimizer.variables)


def small_data(rows=64, embedding=False):
    rng = np.random.default_rng(1)
    if embedding:
        x = rng.integers(12, size=(rows, 3)).astype("int32")
    else:
        x = rng.normal(size=(rows, 3)).astype("float32")
    return x, rng.standard_t(2, size=(rows, 1)).astype("float32")


def native_batches(x, y, size, shuffle):
    """Return a `DataLoader` on PyTorch, and a `tf.data.Dataset` elsewhere."""
    if BACKEND == "torch":
        import torch

        return torch.utils.data.DataLoader(list(zip(x, y, strict=True)), size, shuffle)
    rows = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((x, y))
    return (rows.shuffle(len(x), seed=0) if shuffle else rows).batch(size)


def fit(model, data=None, batch_size=16, **options):
    x, y = data or small_data()
    options = {"shuffle": False, "verbose": 0} | options
    return model.fit(x, y, batch_size=batch_size, **options)


def examples(page):
    """Return the Python blocks of a page of the manual."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def start_python(*arguments, **environment):
    """Start a Python process that can import these helpers."""
    paths = [
        str(TESTS),
        "" if BACKEND == "tensorflow" else str(TESTS / "helpers/without_tensorflow"),
        *os.environ.get("PYTHONPATH", "").split(os.pathsep),
    ]
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    """Return the exit status and the output of a process."""
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    return process.returncode, output


def finish_all(processes):
    """Wait for processes that work together, and check that each has succeeded."""
    processes = list(processes)
    try:
        for process in processes:
            status, output = finish(process)
            assert status == 0, output
    finally:
        for process in processes:
            process.kill()


def module_needs(backend):
    """Skip the calling module on other backends, or return the backend's package."""
    if backend != BACKEND:
        pytest.skip(f"needs {backend}", allow_module_level=True)
    return pytest.importorskip(backend)
