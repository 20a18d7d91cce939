"""Training on dirty rows: `ClipRows` beside what a Keras user would do instead.

    python -m benchmarks.rows.dirty [--tasks ...] [--plot FILE]

It needs `pip install ".[benchmarks]"`, and runs on JAX. Results are kept in `--out` as
they come, so a run that was stopped goes on from there. Empty that folder to measure
again.
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

os.environ["KERAS_BACKEND"] = "jax"
# These models are too small for threads to help. Two run side by side instead.
os.environ["PJRT_NPROC"] = "1"

import keras
import numpy as np
import pandas as pd

from benchmarks.networks.data import Rows
from benchmarks.rows import data, report
from benchmarks.rows.data import TASKS, Task
from keras_clipada import ClipAdam, ClipRows, RobustNormalization

BATCH_SIZES = (32, 512, 2048)
NORMALIZES = (False, True)
SHARES = (0.001, 0.01, 0.05)
SEEDS = 5
# The loss on a few large rows moves by a tenth from seed to seed.
EVENT_SEEDS = 40
# So many of the test rows, those with the largest feature, get a loss of their own.
LARGE_SHARE = 0.02
FEWEST_STEPS, MOST_STEPS, STEPS_A_CALL = 60, 1500, 20


class Method(NamedTuple):
    """`scaling` is "clean", or for tables one that is fitted on the dirty rows."""

    is_ours: bool = False
    clips_rows: bool = False
    is_careful: bool = False
    scaling: str = "clean"


METHODS = {
    report.OURS: Method(is_ours=True, clips_rows=True),
    report.REFERENCE: Method(is_ours=True),
    report.LEVEL_ONE: Method(),
    report.CAREFUL: Method(is_careful=True),
    report.DIRTY_SCALING: Method(is_ours=True, clips_rows=True, scaling="dirty"),
    report.LAYER: Method(is_ours=True, scaling="layer"),
    report.LAYER_AND_ROWS: Method(is_ours=True, clips_rows=True, scaling="layer"),
}


def network(task: Task, normalizes: bool, has_layer: bool) -> keras.Model:
    layers, x = keras.layers, task.load().train.x
    front = {
        "image": [layers.Conv2D(8, 3, strides=2)],
        "tokens": [layers.Embedding(300, 16, mask_zero=True), layers.GlobalAvgPool1D()],
    }.get(task.form, [*[RobustNormalization()] * has_layer, layers.Dense(32)])

    def bend() -> list[keras.Layer]:
        return [*[layers.BatchNormalization(momentum=0.9)] * normalizes, layers.ReLU()]

    head = layers.Dense(task.classes if task.classes > 2 else 1)
    middle = [*bend(), layers.Flatten(), layers.Dense(32), *bend()]
    return keras.Sequential(
        [keras.Input(x.shape[1:], dtype=x.dtype), *front, *middle, head]
    )


def loss_of(task: Task, is_careful: bool = False) -> keras.losses.Loss:
    if task.classes > 2:
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if task.classes:
        return keras.losses.BinaryCrossentropy(from_logits=True)
    return keras.losses.Huber() if is_careful else keras.losses.MeanSquaredError()


def cleaned_by_hand(task: Task, rows: Rows) -> Rows:
    """Drop rows with a NaN, and clip features to 5 deviations, or pixels to [0, 1]."""
    has_nan = np.isnan(rows.x.reshape(len(rows.x), -1)).any(1) | np.isnan(rows.y[:, 0])
    rows = rows.take(~has_nan)
    low, high = {"table": (-5, 5), "tokens": (0, 300)}.get(task.form, (0, 1))
    return rows._replace(x=rows.x.clip(low, high))


class Trainer:
    """One compiled model, which every run starts afresh."""

    def __init__(
        self, task: Task, batch: int, normalizes: bool, method: Method
    ) -> None:
        self._task, self._batch, self._method = task, batch, method
        steps = task.epochs * len(task.load().train.y) / batch
        self._steps = int(np.clip(steps, FEWEST_STEPS, MOST_STEPS))
        self._steps -= self._steps % STEPS_A_CALL
        rate = keras.optimizers.schedules.PolynomialDecay(
            3e-3 if batch == 32 else 1e-2 * task.pace, self._steps, 0.0
        )
        self._starts = []
        self.seeds = range(EVENT_SEEDS if task.form == "events" else SEEDS)
        for seed in self.seeds:
            keras.utils.set_random_seed(seed)
            self._model = model = network(task, normalizes, method.scaling == "layer")
            self._starts.append(model.get_weights())
        optimizer = (
            ClipAdam(rate, clip_level="auto")
            if method.is_ours
            else keras.optimizers.Adam(rate, global_clipnorm=1)
        )
        model.compile(
            optimizer,
            loss_of(task, method.is_careful),
            steps_per_execution=STEPS_A_CALL,
        )
        optimizer.build(model.trainable_variables)
        self._fresh = [v.numpy() for v in optimizer.variables]

    def run(self, rows: Rows, seed: int) -> dict[str, float]:
        task, model = self._task, self._model
        model.set_weights(self._starts[seed])
        model.optimizer.set_weights(self._fresh)
        test = task.load().test
        if self._method.scaling == "layer":
            with contextlib.redirect_stdout(io.StringIO()):
                model.layers[0].adapt(rows.x)
        else:
            fitted_on = rows if self._method.scaling == "dirty" else task.load().train
            rows, test = (
                r._replace(x=data.scaled(task, r.x, fitted_on.x)) for r in (rows, test)
            )
        if self._method.is_careful:
            rows, test = cleaned_by_hand(task, rows), cleaned_by_hand(task, test)
        rng, count = np.random.default_rng(seed), self._steps * self._batch
        passes = [rng.permutation(len(rows.y)) for _ in range(count // len(rows.y) + 1)]
        rows = rows.take(np.concatenate(passes)[:count])

        callbacks = [ClipRows()] if self._method.clips_rows else []
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            run = model.fit(
                *rows, self._batch, shuffle=False, verbose=0, callbacks=callbacks
            )
        predictions = np.asarray(model(test.x))
        sizes = abs(test.x).reshape(len(test.x), -1).max(axis=1)
        large = sizes >= np.quantile(sizes, 1 - LARGE_SHARE)
        return {
            "loss": float(loss_of(task)(test.y, predictions)),
            "large_loss": float(loss_of(task)(test.y[large], predictions[large])),
            "mean": float(predictions.mean() / test.y.mean()),
            "left_out": run.history.get("rows_left_out", [0])[0] / count,
            "clipped": run.history.get("rows_clipped", [0])[0] / count,
        }


def measure(out: Path, case: tuple[str, int, bool, str]) -> Path:
    name, batch, normalizes, method = case
    path = out / f"{name}-{batch}-{normalizes}-{list(METHODS).index(method)}.csv"
    if path.exists():
        return path
    task = TASKS[name]
    trainer = Trainer(task, batch, normalizes, METHODS[method])
    dirt = [] if method == report.REFERENCE else itertools.product(task.kinds, SHARES)
    results: list[dict[str, Any]] = []
    for (kind, share), seed in itertools.product(
        [("clean", 0.0), *dirt], trainer.seeds
    ):
        rows = data.spoiled(task, kind, share, seed) if share else task.load().train
        cell = {"task": name, "batch": batch, "normalizes": normalizes}
        cell |= {"kind": kind, "share": share, "method": method, "seed": seed}
        results.append(cell | trainer.run(rows, seed))
    pd.DataFrame(results).to_csv(path, index=False)
    keras.backend.clear_session()
    return path


def in_parallel(function: Any, cases: Any) -> list[Any]:
    # A process keeps all that it has compiled, so each one is replaced in time.
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=12) as pool:
        return pool.map(function, cases, chunksize=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--out", type=Path, default=Path("out/dirty"))
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    cases = itertools.product(options.tasks, BATCH_SIZES, NORMALIZES, options.methods)
    # Where no row is dirty, the only peer is the same optimizer without the callback.
    cases = [c for c in cases if TASKS[c[0]].kinds or METHODS[c[-1]].is_ours]
    # Only tables are scaled. `BatchNormalization` would hide some of a bad scale.
    raw = [c for c in cases if TASKS[c[0]].form == "table" and not c[2]]
    cases = [c for c in cases if c in raw or c[-1] not in report.RAW]
    paths = in_parallel(partial(measure, options.out), cases)
    tables = [
        pd.read_csv(p, keep_default_na=False, na_values=[""], dtype={"kind": str})
        for p in paths
    ]
    results = pd.concat(tables)
    if (is_raw := results.method.isin(report.RAW)).any():
        print(report.on_raw_rows(results), end="\n\n")
    results = results[~is_raw]
    if report.OURS in options.methods:
        print(report.tables(results))
    if options.plot:
        report.plot(results, options.plot)


if __name__ == "__main__":
    main()
