"""The notebooks that need keras-hub run, at a small size: `make test-tutorials`."""

import itertools
import json
import re
import tomllib

import pandas as pd
import pytest
from helpers import ROOT
from helpers.sentences import SENTENCES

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


@pytest.mark.parametrize("backend", ["torch", "tensorflow"])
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


def test_fine_tune_albert_on_cola(run_notebook, tiny):
    cola = f"{tiny.pop('GLUE')}/cola/train-00000-of-00001.parquet"
    text = run_notebook("2-fine-tune-albert", COLA=cola, **tiny)
    assert "Steps so far: 3" in text
    assert re.search(r"The Dog chased the cat. -> [01]", text)


@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_many_devices(run_notebook, tiny, backend):
    text = run_notebook("3-many-devices", BACKEND=backend, **tiny)
    assert "8 devices" in text
    assert "40 rows, filled up to 48" in text
    assert "clip_rate" in text


def cell_with(name, text):
    notebook = json.loads((ROOT / "tutorials" / f"{name}.ipynb").read_bytes())
    sources = ["".join(cell["source"]) for cell in notebook["cells"]]
    return next(source for source in sources if text in source)


def read_as_the_notebook(text, path):
    path.write_bytes(text.encode())
    names = {"CSV": str(path), "ROWS": None, "pd": pd}
    exec(cell_with("2-fine-tune-albert", "read_csv"), names)
    return sorted(names["x"]), names["classes"].tolist()


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("My reviews\nsentence,label\nGood,1\nBad,0\n", "'My reviews'"),
        ("Reviews;\r\n;\r\nsentence;label\r\nGood, or not;1\r\n", "'Reviews'"),
        ("text,stars\nGood,5\n", "'text', 'stars'"),
        ("Good,1\nBad,0\n", "'Good', '1'"),
    ],
)
def test_a_file_with_other_columns_is_told_both_lists(text, found, tmp_path):
    with pytest.raises(ValueError, match=f"`sentence` and `label`. Found: .{found}"):
        read_as_the_notebook(text, tmp_path / "own.csv")


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff"Sentence","Label"\r\n"a, b; c|d",1\r\n\r\n"e",0\r\n',
        'id;label;sentence\n1;1;"a, b; c|d"\n2;0;e\n',
        "sentence\tlabel\na, b; c|d\t1\ne\t0\n",
    ],
)
def test_a_file_with_those_columns_is_read_as_people_save_it(text, tmp_path):
    found = read_as_the_notebook(text, tmp_path / "own.csv")
    assert found == (["a, b; c|d", "e"], ["0", "1"])


def test_two_ways_to_write_an_accent_are_one_class(tmp_path):
    text = "sentence,label\na,caf\u00e9\nb,Cafe\u0301\n"
    assert read_as_the_notebook(text, tmp_path / "own.csv")[1] == ["caf\u00e9"]


@pytest.mark.parametrize("name", ["2-fine-tune-albert", "3-many-devices"])
def test_a_notebook_installs_the_sentencepiece_that_the_package_needs(name):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extra = project["optional-dependencies"]["experiments"]
    (needed,) = (each for each in extra if each.startswith("sentencepiece"))
    assert f'"{needed}"' in cell_with(name, "%pip")
