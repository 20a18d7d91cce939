"""A made-up table with a few bad rows, trained with `ClipRows` and without."""

import contextlib
import io
from typing import Any

import keras
import numpy as np

from keras_clipada import ClipAdam, ClipRows, WarmupLinearDecay
from keras_clipada.experiments.toy._restarting import restarter

_ROWS, _BATCH, _EPOCHS, _FEATURES = 40 * 512, 512, 15, 8
_KERAS, _OURS = "Adam(global_clipnorm=1)", "ClipAdam with ClipRows"


def compare_on_dirty_rows(figure: Any) -> None:
    """Print the final errors on clean rows, and draw those of each epoch."""
    rng = np.random.default_rng(0)
    training, test = _table(rng, _ROWS), _table(rng, 4 * _BATCH)
    tables = _spoiled(*training)
    print(
        f"A table of {_ROWS:,} rows, a net with BatchNormalization, batches of "
        f"{_BATCH}.\nRoot of the squared error on clean rows. The noise alone is 0.5.\n"
    )
    errors = {name: _errors(name == _OURS, tables, test) for name in (_KERAS, _OURS)}
    row = "{:<28}" + "{:>26}" * len(errors)
    print(row.format("training rows", *errors))
    panels = figure.subplots(1, len(tables), sharey=True)
    for axes, table in zip(panels, tables, strict=True):
        curves = {name: each[table] for name, each in errors.items()}
        print(row.format(table, *(f"{curve[-1]:.3f}" for curve in curves.values())))
        for name, curve in curves.items():
            style = {"ls": "--", "zorder": 3} if name == _KERAS else {"lw": 3}
            axes.plot(range(1, _EPOCHS + 1), curve, label=name, **style)
        if np.isnan(curves[_KERAS][-1]):
            axes.text(0.5, 0.85, "NaN", c="C0", ha="center", transform=axes.transAxes)
        axes.set(title=table, xlabel="epoch")
    panels[0].set(ylabel="error on clean rows", ylim=(0, None))
    lines = panels[0].get_legend_handles_labels()
    figure.legend(*lines, loc="outside lower center", ncols=2, frameon=False)


def _table(rng: np.random.Generator, rows: int) -> tuple[np.ndarray, np.ndarray]:
    x = rng.normal(size=(rows, _FEATURES))
    y = 5 + x[:, 0] + np.abs(x[:, 1]) + x[:, 2] * x[:, 3] + rng.normal(size=rows) / 2
    return (x + 3).astype("float32"), y.astype("float32")


def _spoiled(x: np.ndarray, y: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    with_nan, in_metres, in_seconds = x.copy(), x.copy(), y.copy()
    with_nan[::200, 0] = np.nan
    in_metres[::1000, 0] *= 1000
    in_seconds[::100] *= 60
    return {
        "clean": (x, y),
        "0.5% with a NaN": (with_nan, y),
        "0.1% in metres, not km": (in_metres, y),
        "1% of targets in seconds": (x, in_seconds),
    }


def _errors(is_ours: bool, tables: dict[str, Any], test: Any) -> dict[str, np.ndarray]:
    """Return, for each training table, the test error after each epoch."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    front = [keras.Input((_FEATURES,)), layers.BatchNormalization(momentum=0.9)]
    hidden = [layers.Dense(32, "relu") for _ in range(2)]
    model = keras.Sequential([*front, *hidden, layers.Dense(1)])
    rate = WarmupLinearDecay(0.01, _EPOCHS * _ROWS // _BATCH, warmup_ratio=0)
    optimizer = (
        ClipAdam(rate, clip_level="auto")
        if is_ours
        else keras.optimizers.Adam(rate, global_clipnorm=1)
    )
    model.compile(optimizer, "mse")
    restart = restarter(model)
    options = {"validation_data": test, "callbacks": [ClipRows()] * is_ours}
    errors = {}
    for name, (x, y) in tables.items():
        restart()
        with contextlib.redirect_stdout(io.StringIO()):
            run = model.fit(x, y, _BATCH, _EPOCHS, verbose=0, **options)
        errors[name] = np.sqrt(run.history["val_loss"])
    return errors
