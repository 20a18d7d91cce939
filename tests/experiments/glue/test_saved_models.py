"""`finetune --save-model`."""

import json
import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from helpers import finish, once, start_python

from keras_clipada.experiments.glue import _albert, _data, _results

CLASSIFY = """
import json, sys
import keras_hub

model = keras_hub.models.TextClassifier.from_preset(sys.argv[1])
logits = model.predict(tuple(json.loads(sys.argv[2])), verbose=0)
assert "keras_clipada" not in sys.modules
print(json.dumps(logits.tolist()))
"""


def classify_here(folder, columns):
    from keras_hub import models

    return models.TextClassifier.from_preset(folder).predict(columns, verbose=0)


def classify_apart(folder, columns):
    # With the tests' own path there is no TensorFlow, which a task's `predict` needs.
    path = os.environ.get("PYTHONPATH", "")
    status, output = finish(
        start_python("-c", CLASSIFY, folder, json.dumps(columns), PYTHONPATH=path)
    )
    assert status == 0, output
    return np.array(json.loads(output.splitlines()[-1]))


@pytest.mark.parametrize(
    ("task", "classify"),
    [
        ("cola", classify_here),
        pytest.param("rte", classify_apart, marks=pytest.mark.slow),
    ],
)
def test_the_saved_model_gets_the_run_s_score_from_raw_text(
    finetune, glue, tmp_path, task, classify
):
    flags = ["--learning-rate", "0.01", "--epochs", "20", "--save-model"]
    assert finetune(task, *flags) == 0
    result = tmp_path / f"{task}-ClipAdam-seed0.json"
    assert sorted(tmp_path.iterdir()) == [result.with_suffix(""), result]
    assert finetune(task, *flags) == 0

    rows = _data.load(task, "validation", glue)
    columns = tuple(map(list, zip(*rows.texts, strict=True)))
    logits = classify(str(result.with_suffix("")), columns)
    losses = np.logaddexp(*logits.T) - logits[range(len(logits)), rows.labels]
    last = _results.read(result).curve[-1]
    assert losses.mean() == pytest.approx(last["val_loss"], abs=1e-5)
    assert np.mean(logits.argmax(1) == rows.labels) == last["accuracy"]


@once
def test_the_saved_tokenizer_prepares_text_as_training_did(preset):
    texts = ["The CAT, on 12, JÜNE", "``No''\u00a03.5, x"]
    tokenizer = _albert.load_tokenizer(preset)
    found = _albert.load_preprocessor(preset, 32)(texts)["token_ids"]
    for text, ids in zip(texts, np.asarray(found), strict=True):
        assert list(np.trim_zeros(ids)) == tokenizer.encode((text,), 32).ids


@once
def test_a_result_and_a_model_of_two_runs_are_never_paired(finetune, tmp_path, capsys):
    assert finetune("cola") == 0
    (tmp_path / "cola-ClipAdam-seed2").mkdir()
    capsys.readouterr()
    for seed, message in (("0", "model was not saved"), ("2", "would replace")):
        assert finetune("cola", "--save-model", "--seeds", "1", seed) == 2
        output = capsys.readouterr()
        assert message in output.err
        assert "training" not in output.out


@once
def test_a_job_that_was_overtaken_saves_no_model(finetune, tmp_path, monkeypatch):
    write = _results.write

    def overtaken(run, folder):
        write(replace(run, environment={"job": "other"}), folder)
        return write(run, folder)

    monkeypatch.setattr(_results, "write", overtaken)
    assert finetune("cola", "--save-model") == 0
    assert [path.suffix for path in tmp_path.iterdir()] == [".json"]


@once
def test_a_model_that_cannot_be_written_leaves_the_result_alone(
    finetune, tmp_path, monkeypatch, capsys
):
    full = mock.Mock(side_effect=OSError(28, "No space left on device"))
    monkeypatch.setattr("keras_hub.models.AlbertBackbone.save_weights", full)
    assert finetune("cola", "--save-model") == 2
    assert "No space left" in capsys.readouterr().err
    assert [path.suffix for path in tmp_path.iterdir()] == [".json"]
