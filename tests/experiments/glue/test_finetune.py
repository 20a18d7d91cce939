"""The whole `finetune` command, on a tiny ALBERT."""

import json
import re
import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from helpers import BACKEND, ROOT, once, only_on

from keras_clipada.experiments._cli import main
from keras_clipada.experiments.glue import (
    _albert,
    _data,
    _finetune,
    _results,
    _settings,
    _training,
)
from keras_clipada.experiments.glue._batches import Split


def test_cola_is_learned_written_and_never_redone(finetune, tmp_path, capsys):
    flags = ["--learning-rate", "0.01", "--epochs", "20", "--validate-every", "50"]
    assert finetune("cola", *flags) == 0
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert re.fullmatch(
        r"val_loss=0\.\d{4} accuracy=[01]\.\d{4} mcc=[01]\.\d{4}", last_line
    )
    path = tmp_path / "cola-ClipAdam-seed0.json"
    written = path.read_text()
    run = json.loads(written)
    assert [point["step"] for point in run["curve"]] == [50, 100, 120]
    assert run["curve"][-1]["mcc"] > 0.6
    assert run["settings"]["arguments"]["learning_rate"] == 0.01

    assert finetune("cola", *flags) == 0
    assert capsys.readouterr().out.splitlines() == [
        "cola, ClipAdam, seed 0: finished earlier",
        last_line,
    ]
    assert finetune("cola", *flags, "--seeds", "1", "--batch-size", "4") == 2
    assert "batch_size is 16 there and 4 here" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == written


def test_optimizers_on_one_seed_share_their_start_and_their_batches(
    finetune, tmp_path, monkeypatch
):
    def apply_dense(self, grads, variables=None):
        import tensorflow as tf

        dense = [tf.convert_to_tensor(g) for g in grads]
        keras.optimizers.Optimizer.apply(self, dense, variables)

    if BACKEND == "tensorflow":
        # There, Keras' Adam squares an embedding's repeated rows one by one.
        monkeypatch.setattr(keras.optimizers.Adam, "apply", apply_dense)
    rate = ["--learning-rate", "0.01"]
    assert finetune("rte", "--optimizer", "Adam", *rate) == 0
    assert (
        finetune("rte", "--optimizer", "clipadam", "--clip-level", "none", *rate) == 0
    )
    adam, unclipped = (
        json.loads(p.read_text())["curve"][-1] for p in sorted(tmp_path.iterdir())
    )
    assert unclipped["val_loss"] == pytest.approx(adam["val_loss"], abs=1e-4)


def test_a_study_compiles_once_and_no_seed_depends_on_the_last(
    finetune, tmp_path, monkeypatch
):
    fitted, fit = [], keras.Model.fit

    def watched_fit(model, *args, **kwargs):
        fit(model, *args, **kwargs)
        fitted.append(model.train_function)

    def curve(folder, *seeds):
        flags = ["--learning-rate", "0.01", "--clip-level", "auto", "--max-length", "8"]
        out = tmp_path / folder
        assert finetune("cola", *flags, "--out", str(out), "--seeds", *seeds) == 0
        return json.loads((out / "cola-ClipAdam-seed1.json").read_text())["curve"]

    monkeypatch.setattr(keras.Model, "fit", watched_fit)
    assert curve("second", "0", "1") == curve("alone", "1")
    assert fitted[0] is fitted[1]


@once
def test_a_folder_that_cannot_be_written_is_refused_before_training(
    finetune, monkeypatch, capsys
):
    # Taking the permission away would not stop a test that runs as root.
    refusal = PermissionError(13, "Permission denied")
    monkeypatch.setattr(tempfile, "TemporaryFile", mock.Mock(side_effect=refusal))
    assert finetune("cola") == 2
    output = capsys.readouterr()
    assert "--out must be a folder that can be written" in output.err
    assert "training" not in output.out


@once
def test_a_job_goes_on_after_another_has_finished_its_seeds(
    finetune, tmp_path, monkeypatch, capsys
):
    write = _results.write

    def overtaken(run, folder):
        if run.seed == 0:
            for seed in (0, 1):
                write(replace(run, seed=seed, environment={"job": "other"}), folder)
        return write(run, folder)

    monkeypatch.setattr(_results, "write", overtaken)
    assert finetune("cola", "--seeds", "0", "1", "2") == 0
    assert "seed 1: finished earlier" in capsys.readouterr().out
    runs = map(_results.read, sorted(tmp_path.iterdir()))
    assert [run.environment.get("job") for run in runs] == ["other", "other", None]


@once
def test_every_validation_row_is_scored(preset, glue):
    examples = _data.load("cola", "validation", glue)
    split = _albert.tokenize(_albert.load_tokenizer(preset), examples, 12)
    model = _albert.load_classifier(preset, 12)
    head = model.get_layer("logits")
    head.set_weights([0 * head.get_weights()[0], np.array([0.0, 1.0])])
    assert len(examples.labels) % 16
    accuracy = _training.score(model, split.batches(16))["accuracy"]
    assert accuracy == pytest.approx(sum(examples.labels) / len(examples.labels))


@once
def test_held_out_rows_are_scored_and_are_not_trained_on(glue, finetune, tmp_path):
    everything = _data.load("cola", "train", glue)
    kept, held = _data.load_splits("cola", glue, hold_out=0.25)
    assert (len(kept.labels), len(held.labels)) == (70, 23)
    pairs = zip(kept.texts + held.texts, kept.labels + held.labels, strict=True)
    assert dict(pairs) == dict(zip(everything.texts, everything.labels, strict=True))

    assert finetune("cola", "--hold-out", "0.25") == 0
    run = _results.read(tmp_path / "cola-ClipAdam-seed0.json")
    assert (run.settings["hold_out"], run.curve[-1]["step"]) == (0.25, 5)
    assert finetune("cola", "--seeds", "1") == 2


@pytest.mark.parametrize("share", ["0", "0.001", "1", "20", "nan"])
def test_a_share_that_holds_out_no_row_or_all_is_refused(glue, share, capsys):
    assert main(["finetune", "cola", "--data-dir", str(glue), "--hold-out", share]) == 2
    assert "--hold-out must be a share" in capsys.readouterr().err


def test_bad_input_is_reported_before_the_model_loads(glue, tmp_path, capsys):
    data = shutil.copytree(glue, tmp_path / "glue")
    (data / "CoLA" / "dev.tsv").write_text("own\t2\t\tA sentence.\n")
    command = ["finetune", "cola", "--preset", "no such model", "--data-dir", str(data)]
    assert main(command) == 2
    assert "dev.tsv, row 1" in capsys.readouterr().err
    assert main([*command, "--optimizer", "AdaGrad", "--eta", "0.1"]) == 2
    assert "use RAdaGrad" in capsys.readouterr().err


def chosen(recipe, task, optimizer, overrides=None):
    others = dict.fromkeys(["preset", "max_length", "by_length", "validate_every"])
    recipe = _settings.RECIPES[recipe]
    return _settings.choose(
        task, optimizer, overrides or {}, None, None, recipe, warmup_ratio=0.1, **others
    )


@pytest.mark.parametrize(
    ("task", "optimizer", "overrides", "expected"),
    [
        ("cola", "Adam", {}, {"learning_rate": 1e-5, "epsilon": 1e-6}),
        ("cola", "ClipAdam", {}, {"clip_level": 1, "clip_mode": "variable"}),
        ("rte", "ClipAdam", {}, {"clip_level": 2}),
        ("rte", "ClipAdam-coordinate", {}, {"clip_level": 0.005}),
        ("rte", "ClipRAdamD-eta-lr", {}, {"b0": 5e-5**0.5, "eta": 1e-5}),
        ("cola", "ClipRAdamD", {"eta": "lr_squared"}, {"b0": 8e-6**0.5, "epsilon": 0}),
    ],
)
def test_defaults_are_the_paper_s(task, optimizer, overrides, expected):
    settings = chosen("paper", task, optimizer, overrides)
    assert settings.arguments.items() >= expected.items()
    assert settings.batch_size == {"cola": 16, "rte": 8}[task]


@once
@pytest.mark.parametrize(
    ("folder", "recipe", "count"),
    [*((name, "paper", 3) for name in ("", "recommended", "gpu")), ("best", "best", 1)],
)
def test_the_published_runs_have_the_default_settings(folder, recipe, count):
    """Otherwise, a stored study could not be given more seeds."""
    studies = _results.gather([ROOT / "results" / folder])
    assert len(studies) >= count
    for (task, optimizer), (run, *_) in studies.items():
        flags = ["finetune", task, "--optimizer", optimizer, "--recipe", recipe]
        flags += ["--validate-every", str(run.settings["validate_every"])]
        with mock.patch.object(_finetune, "finetune") as finetune:
            assert main(flags) == 0
        (settings,) = finetune.call_args.args[0]
        assert asdict(settings) | {"data": run.settings["data"]} == run.settings


@once
def test_the_best_recipe_sets_defaults_and_flags_replace_them(finetune, tmp_path):
    assert finetune("rte", "--recipe", "Best") == 0
    run = _results.read(tmp_path / "rte-ClipAdamW-seed0.json")
    assert run.curve[-1]["step"] == 4 * 6
    assert run.settings["arguments"]["clip_level"] == "auto"
    assert run.settings["arguments"]["learning_rate"] == 2e-5
    assert finetune("rte", "--recipe", "best") == 0  # Its own file is no other setting.

    flags = ["--optimizer", "Adam", "--epochs", "1", "--weight-decay", "0.5"]
    assert finetune("rte", "--recipe", "best", *flags, "--batch-size", "32") == 0
    run = _results.read(tmp_path / "rte-Adam-seed0.json")
    assert run.curve[-1]["step"] == 3
    assert run.settings["arguments"]["weight_decay"] == 0.5
    assert run.settings["arguments"]["learning_rate"] == 2e-5


@once
def test_the_best_recipe_decays_matrices_only_and_the_head_ten_times_as_fast(preset):
    weights = _albert.load_classifier(preset, 12).trainable_variables
    for weight in weights:
        weight.assign(np.ones(weight.shape))
    settings = chosen("best", "cola", "ClipAdamW", {"learning_rate": 1.0})
    optimizer = replace(settings, warmup_ratio=0).make_optimizer(total_steps=10)
    optimizer.apply([keras.ops.zeros_like(w) for w in weights], weights)
    for weight in weights:
        decay = 0.01 * weight.path.endswith(("kernel", "embeddings"))
        decay *= 10 if weight.path.startswith("logits") else 1
        assert weight.numpy() == pytest.approx(1 - decay), weight.path


@once
def test_every_optimizer_can_follow_the_best_recipe():
    levels = {
        name: chosen("best", "rte", name).arguments.get("clip_level")
        for name in _settings.OPTIMIZERS
    }
    assert levels["ClipAdam"] == levels["ClipRAdamD"] == "auto"
    assert levels["ClipAdam-coordinate"] == 0.005
    assert levels["ClipRAdaGradD"] == 1


@only_on("jax")
def test_eight_devices_give_the_result_of_one(finetune, tmp_path, monkeypatch):
    def run(folder):
        flags = ["--learning-rate", "0.01", "--batch-size", "12"]
        assert finetune("cola", *flags, "--out", str(tmp_path / folder)) == 0
        return json.loads(next((tmp_path / folder).iterdir()).read_text())

    eight = run("eight")
    monkeypatch.setattr(keras.distribution, "list_devices", lambda: ["cpu:0"])
    one = run("one")
    assert [r["environment"]["devices"] for r in (eight, one)] == [8, 1]
    assert eight["curve"][-1] == pytest.approx(one["curve"][-1], abs=1e-4)


@once
def test_the_versions_are_those_of_the_modules(finetune, tmp_path, monkeypatch):
    monkeypatch.setattr("keras_hub.__version__", "0.99.dev1")
    assert finetune("cola") == 0
    run = _results.read(tmp_path / "cola-ClipAdam-seed0.json")
    assert run.environment["versions"]["keras-hub"] == "0.99.dev1"


@once
@pytest.mark.parametrize("mishap", ["full disk", "folder removed", "broken twin"])
def test_nothing_after_training_loses_the_run(
    mishap, finetune, tmp_path, monkeypatch, capsys
):
    path, train = tmp_path / "cola-ClipAdam-seed0.json", _training.Trainer.train

    def then_a_mishap(*arguments):
        result = train(*arguments)
        if mishap == "full disk":
            full = mock.Mock(side_effect=OSError(28, "No space left on device"))
            monkeypatch.setattr(Path, "write_text", full)
        elif mishap == "folder removed":
            tmp_path.rmdir()
        else:
            path.write_text("{")
        return result

    monkeypatch.setattr(_training.Trainer, "train", then_a_mishap)
    assert finetune("cola") == (0 if mishap == "folder removed" else 2)
    message = capsys.readouterr().err
    if mishap == "full disk":
        path.write_bytes(message.splitlines()[-1].encode())
    elif mishap == "broken twin":
        path = Path(re.search(r"This run is in (.*)\.$", message)[1])
    assert _results.read(path).curve[-1]["step"] == 6


@once
def test_a_keras_hub_that_does_not_import_gets_a_remedy(finetune, monkeypatch, capsys):
    broken = mock.Mock(side_effect=ImportError("cannot import name 'get_keras_mask'"))
    monkeypatch.setattr(_albert, "require", broken)
    assert finetune("cola") == 2
    assert re.search(r"get_keras_mask.*pip install", capsys.readouterr().err)


@once
def test_a_download_that_fails_points_to_the_network(finetune, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert finetune("cola", "--preset", "hf://nobody/no-albert") == 2
    assert "check the network" in capsys.readouterr().err


@once
def test_a_batch_too_large_is_refused_or_explained(finetune, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        finetune("cola", "--batch-size", str(2**31 - 1))
    assert "from 1 to 16384" in capsys.readouterr().err
    monkeypatch.setattr(Split, "batches", mock.Mock(side_effect=MemoryError))
    assert finetune("cola") == 2
    assert "--batch-size" in capsys.readouterr().err
