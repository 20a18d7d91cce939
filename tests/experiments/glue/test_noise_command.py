"""The whole `noise` command, on a tiny ALBERT."""

import json
from unittest import mock

import keras
import numpy as np
import pytest
from helpers import once

from keras_clipada.diagnostics._gradients import noise_norms
from keras_clipada.experiments._cli import main
from keras_clipada.experiments.glue import _albert, _data, _noise, _results

RESULT = "noise/cola-Adam-seed0.json"


@pytest.fixture
def flags(preset, glue, tmp_path):
    places = ["--preset", preset, "--data-dir", str(glue), "--out", str(tmp_path)]
    return ["cola", *places, "--max-length", "8"]


@pytest.fixture
def noise(flags):
    """Return the exit status, and how many points were measured to their end."""

    def run(*more, interrupt_after=None):
        done = []

        def measure(*args, **kwargs):
            if len(done) == interrupt_after:
                raise KeyboardInterrupt
            done.append(noise_norms(*args, **kwargs))
            return done[-1]

        with mock.patch.object(_noise, "noise_norms", measure):
            return main(["noise", *flags, "--samples", "4", *more]), len(done)

    return run


@once
def test_noise_is_measured_at_four_points(noise, tmp_path, capsys):
    assert noise("--samples", "12") == (0, 4)
    assert capsys.readouterr().out.count("rho_mR (mild)") == 4
    run = json.loads((tmp_path / RESULT).read_text())
    assert [point["step"] for point in run["curve"]] == [0, 2, 4, 6]
    assert all(len(set(point["noise_norms"])) == 12 for point in run["curve"])
    assert (tmp_path / "noise" / "cola-seed0.png").exists()

    del run["settings"]["points"]  # As in the first release's files.
    (tmp_path / RESULT).write_text(json.dumps(run))
    assert noise("--samples", "12") == (0, 0)
    assert noise("--samples", "12", "--points", "2") == (2, 0)
    assert "points is 4 there and 2 here" in capsys.readouterr().err


@once
def test_noise_at_two_points_is_another_study(noise, tmp_path, capsys):
    assert noise("--points", "2") == (0, 2)
    assert [p["step"] for p in _results.read(tmp_path / RESULT).curve] == [0, 6]
    assert noise() == (2, 0)
    assert "points is 2 there and 4 here" in capsys.readouterr().err


@once
def test_an_interrupted_run_measures_only_what_it_lacks(noise, tmp_path):
    assert noise("--points", "3", interrupt_after=2) == (130, 2)
    assert noise("--points", "3") == (0, 1)
    names = {path.name for path in (tmp_path / "noise").iterdir()}
    assert names == {"cola-Adam-seed0.json", "cola-seed0.png"}

    assert noise("--points", "3", "--out", str(tmp_path / "whole")) == (0, 3)
    resumed, whole = (_results.read(tmp_path / f / RESULT) for f in ("", "whole"))
    assert resumed.curve == whole.curve


@once
@pytest.mark.parametrize(
    ("change", "measured"),
    # The warm-up changes the weights of the second point, and not the first.
    [
        (["--samples", "5"], 3),
        (["--batch-size", "8"], 3),
        (["--warmup-ratio", "0.5"], 2),
    ],
)
def test_a_point_of_other_weights_or_batches_is_not_reused(noise, change, measured):
    assert noise("--points", "3", interrupt_after=2) == (130, 2)
    assert noise("--points", "3", *change) == (0, measured)


@once
def test_a_damaged_point_is_named_and_left(noise, tmp_path, capsys):
    assert noise(interrupt_after=1) == (130, 1)
    (path,) = tmp_path.glob("noise/*/*")
    for damaged in (path.read_text()[:30], '{"noise_norms": [], "full_norm": 1}'):
        path.write_text(damaged)
        assert noise() == (2, 0)
        assert f"{path} is damaged" in capsys.readouterr().err
        assert path.read_text() == damaged


@once
def test_measuring_the_noise_leaves_the_run_unchanged(noise, flags, tmp_path):
    assert noise() == (0, 4)
    assert main(["finetune", *flags, "--optimizer", "Adam"]) == 0
    measured, plain = (
        json.loads((folder / "cola-Adam-seed0.json").read_text())["curve"]
        for folder in (tmp_path / "noise", tmp_path)
    )
    assert measured[0]["val_loss"] != plain[-1]["val_loss"]
    assert measured[-1].items() >= plain[-1].items()


@once
def test_noise_is_that_of_batches_of_mixed_lengths(preset, glue):
    import torch

    examples = _data.load("cola", "train", glue)
    split = _albert.tokenize(_albert.load_tokenizer(preset), examples, 128)
    model = _albert.load_classifier(preset, 128)
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    rows = _noise._Rows(split, 16, seed=0)
    assert len({batch.x["token_ids"].shape[1] for batch in rows.everything()}) > 1

    def gradient(x, y, weights):
        labels = torch.as_tensor(y).long()
        losses = torch.nn.functional.cross_entropy(model(x), labels, reduction="none")
        loss = (losses * torch.as_tensor(weights)).mean()
        parts = torch.autograd.grad(loss, [v.value for v in model.trainable_variables])
        return np.concatenate([g.numpy().ravel() for g in parts])

    full = gradient(*split.batches(len(split.rows))[0])
    mixed = split.batches(16, np.random.default_rng(0), by_length=False)
    expected = [np.linalg.norm(gradient(*b) - full) for b in mixed if b[2].all()]
    norms, full_norm = noise_norms(model, rows, samples=5, verbose=False)
    assert full_norm == pytest.approx(np.linalg.norm(full), rel=1e-4)
    assert norms == pytest.approx(expected, rel=1e-4)


@once
def test_noise_refuses_a_batch_of_all_rows(noise, capsys):
    assert noise("--batch-size", "93") == (2, 0)
    assert "below the 93 training rows" in capsys.readouterr().err
