"""Every notebook runs, at a small size: `make test-tutorials`."""

import re
from pathlib import Path

import pandas as pd
import papermill
import pytest

from keras_clipada.experiments.glue import _data

pytestmark = pytest.mark.tutorial
TUTORIALS = Path(__file__).parents[2] / "tutorials"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")

    def run(name, **parameters):
        notebook = papermill.execute_notebook(
            TUTORIALS / f"{name}.ipynb", None, parameters, cwd=tmp_path
        )
        outputs = [o for cell in notebook.cells for o in cell.get("outputs", [])]
        assert any("image/png" in o.get("data", {}) for o in outputs)
        return "".join(o.get("text", "") for o in outputs)

    return run


@pytest.fixture
def tiny(preset, glue, tmp_path):
    for task, names in (("cola", ["sentence"]), ("rte", ["sentence1", "sentence2"])):
        (tmp_path / task).mkdir()
        for split in ("train", "validation"):
            rows = _data.load(task, split, glue)
            table = pd.DataFrame(rows.texts, columns=names).assign(label=rows.labels)
            table.to_parquet(tmp_path / task / f"{split}-00000-of-00001.parquet")
    return {"PRESET": preset, "GLUE": str(tmp_path), "ROWS": 40}


def test_start_here(run):
    text = run("1-start-here", EPOCHS=6)
    losses = re.findall(r"validation loss (\S+)", text)
    adam, clipped, adam_with_nan, clipped_with_nan, cleaned = map(float, losses)
    assert max(clipped, clipped_with_nan, cleaned) < adam / 2
    found, planted = re.findall(r"(?:found|planted): +\[(.*)\]", text)
    assert found == planted
    assert str(adam_with_nan) == "nan"


@pytest.mark.parametrize(
    ("task", "backend"),
    [
        ("cola", "torch"),
        pytest.param("cola", "jax", marks=pytest.mark.slow),
        pytest.param("rte", "tensorflow", marks=pytest.mark.slow),
    ],
)
def test_fine_tune_albert(run, tiny, task, backend):
    text = run("2-fine-tune-albert", TASK=task, BACKEND=backend, **tiny)
    assert "Same state: True" in text
    assert f"Steps after one more batch: {4 if task == 'cola' else 6}" in text
    assert "The typical norm is" in text


@pytest.mark.parametrize(
    "backend", ["jax", pytest.param("tensorflow", marks=pytest.mark.slow)]
)
def test_many_devices(run, tiny, backend):
    text = run("3-many-devices", BACKEND=backend, **tiny)
    assert "8 devices" in text
    assert "40 rows, filled up to 48" in text
    assert "clip_rate" in text


@pytest.mark.slow
def test_gradient_noise(run):
    text = run("4-gradient-noise", SAMPLES=100, EPOCHS=1)
    _, low, auto = map(float, re.search(r"heavy, skewed(.*)", text)[1].split())
    assert auto < low


@pytest.mark.slow
def test_any_optimizer(run):
    text = run("5-any-optimizer")
    plain, _, clipped = map(float, re.findall(r"validation loss (\S+)", text))
    guessing = 1 / 6
    assert clipped < guessing / 4
    assert not plain < 0.9 * guessing
