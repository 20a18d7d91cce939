"""`RobustNormalization` on raw rows, beside a fill in pandas and `Normalization`.

    python -m benchmarks.rows.gaps [--tasks ...]

It needs `pip install ".[benchmarks]"`, and runs on JAX. Results are kept in `--out` as
they come, so a run that was stopped goes on from there. Empty that folder to measure
again.
"""

import argparse
import contextlib
import io
from functools import partial
from pathlib import Path

# First, since it chooses the backend.
from benchmarks.rows.dirty import in_parallel  # isort: skip

import keras
import numpy as np
import pandas as pd
from sklearn import ensemble

from benchmarks.networks.data import Split
from benchmarks.rows import data, gappy_data
from benchmarks.rows.gappy_data import Task
from keras_clipada import ClipAdam, ClipRows, RobustNormalization

OURS, FLAGGED, ON_FILLED = "raw", "raw, indicators", "filled"
MEDIAN, FORWARD, TREES = "median fill", "forward fill", "trees"
SEEDS, BATCH, EPOCHS, MOST_STEPS, STEPS_A_CALL = 10, 64, 15, 2000, 20

# The tables of the benchmark of dirty rows have no gaps, and some have long tails.
TASKS = gappy_data.TASKS | {
    name: Task(task.load, task.classes == 2)
    for name, task in data.TASKS.items()
    if task.form in ("table", "events") and task.classes <= 2
}


def methods_for(name: str) -> list[str]:
    if name not in gappy_data.TASKS:
        return [ON_FILLED, MEDIAN]
    return [OURS, FLAGGED, ON_FILLED, MEDIAN, TREES, *[FORWARD] * TASKS[name].is_series]


def rows_for(task: Task, method: str) -> Split:
    if method in (OURS, FLAGGED, TREES):
        return task.load()
    split = task.load(fill=True) if method == FORWARD else task.load()
    columns = split.train.x.reshape(-1, split.train.x.shape[-1])
    medians = np.nanmedian(columns, axis=0)
    return Split(*(r._replace(x=np.where(np.isnan(r.x), medians, r.x)) for r in split))


def network(task: Task, scaling: keras.Layer, shape: tuple[int, ...]) -> keras.Model:
    layers = keras.layers
    body = [layers.Dense(64, "relu"), layers.Dense(64, "relu")]
    if task.is_series:
        body = [layers.Conv1D(32, 3, strides=3, activation="relu"), layers.LSTM(32)]
    return keras.Sequential([keras.Input(shape), scaling, *body, layers.Dense(1)])


def loss_of(task: Task) -> keras.losses.Loss:
    if task.is_binary:
        return keras.losses.BinaryCrossentropy(from_logits=True)
    return keras.losses.MeanSquaredError()


def network_predictions(task: Task, method: str, split: Split) -> list[np.ndarray]:
    """Train one compiled model afresh for each seed. All have the same optimizer."""
    is_ours = method in (OURS, FLAGGED, ON_FILLED)
    train, starts = split.train, []
    scaling = keras.layers.Normalization()
    if is_ours:
        scaling = RobustNormalization(indicators=method == FLAGGED)
    scaling.adapt(train.x)
    for seed in range(SEEDS):
        keras.utils.set_random_seed(seed)
        model = network(task, scaling, train.x.shape[1:])
        starts.append(model.get_weights())

    steps = min(EPOCHS * len(train.y) // BATCH, MOST_STEPS)
    steps -= steps % STEPS_A_CALL
    rate = keras.optimizers.schedules.PolynomialDecay(3e-3, steps, 0.0)
    optimizer = ClipAdam(rate, clip_level="auto")
    model.compile(optimizer, loss_of(task), steps_per_execution=STEPS_A_CALL)
    optimizer.build(model.trainable_variables)
    fresh, predictions = [v.numpy() for v in optimizer.variables], []
    for seed, start in enumerate(starts):
        model.set_weights(start)
        optimizer.set_weights(fresh)
        rng = np.random.default_rng(seed)
        order = np.concatenate([rng.permutation(len(train.y)) for _ in range(EPOCHS)])
        callbacks = [ClipRows()] * (method in (OURS, FLAGGED))
        rows = train.take(order[: steps * BATCH])
        model.fit(*rows, BATCH, shuffle=False, verbose=0, callbacks=callbacks)
        predictions.append(np.asarray(model(split.test.x)))
    return predictions


def tree_predictions(task: Task, split: Split) -> list[np.ndarray]:
    train, test = (rows.x.reshape(len(rows.x), -1) for rows in split)
    if task.is_binary:
        trees = ensemble.HistGradientBoostingClassifier(random_state=0)
        return [trees.fit(train, split.train.y[:, 0]).decision_function(test)[:, None]]
    trees = ensemble.HistGradientBoostingRegressor(random_state=0)
    return [trees.fit(train, split.train.y[:, 0]).predict(test)[:, None]]


def measure(out: Path, case: tuple[str, str]) -> Path:
    (name, method), path = case, out / f"{'-'.join(case)}.csv"
    if path.exists():
        return path
    task = TASKS[name]
    split = rows_for(task, method)
    with contextlib.redirect_stdout(io.StringIO()):
        if method == TREES:
            predictions = tree_predictions(task, split)
        else:
            predictions = network_predictions(task, method, split)
    raw = task.load().test.x
    results = {
        "task": name,
        "method": method,
        "rows with a gap": np.isnan(raw).reshape(len(raw), -1).any(axis=1).mean(),
        "loss": [float(loss_of(task)(split.test.y, p)) for p in predictions],
        "NaN predictions": [np.isnan(p).sum() for p in predictions],
    }
    pd.DataFrame(results).to_csv(path, index=False)
    keras.backend.clear_session()
    return path


def tables(results: pd.DataFrame) -> str:
    """Compare with the better fill. On filled rows, both layers see the same data."""
    means, errors = (
        results.pivot_table("loss", "task", "method", how, sort=False, dropna=False)
        for how in ("mean", "sem")
    )
    better = means.filter([MEDIAN, FORWARD]).idxmin(axis=1)

    def compared(method: str, peers: pd.Series) -> pd.DataFrame:
        base, base_error = (
            pd.Series({task: x.at[task, peer] for task, peer in peers.items()})
            for x in (means, errors)
        )
        error = np.hypot(errors[method], base_error) / base
        return pd.DataFrame({"ratio": means[method] / base, "error": error})

    peers = {OURS: better, FLAGGED: better, ON_FILLED: pd.Series(MEDIAN, better.index)}
    ratios = {m: compared(m, peer) for m, peer in peers.items() if m in means}
    parts = {
        "Test loss": means.join(results.groupby("task")["rows with a gap"].max()),
        "Over that of Normalization, with its standard error": pd.concat(
            ratios, axis=1
        ),
        "NaN predictions": results.groupby("method")["NaN predictions"].sum(),
    }
    return "\n\n".join(
        f"{title}\n{table.to_string(float_format='{:.4g}'.format)}"
        for title, table in parts.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--out", type=Path, default=Path("out/gaps"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    cases = [(name, method) for name in options.tasks for method in methods_for(name)]
    paths = in_parallel(partial(measure, options.out), cases)
    print(tables(pd.concat(map(pd.read_csv, paths))))


if __name__ == "__main__":
    main()
