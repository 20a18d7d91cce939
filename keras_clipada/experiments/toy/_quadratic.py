"""The paper's Figures 1, 4, 5 and 6: AdaGrad on x^2 / 2 under heavy-tailed noise."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from keras_clipada._extras import require
from keras_clipada.experiments._errors import InputError
from keras_clipada.experiments.toy._descent import descend, make_optimizer

_START, _B0, _LEVEL = 2.0, 3.0, 0.5
POINTS = 100
_MOST_DRAWS = 10**8
_PLAIN = ("AdaGrad", "AdaGradD", "RAdaGrad", "RAdaGradD")
# Figures and tables name a rate by its inverse.
_INVERSE_RATES = (1, 16, 128)

# (class, 1 / gamma, eta) -> the 10th, 50th and 90th percentile of x^2 over time.
Curves = Callable[[str, int, float], np.ndarray]


def draw_noise(steps: int, seeds: int) -> np.ndarray:
    """Return noise of density 3 / (4 (1 + |t|)^2.5), shaped (points, steps, seeds)."""
    rng = np.random.default_rng(0)
    shape = POINTS, steps // POINTS, seeds
    return (rng.pareto(1.5, shape) * rng.choice([-1, 1], shape)).astype("float32")


def squared_errors(name: str, rate: float, eta: float, noise: np.ndarray) -> np.ndarray:
    """Return x^2 for each point and seed. A class without "R" has eta = 1."""
    arguments = {"eta": eta} if "R" in name else {}
    optimizer = make_optimizer(name, rate, _LEVEL, b0=_B0, **arguments)
    start = np.full(noise.shape[-1], _START)
    return descend(optimizer, start, lambda x, xi: x + xi, noise) ** 2


def quadratic(out: Path, steps: int, seeds: int) -> None:
    """Print the final errors, and save the four figures in `out`."""
    if steps % POINTS:
        raise InputError(f"--steps must be a multiple of {POINTS}. Received: {steps}")
    if steps * seeds > _MOST_DRAWS:
        raise InputError(
            f"--steps times --runs must be at most {_MOST_DRAWS:,}. "
            f"Received: {steps * seeds:,}"
        )
    figures = require("matplotlib.figure")
    out.mkdir(parents=True, exist_ok=True)
    noise = draw_noise(steps, seeds)

    @cache
    def curves(name: str, inverse: int, eta: float) -> np.ndarray:
        errors = squared_errors(name, 1 / inverse, eta, noise)
        return np.percentile(errors, [10, 50, 90], axis=1)

    print(f"x^2 after {steps:,} steps, {seeds:,} seeds: median (90th percentile)")
    _print_tables(curves)
    time = np.linspace(0, steps, POINTS + 1)
    for number, panels in {
        1: _clipping_panels(1) + _clipping_panels(16),
        4: _clipping_panels(128),
        5: _eta_panels(16),
        6: _eta_panels(128),
    }.items():
        figure = figures.Figure(figsize=(12, 0.7 * len(panels)), layout="constrained")
        grid = figure.subplots(len(panels) // 4, 4, sharey=True).flat
        for ax, panel in zip(grid, panels, strict=True):
            _draw(ax, time, curves, *panel)
        figure.savefig(out / f"figure-{number}.png", dpi=90)
        print(f"Saved {out / f'figure-{number}.png'}")


def _etas(inverse: int) -> tuple[float, ...]:
    return 1.0, 0.1, 1 / inverse, inverse**-2.0


def _clipping_panels(inverse: int) -> list[tuple[str, int, float]]:
    return [(name, inverse, inverse**-2.0 if "R" in name else 1.0) for name in _PLAIN]


def _eta_panels(inverse: int) -> list[tuple[str, int, float]]:
    return [(name, inverse, eta) for name in _PLAIN[2:] for eta in _etas(inverse)]


def _print_tables(curves: Curves) -> None:
    def table(headings: list[str], columns: list[list[tuple[str, int, float]]]) -> None:
        print("\n" + "".join(f"{text:<22}" for text in ["", *headings]).rstrip())
        for prefix in ("", "Clip"):
            for row in zip(*columns, strict=True):
                ends = (curves(prefix + name, *rest)[1:, -1] for name, *rest in row)
                cells = [prefix + row[0][0], *(f"{m:.2g} ({p:.2g})" for m, p in ends)]
                print("".join(f"{cell:<22}" for cell in cells).rstrip(), flush=True)

    table(
        [_gamma(inverse) for inverse in _INVERSE_RATES],
        [_clipping_panels(inverse) for inverse in _INVERSE_RATES],
    )
    for inverse in _INVERSE_RATES[1:]:
        print(f"\n{_gamma(inverse)}", end="")
        table(
            [f"eta = {eta:.2g}" for eta in _etas(inverse)],
            [[(name, inverse, eta) for name in _PLAIN[2:]] for eta in _etas(inverse)],
        )
    print()


def _gamma(inverse: int) -> str:
    return f"gamma = 1/{inverse}".removesuffix("/1")


def _draw(
    ax: Any, time: np.ndarray, curves: Curves, name: str, inverse: int, eta: float
) -> None:
    for label, color in ((name, "C1"), ("Clip" + name, "C0")):
        low, median, high = curves(label, inverse, eta)
        ax.semilogy(time, median, color=color, label=label)
        ax.fill_between(time, low, high, color=color, alpha=0.2, lw=0)
    title = _gamma(inverse) + (f", eta = {eta:.2g}" if "R" in name else "")
    ax.set_title(title, fontsize="medium")
    ax.set(xlabel="step", ylabel="$x^2$")
    ax.label_outer()
    ax.legend(loc="lower left", fontsize="small")
