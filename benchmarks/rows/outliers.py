"""How many of 20 planted rows each ranking finds.

python -m benchmarks.rows.outliers
"""

import warnings
from collections.abc import Callable

import keras
import numpy as np
import pandas as pd

from benchmarks.networks import data
from benchmarks.networks.data import Rows
from keras_clipada import ClipAdam, NonFiniteGuard, gradient_outliers

SEEDS, EPOCHS, MOST_ROWS, EACH = range(5), 5, 10_000, 4
KINDS = ["NaN", "units", "placeholder", "target", "pair"]


def sees_a_doctor() -> Rows:
    x, visits = data.health("mdvis", 1).train
    return Rows(x, (visits[:, 0] > 0).astype("int32"))


def flat_digits() -> Rows:
    x, y = data.digits().train
    return Rows(x.reshape(len(x), -1), y)


TASKS: dict[str, Callable[[], Rows]] = {
    "doctor visits (regression)": lambda: data.health("mdvis", 1).train,
    "flight delays (regression)": lambda: data.flights().train,
    "sees a doctor (2 classes)": sees_a_doctor,
    "digits (10 classes)": flat_digits,
}


def plant(rows: Rows, rng: np.random.Generator) -> tuple[Rows, np.ndarray]:
    """Return a spoiled copy, and the spoiled rows with one line for each kind."""
    x, y = rows.take(rng.permutation(len(rows.x))[:MOST_ROWS])
    planted = rng.choice(len(x), (len(KINDS), EACH), replace=False)
    nan, units, placeholder, target, pair = planted

    def features(chosen: np.ndarray) -> list[int]:
        return [rng.choice(np.flatnonzero(x[row])) for row in chosen]

    x[nan, features(nan)] = np.nan
    x[units, features(units)] *= 100
    x[placeholder, features(placeholder)] = -999
    first, second = pair[::2], pair[1::2]
    x[second] = x[first]
    if y.dtype.kind == "i":
        classes = y.max() + 1
        y[target] = (y[target] + rng.integers(1, classes, EACH)) % classes
        y[second] = (y[first] + rng.integers(1, classes, len(first))) % classes
    else:
        error = 30 * y.std()
        y[target] += error
        y[first], y[second] = y[first] + error, y[first] - error
    return Rows(x, y), planted


def rankings(rows: Rows, top: int) -> dict[str, np.ndarray]:
    """Train on the spoiled rows, and return the worst by gradient and by loss."""
    x, y = rows
    is_regression = y.dtype.kind == "f"
    model = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            keras.layers.Dense(64, "relu"),
            keras.layers.Dense(64, "relu"),
            keras.layers.Dense(1 if is_regression else int(y.max()) + 1),
        ]
    )
    loss = (
        keras.losses.MeanSquaredError()
        if is_regression
        else keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )
    model.compile(ClipAdam(clip_level="auto"), loss)
    untrained = gradient_outliers(model, x, y, top=top, verbose=False).rows
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        model.fit(x, y, epochs=EPOCHS, callbacks=[NonFiniteGuard()], verbose=0)
    predictions = model.predict(x, batch_size=1024, verbose=0)
    losses = keras.ops.convert_to_numpy(loss.call(y, predictions))
    return {
        "gradient": gradient_outliers(model, x, y, top=top, verbose=False).rows,
        "loss": np.argsort(-np.nan_to_num(losses, nan=np.inf))[:top],
        "gradient, untrained": untrained,
    }


def main() -> None:
    found = []
    for task, load in TASKS.items():
        for seed in SEEDS:
            keras.utils.set_random_seed(seed)
            rows, planted = plant(load(), np.random.default_rng(seed))
            for ranking, worst in rankings(rows, planted.size).items():
                found.append([task, ranking, *np.isin(planted, worst).sum(axis=1)])
    table = pd.DataFrame(found, columns=["task", "ranking", *KINDS])
    table["all"] = table[KINDS].sum(axis=1)
    print(f"Rows found of {EACH} of each kind, as the mean of {len(SEEDS)} seeds")
    print(table.groupby(["task", "ranking"], sort=False).mean().round(1).to_string())


if __name__ == "__main__":
    main()
