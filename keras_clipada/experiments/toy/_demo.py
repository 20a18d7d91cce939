"""Linear regression on heavy-tailed targets, with tuned optimizers side by side."""

import itertools
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_clipada import ClipAdam, ClipRAdaGradD, WarmupLinearDecay
from keras_clipada._extras import require
from keras_clipada.experiments.toy._demo_levels import compare_levels
from keras_clipada.experiments.toy._demo_rates import compare_rates
from keras_clipada.experiments.toy._demo_rows import compare_on_dirty_rows

# The first half of the seeds picks each optimizer's settings; the second is reported.
_SEEDS = 200
_FEATURES, _BATCH, _STEPS, _STEPS_A_POINT = 8, 4, 300, 20
_LEVELS = (0.125, 0.5, 2.0)


class _Method(NamedTuple):
    make: Callable[..., keras.optimizers.Optimizer]
    rates: tuple[float, ...]
    clips: bool


_ADAGRAD_RATES, _ADAM_RATES = (0.15, 0.3, 0.6), (0.02, 0.04, 0.08)
_METHODS = {
    "Keras Adagrad": _Method(keras.optimizers.Adagrad, _ADAGRAD_RATES, False),
    "Keras Adam": _Method(keras.optimizers.Adam, _ADAM_RATES, False),
    "Keras Adagrad, clipped": _Method(keras.optimizers.Adagrad, _ADAGRAD_RATES, True),
    "Keras Adam, clipped": _Method(keras.optimizers.Adam, _ADAM_RATES, True),
    "ClipRAdaGradD": _Method(
        partial(ClipRAdaGradD, accumulator_mode="coordinate"), _ADAGRAD_RATES, True
    ),
    "ClipAdam": _Method(ClipAdam, _ADAM_RATES, True),
}


class _Data(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    truth: np.ndarray


class _Outcome(NamedTuple):
    settings: dict[str, float]
    errors: np.ndarray
    errors_with_nan: np.ndarray


def demo(out: Path) -> None:
    """Print the comparisons, and save their plots in `out`."""
    figures = require("matplotlib.figure")
    out.mkdir(parents=True, exist_ok=True)
    for name, draw, size in (
        ("demo-rows.png", compare_on_dirty_rows, (10, 3)),
        ("demo-rates.png", compare_rates, (6, 3)),
    ):
        figure = figures.Figure(figsize=size, layout="constrained")
        draw(figure)
        figure.savefig(out / name, dpi=110)
        print(f"\nSaved {out / name}\n")

    data = _make_data()
    print(
        f"Linear regression, Student-t noise of infinite variance, {_STEPS} steps.\n"
        f"Squared error of the weights on {_SEEDS // 2} seeds, after tuning each "
        f"optimizer on {_SEEDS // 2} others.\n"
    )
    row = "{:<24}{:>9}{:>10}{:>22}  {}"
    print(
        row.format("optimizer", "median", "90th pct", "median, 1 NaN target", "tuned")
    )
    outcomes = {}
    for name, method in _METHODS.items():
        outcome = outcomes[name] = _tune(method, data)
        scores = [
            *np.percentile(outcome.errors[-1], [50, 90]),
            np.median(outcome.errors_with_nan[-1]),
        ]
        settings = ", ".join(f"{k}={v}" for k, v in outcome.settings.items())
        print(row.format(name, *(f"{s:.3f}" for s in scores), settings), flush=True)
    figure = figures.Figure(figsize=(10, 4), layout="constrained")
    _plot(figure, outcomes)
    figure.savefig(out / "demo.png", dpi=110)
    print(f"\nSaved {out / 'demo.png'}\n")
    compare_levels()


def _make_data() -> _Data:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(_STEPS * _BATCH, _SEEDS, _FEATURES))
    truth = rng.normal(size=(_SEEDS, _FEATURES))
    y = np.einsum("nsf,sf->ns", x, truth) + rng.standard_t(1.3, size=x.shape[:2])
    return _Data(x.astype("float32"), y.astype("float32"), truth)


def _tune(method: _Method, data: _Data) -> _Outcome:
    grid = {"learning_rate": method.rates} | (
        {"clipvalue": _LEVELS} if method.clips else {}
    )
    tried = [
        dict(zip(grid, point, strict=True))
        for point in itertools.product(*grid.values())
    ]
    errors = [_train(method, settings, data) for settings in tried]
    half = _SEEDS // 2
    best = int(np.argmin([np.percentile(e[-1, :half], 90) for e in errors]))
    spoiled = data.y.copy()
    spoiled[len(spoiled) // 2] = np.nan
    with_nan = _train(method, tried[best], data._replace(y=spoiled), expect_skips=True)
    return _Outcome(tried[best], errors[best][:, half:], with_nan[:, half:])


def _train(
    method: _Method, settings: dict[str, float], data: _Data, expect_skips: bool = False
) -> np.ndarray:
    """Return the error of each seed over time.

    One kernel holds a row for each seed. Clipping and step sizes act on each
    coordinate alone, so the rows train as separate models would.
    """
    layer = keras.layers.EinsumDense("nsf,sf->ns", _SEEDS, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input(data.x.shape[1:]), layer])
    schedule = WarmupLinearDecay(settings["learning_rate"], _STEPS, warmup_ratio=0)
    model.compile(
        method.make(schedule, clipvalue=settings.get("clipvalue")),
        lambda y, prediction: keras.ops.sum((y - prediction) ** 2, axis=-1) / 2,
        steps_per_execution=1 if keras.backend.backend() == "torch" else _STEPS_A_POINT,
    )
    errors = _Errors(data.truth)
    with warnings.catch_warnings():
        if expect_skips:
            warnings.filterwarnings("ignore", ".* has skipped")
        model.fit(data.x, data.y, _BATCH, shuffle=False, verbose=0, callbacks=[errors])
    return np.array(errors.history)


class _Errors(keras.callbacks.Callback):
    def __init__(self, truth: np.ndarray) -> None:
        super().__init__()
        self._truth = truth
        self.history = [np.sum(truth**2, axis=1)]

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if int(self.model.optimizer.iterations.numpy()) % _STEPS_A_POINT == 0:
            kernel = self.model.get_weights()[0]
            self.history.append(np.sum((kernel - self._truth) ** 2, axis=1))


def _plot(figure: Any, outcomes: dict[str, _Outcome]) -> None:
    clean, spoiled = figure.subplots(1, 2, sharey=True)
    steps = np.arange(0, _STEPS + 1, _STEPS_A_POINT)
    for name, outcome in outcomes.items():
        is_peer = name.startswith("Keras")
        style = {"ls": "--", "zorder": 3} if is_peer else {"lw": 3}
        for axes, errors in (
            (clean, outcome.errors),
            (spoiled, outcome.errors_with_nan),
        ):
            curve = np.percentile(errors, 90, axis=1)
            (line,) = axes.semilogy(steps, curve, label=name, **style)
            if np.isnan(curve[-1]):
                last = np.isfinite(curve).sum() - 1
                axes.plot(steps[last], curve[last], "x", ms=9, color=line.get_color())
    clean.set(
        title="Heavy-tailed targets", xlabel="step", ylabel="90th-percentile error"
    )
    spoiled.set(title="With one NaN target (x: weights lost)", xlabel="step")
    figure.legend(*clean.get_legend_handles_labels(), loc="outside right center")
