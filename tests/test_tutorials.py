"""The notebooks that need only Keras run, at a small size: `make test-tutorials`."""

import re

import pytest
from helpers import ROOT

pytestmark = pytest.mark.tutorial


def test_start_here(run_notebook):
    text = run_notebook("1-start-here", EPOCHS=6)
    losses = re.findall(r"validation loss (\S+)", text)
    adam, clipped, adam_with_nan, clipped_with_nan, cleaned = map(float, losses)
    assert max(clipped, clipped_with_nan, cleaned) < adam / 2
    assert "found 92 of 92, among 92 named" in text
    assert str(adam_with_nan) == "nan"
    uncapped, capped = map(float, re.findall(r"rate of 3, the loss is (\S+)", text))
    assert capped < uncapped / 10


def test_gradient_noise(run_notebook):
    text = run_notebook("4-gradient-noise", SAMPLES=100, EPOCHS=1)
    _, low, auto = map(float, re.search(r"heavy, skewed(.*)", text)[1].split())
    assert auto < low


def test_any_optimizer(run_notebook):
    text = run_notebook("5-any-optimizer")
    plain, _, clipped = map(float, re.findall(r"validation loss (\S+)", text))
    guessing = 1 / 6
    assert clipped < guessing / 4
    assert not plain < 0.9 * guessing


def test_check_your_device(run_notebook):
    small = {"SOURCE": str(ROOT), "BACKEND": "torch", "SHAPES": "tiny", "BATCH_SIZE": 2}
    text = run_notebook("6-check-your-device", shows="text/markdown", **small)
    assert len(re.findall(r"\| Tests of .* \| \d+ passed", text)) == 6
    assert len(re.findall(r"\| `fit` with .* ms .* MB", text)) == 4
    assert "failed" not in text
