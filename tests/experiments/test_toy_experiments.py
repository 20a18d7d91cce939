"""The quadratic problem, the counterexamples and the demo."""

import re

import numpy as np
import pytest
from helpers import once, only_on

from keras_clipada.experiments._cli import main
from keras_clipada.experiments.toy import (
    _counterexample,
    _demo,
    _demo_levels,
    _demo_rates,
    _demo_rows,
    _quadratic,
)


def test_the_noise_has_the_paper_s_density():
    noise = _quadratic.draw_noise(1000, 200)
    for t in (0.5, 3, 20):
        assert np.mean(noise > t) == pytest.approx((1 + t) ** -1.5 / 2, rel=0.05)
        assert np.mean(noise < -t) == pytest.approx((1 + t) ** -1.5 / 2, rel=0.05)


def test_each_seed_follows_algorithm_3_alone():
    noise = _quadratic.draw_noise(200, 3)
    errors = _quadratic.squared_errors("ClipRAdaGradD", 0.25, 0.1, noise)
    for seed in range(3):
        x, square = 2.0, 9.0
        for xi in noise[..., seed].ravel():
            c = np.clip(x + xi, -0.5, 0.5)
            x, square = x - 0.25 * c / square**0.5, square + 0.1 * c**2
        assert errors[-1, seed] == pytest.approx(x**2, abs=1e-5)


@once
@pytest.mark.slow
def test_quadratic_draws_four_figures(tmp_path, capsys):
    assert main(["quadratic", "--steps", "100", "--out", str(tmp_path)]) == 0
    assert sorted(p.name for p in tmp_path.iterdir()) == [
        f"figure-{n}.png" for n in (1, 4, 5, 6)
    ]
    assert "ClipRAdaGradD" in capsys.readouterr().out


@pytest.mark.parametrize(("steps", "cause"), [(150, "multiple"), (10**9, "at most")])
def test_quadratic_refuses_steps_that_it_cannot_take(steps, cause, capsys):
    assert main(["quadratic", "--steps", str(steps)]) == 2
    assert cause in capsys.readouterr().err


DELTAS, BUDGETS = np.array([1e-2, 1e-3]), np.arange(10.0, 3000, 10)


@pytest.mark.slow
def test_a_first_spike_costs_adagrad_the_steps_of_lemma_3():
    c = _counterexample
    needed = c.steps_after_a_first_spike("AdaGrad", DELTAS, BUDGETS)
    for delta, steps in zip(DELTAS, needed, strict=True):
        first = c.NU - c.SIGMA * 0.99 / np.sqrt(2 * delta)
        b = np.sqrt(c.B0**2 + first**2 + c.NU**2 * np.arange(3000))
        x = c.START - c.RATE * first / b[0] - np.cumsum(c.RATE * c.NU / b[1:])
        assert 0 <= steps - (2 + np.argmax(x < c.NU)) < 10
    assert np.ptp(c.steps_after_a_first_spike("ClipAdaGrad", DELTAS, BUDGETS)) == 0


@only_on("tensorflow", "jax")  # The uncompiled loop takes a minute.
def test_a_last_spike_costs_delayed_adagrad_the_root_of_one_over_delta():
    needed = _counterexample.steps_before_a_last_spike
    plain = needed("AdaGradD", DELTAS, BUDGETS)
    assert plain[1] / plain[0] == pytest.approx(10**0.5, rel=0.2)
    assert np.ptp(needed("ClipAdaGradD", DELTAS, BUDGETS)) == 0


@pytest.mark.slow
def test_the_demo_shows_what_clipping_and_skipping_do(tmp_path, capsys, monkeypatch):
    methods = {
        name: _demo._METHODS[name]._replace(rates=(0.04,))
        for name in ("Keras Adam", "ClipAdam")
    }
    monkeypatch.setattr(_demo, "_METHODS", methods)
    monkeypatch.setattr(_demo_levels, "_SEEDS", 1)
    monkeypatch.setattr(_demo_levels, "_STEPS", 100)
    monkeypatch.setattr(_demo_rows, "_ROWS", 1024)
    monkeypatch.setattr(_demo_rows, "_EPOCHS", 1)
    monkeypatch.setattr(_demo_rates, "_RATES", (3,))
    monkeypatch.setattr(_demo_rates, "_EPOCHS", 1)
    assert main(["demo", "--out", str(tmp_path)]) == 0
    tuned, levels = capsys.readouterr().out.split("demo.png")
    rows = {
        line[:24].strip(): [float(cell) for cell in line[24:].split()[:3]]
        for line in tuned.splitlines()
        if line.startswith(tuple(methods))
    }
    assert 'ClipAdam(clip_level="auto")' in levels
    assert re.search(r"with a NaN +nan +\d", tuned)
    plain, capped = map(float, re.search(r"(?m)^3 +(\S+) +(\S+)$", tuned).groups())
    assert capped < plain / 2
    assert (tmp_path / "demo-rates.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "demo-rows.png").read_bytes().startswith(b"\x89PNG")
    assert rows["ClipAdam"][1] < rows["Keras Adam"][1] / 2
    assert np.isnan(rows["Keras Adam"][2])
    assert np.isfinite(rows["ClipAdam"][2])
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


@only_on("jax")
def test_the_demo_s_two_tasks_need_different_levels(capsys, monkeypatch):
    monkeypatch.setattr(_demo_levels, "_LEVELS", (1, 100))
    _demo_levels.compare_levels()
    lines = capsys.readouterr().out.splitlines()[-3:]
    low, high, auto = (np.array(line.split()[1:], float) for line in lines)
    outliers, skewed = 0, 1
    assert max(low[outliers], auto[outliers]) < high[outliers] / 2
    assert max(high[skewed], auto[skewed]) < low[skewed] / 1.5
