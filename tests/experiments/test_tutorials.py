"""Every notebook runs, at a small size: `make test-tutorials`."""

import re
from pathlib import Path

import pandas as pd
import papermill
import pytest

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
    (tmp_path / "cola").mkdir()
    for old, new in (("train", "train"), ("dev", "validation")):
        names = ["source", "label", "mark", "sentence"]
        table = pd.read_csv(glue / "CoLA" / f"{old}.tsv", sep="\t", names=names)
        table.to_parquet(tmp_path / "cola" / f"{new}-00000-of-00001.parquet")
    return {"PRESET": preset, "GLUE": str(tmp_path), "ROWS": 40}


def test_start_here(run):
    text = run("1-start-here", EPOCHS=6)
    losses = re.findall(r"validation loss (\S+)", text)
    adam, clipped, adam_with_nan, clipped_with_nan, cleaned = map(float, losses)
    assert max(clipped, clipped_with_nan, cleaned) < adam / 2
    found, planted = re.findall(r"(?:found|planted): +\[(.*)\]", text)
    assert found == planted
    assert str(adam_with_nan) == "nan"


def test_fine_tune_albert(run, tiny):
    text = run("2-fine-tune-albert", **tiny)
    assert "Same state: True" in text
    assert "Steps after one more batch: 4" in text


@pytest.mark.parametrize(
    "backend", ["jax", pytest.param("tensorflow", marks=pytest.mark.exhaustive)]
)
def test_many_devices(run, tiny, backend):
    text = run("3-many-devices", BACKEND=backend, **tiny)
    assert "8 devices" in text
    assert "40 rows, filled up to 48" in text
    assert "clip_rate" in text


def test_gradient_noise(run):
    text = run("4-gradient-noise", SAMPLES=100, EPOCHS=1)
    _, low, auto = map(float, re.search(r"heavy, skewed(.*)", text)[1].split())
    assert auto < low
