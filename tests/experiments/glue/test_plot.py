"""The `plot` command, and the result files that it reads."""

import itertools
import json

import numpy as np
import pytest
import scipy.stats
from helpers import SAVED

from keras_clipada.experiments._cli import main
from keras_clipada.experiments._errors import InputError
from keras_clipada.experiments.glue import _results


def write(folder, seed, loss, optimizer="Adam", **settings):
    folder.mkdir(exist_ok=True)
    curve = [{"step": s, "val_loss": loss, "accuracy": 0.5, "mcc": 0} for s in (5, 9)]
    settings |= {"task": "cola", "optimizer": optimizer}
    return _results.write(_results.Run(settings, seed, curve, {}), folder)


@pytest.fixture
def plot(tmp_path, capsys):
    def run(*folders, flags=()):
        paths = [str(tmp_path / folder) for folder in folders]
        status = main(["plot", *paths, "--out", str(tmp_path / "out"), *flags])
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


def test_seeds_from_two_machines_are_one_study(plot, tmp_path):
    for seed in range(25):
        write(tmp_path / "ab"[seed % 2], seed, seed / 100)
    write(tmp_path / "b", 0, 0.0)
    status, output = plot("a", "b")
    assert status == 0
    # The sign test's interval for 25 values runs from the 8th to the 18th.
    assert "cola Adam 25 0.120 (0.070 to 0.170)" in output
    assert (tmp_path / "out" / "cola.png").exists()


@pytest.mark.parametrize(("n", "confidence"), [(3, "75%"), (5, "94%"), (6, "97%")])
def test_few_seeds_give_their_range_and_its_true_confidence(
    n, confidence, plot, tmp_path
):
    for seed in range(n):
        write(tmp_path / "a", seed, seed)
    output = plot("a")[1]
    assert f"(0.000 to {n - 1}.000)" in output
    assert f" {confidence} " in output


@pytest.mark.parametrize("n", [9, 15, 17, 100])
def test_the_interval_is_that_of_the_sign_test(n, plot, tmp_path):
    for seed in range(n):
        write(tmp_path / "a", seed, seed)
    low, high = scipy.stats.quantile_test(np.arange(n)).confidence_interval(0.95)
    assert f"({low:.3f} to {high:.3f})" in plot("a")[1]


@pytest.mark.parametrize("scale", [0.3, 1.0, 3.0])
def test_the_p_value_is_the_share_of_splits_that_spread_as_little(
    scale, plot, tmp_path
):
    rng = np.random.default_rng(0)
    own, other = 9 + scale * rng.normal(size=6), 5 + rng.normal(size=8)
    for optimizer, losses in (("ClipAdam", own), ("Adam", other)):
        for seed, loss in enumerate(losses):
            write(tmp_path / "a", seed, loss, optimizer)
    own, other = (abs(x - np.median(x)) for x in (own, other))
    splits = itertools.combinations([*own, *other], len(own))
    share = np.mean([sum(split) <= own.sum() + 1e-12 for split in splits])
    output = plot("a")[1]
    assert (
        f"{own.mean():.4f} from its median with ClipAdam, and {other.mean():.4f}"
        in output
    )
    assert f"p = {share:.4f}" in output


def test_chosen_optimizers_are_compared_with_adam(plot, tmp_path):
    for seed, loss in enumerate([0.1, 0.2, 0.3, 0.5, None]):
        write(tmp_path / "a", seed, loss)
        write(tmp_path / "a", seed, 0.4, optimizer="ClipAdam")
        write(tmp_path / "a", seed, 0.4, optimizer="ClipSGD")
    status, output = plot("a", flags=["--optimizer", "adam", "ClipAdam"])
    assert status == 0
    assert "0.0000 from its median with ClipAdam, and 0.1400 with Adam" in output
    # Six of the ten deviations are 0, and ClipAdam has five of those.
    assert float(output.split("p = ")[1][:6]) == pytest.approx(6 / 252, abs=0.005)
    assert "ClipSGD" not in output
    status, output = plot("a", flags=["--optimizer", "Lion"])
    assert status == 2
    assert "They have: Adam, ClipAdam, ClipSGD" in output


def test_a_diverged_run_counts_as_the_worst(plot, tmp_path):
    for seed, loss in enumerate([0.1, None, 0.3]):
        write(tmp_path / "a", seed, loss, optimizer=r"$\nonsense$")
    status, output = plot("a")
    assert status == 0
    assert "3 0.300 (0.100 to inf)" in output


@pytest.mark.parametrize(
    ("seed", "epochs", "cause"),
    [(1, 2, "epochs is 1 there and 2 here"), (0, 1, "two runs of one seed")],
)
def test_runs_that_do_not_belong_together_are_refused(
    seed, epochs, cause, plot, tmp_path
):
    write(tmp_path / "a", 0, 0.1, epochs=1)
    write(tmp_path / "b", seed, 0.2, epochs=epochs)
    status, output = plot("a", "b")
    assert status == 2
    assert cause in output


@pytest.mark.parametrize("name", ["data", "preset", "epochs"])
def test_optimizers_with_different_jobs_are_not_compared(name, plot, tmp_path):
    write(tmp_path / "a", 0, 0.1, **{name: 1})
    write(tmp_path / "a", 0, 0.2, optimizer="ClipAdam", **{name: 2})
    status, output = plot("a")
    assert status == 2
    assert f"{name} is 1 there and 2 here" in output
    assert plot("a", flags=["--optimizer", "Adam"])[0] == 0


def test_a_lesser_difference_is_noted_under_the_table(plot, tmp_path):
    write(tmp_path / "a", 0, 0.1, batch_size=8)
    write(tmp_path / "a", 0, 0.2, optimizer="ClipAdam", batch_size=16)
    status, output = plot("a")
    assert status == 0
    assert "batch_size is 8 there and 16 here" in output


def test_a_run_that_meets_other_settings_in_its_place_is_not_lost(tmp_path):
    first = write(tmp_path, 0, 0.1, epochs=1)
    with pytest.raises(InputError, match=r"This run is in .*\.partial"):
        write(tmp_path, 0, 0.2, epochs=2)
    (second,) = tmp_path.glob("*.partial")
    assert [_results.read(p).settings["epochs"] for p in (first, second)] == [1, 2]


def test_a_deeply_nested_file_is_named(plot, tmp_path):
    path = write(tmp_path / "a", 0, 0.1)
    path.write_text("[" * 200_000)
    status, output = plot("a")
    assert status == 2
    assert path.name in output


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": np.inf}, "seed must be a whole number"),
        ({"curve": [{"step": 1, "val_loss": 1, "accuracy": 1, "mcc": None}]}, "mcc"),
        ({"format_version": 2}, "format version 2"),
        ({"curve": []}, "must have points"),
        ({"curve": [{"step": 1}]}, "val_loss"),
        ({"settings": {"task": "../cola", "optimizer": "Adam"}}, "the task must be"),
    ],
)
def test_a_damaged_file_is_named(change, cause, plot, tmp_path):
    path = write(tmp_path / "a", 0, 0.1)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    status, output = plot("a")
    assert status == 2
    assert path.name in output
    assert cause in output


def test_a_folder_without_results_is_named(plot):
    assert plot("missing")[0] == 2


def test_the_results_of_the_first_release_still_open(plot):
    status, output = plot(SAVED)
    assert status == 0
    assert "cola ClipAdam 1 " in output
