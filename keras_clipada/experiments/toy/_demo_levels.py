"""Two tasks that need different clip levels, with "auto" beside Keras' fixed ones."""

from collections.abc import Callable

import keras
import numpy as np

from keras_clipada import ClipAdam, WarmupLinearDecay
from keras_clipada.experiments.toy._restarting import restarter

_SEEDS, _STEPS, _BATCH, _FEATURES, _RATE = 3, 1500, 8, 4, 0.01
_LEVELS = (1, 10, 100)

# Each makes noisy targets from the true values.
_Noise = Callable[[np.random.Generator, np.ndarray], np.ndarray]
_TASKS: dict[str, _Noise] = {
    "with outliers": lambda rng, y: y + rng.standard_t(1, y.shape) / 2,
    "skewed, like costs": lambda rng, y: y * rng.lognormal(-0.5, 1, y.shape),
}


def compare_levels() -> None:
    """Print the error of a small network on each task, for each way to clip."""
    print(
        f"One network and one rate on two kinds of target, {_STEPS} steps.\n"
        f"Squared error over the true values' variance, median of {_SEEDS} seeds.\n"
    )
    schedule = WarmupLinearDecay(_RATE, _STEPS, warmup_ratio=0)
    optimizers = {
        f"Adam(global_clipnorm={level})": keras.optimizers.Adam(
            schedule, global_clipnorm=level
        )
        for level in _LEVELS
    } | {'ClipAdam(clip_level="auto")': ClipAdam(schedule, clip_level="auto")}
    row = "{:<30}" + "{:>22}" * len(_TASKS)
    print(row.format("targets", *_TASKS))
    for name, optimizer in optimizers.items():
        errors = _errors(optimizer)
        print(row.format(name, *(f"{error:.3f}" for error in errors)), flush=True)


def _errors(optimizer: keras.optimizers.Optimizer) -> list[float]:
    """Return the median error on each task."""
    layers = [keras.layers.Dense(16, "relu"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((_FEATURES,)), *layers])
    together = 1 if keras.backend.backend() == "torch" else 100
    model.compile(optimizer, "mse", steps_per_execution=together)
    restart = restarter(model)

    def error(noise: _Noise, seed: int) -> float:
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(_STEPS * _BATCH, _FEATURES)).astype("float32")
        truth = 1 + np.abs(x[:, :1]) + np.maximum(x[:, 1:2], 0)
        y = noise(rng, truth)
        restart()
        model.set_weights([rng.normal(size=w.shape) / 4 for w in model.weights])
        model.fit(x, y, _BATCH, shuffle=False, verbose=0)
        # Keras 3.16's `predict_on_batch` fails on JAX with `steps_per_execution`.
        predicted = keras.ops.convert_to_numpy(model(x))
        return np.mean((predicted - truth) ** 2) / np.var(truth)

    return [
        float(np.median([error(noise, seed) for seed in range(_SEEDS)]))
        for noise in _TASKS.values()
    ]
