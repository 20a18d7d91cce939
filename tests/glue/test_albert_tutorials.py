"""The notebooks that need keras-hub run, at a small size: `make test-tutorials`."""

import itertools
import re

import pandas as pd
import pytest
from conftest import SENTENCES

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
    "backend", ["torch", pytest.param("tensorflow", marks=pytest.mark.slow)]
)
def test_fine_tune_albert_on_a_file_of_one_s_own(
    run_notebook, preset, tmp_path, backend
):
    labels = itertools.cycle(["None", "cat", "dog", "Cat "])
    rows = [f'"{s} Or, not",{next(labels)}' for s in SENTENCES[:40]]
    path = tmp_path / "own.csv"
    path.write_bytes("\r\n".join(["\ufeffSentence,Label", *rows, ",", ""]).encode())
    text = run_notebook(
        "2-fine-tune-albert", BACKEND=backend, PRESET=preset, CSV=str(path)
    )
    assert "36 training rows, in the classes ['cat', 'dog', 'none']" in text
    assert "Steps so far: 3" in text
    assert re.search(r"The Dog chased the cat. -> (cat|dog|none)", text)


@pytest.mark.slow
def test_fine_tune_albert_on_cola(run_notebook, tiny):
    cola = f"{tiny.pop('GLUE')}/cola/train-00000-of-00001.parquet"
    text = run_notebook("2-fine-tune-albert", COLA=cola, **tiny)
    assert "Steps so far: 3" in text
    assert re.search(r"The Dog chased the cat. -> [01]", text)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_many_devices(run_notebook, tiny, backend):
    text = run_notebook("3-many-devices", BACKEND=backend, **tiny)
    assert "8 devices" in text
    assert "40 rows, filled up to 48" in text
    assert "clip_rate" in text
