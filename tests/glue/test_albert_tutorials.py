"""The notebooks that need keras-hub run, at a small size: `make test-tutorials`."""

import pandas as pd
import pytest

from keras_clipada.experiments.glue import _data

pytestmark = pytest.mark.tutorial


@pytest.fixture
def tiny(preset, glue, tmp_path):
    for task, names in (("cola", ["sentence"]), ("rte", ["sentence1", "sentence2"])):
        (tmp_path / task).mkdir()
        for split in ("train", "validation"):
            rows = _data.load(task, split, glue)
            table = pd.DataFrame(rows.texts, columns=names).assign(label=rows.labels)
            table.to_parquet(tmp_path / task / f"{split}-00000-of-00001.parquet")
    return {"PRESET": preset, "GLUE": str(tmp_path), "ROWS": 40}


@pytest.mark.parametrize(
    ("task", "backend"),
    [
        ("cola", "torch"),
        pytest.param("cola", "jax", marks=pytest.mark.slow),
        pytest.param("rte", "tensorflow", marks=pytest.mark.slow),
    ],
)
def test_fine_tune_albert(run_notebook, tiny, task, backend):
    text = run_notebook("2-fine-tune-albert", TASK=task, BACKEND=backend, **tiny)
    assert "Same state: True" in text
    assert f"Steps after one more batch: {4 if task == 'cola' else 6}" in text
    assert "The typical norm is" in text


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_many_devices(run_notebook, tiny, backend):
    text = run_notebook("3-many-devices", BACKEND=backend, **tiny)
    assert "8 devices" in text
    assert "40 rows, filled up to 48" in text
    assert "clip_rate" in text
