"""Finished runs: one JSON file each, written once and never changed."""

import json
import math
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from keras_clipada.diagnostics.tails import FEWEST_VALUES
from keras_clipada.experiments._errors import InputError
from keras_clipada.experiments.glue._settings import TASKS

FORMAT_VERSION = 1
SCORES = ("val_loss", "accuracy", "mcc")
# What a noise run has if its file names no number of points.
_IMPLIED_POINTS = 4
UNREADABLE = (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError)
# With these settings unequal, two optimizers were not given the same job.
_THE_JOB = ("data", "preset", "epochs")
# Two optimizers can differ in these without any bearing on a comparison.
_THEIR_OWN = ("optimizer", "arguments", "validate_every")


@dataclass(frozen=True)
class Run:
    """A run's settings and validation curve, as in `docs/command-line.md`."""

    settings: dict[str, Any]
    seed: int
    curve: list[dict[str, Any]]
    environment: dict[str, Any]


Studies = dict[tuple[str, str], list[Run]]


def _stem(settings: dict[str, Any]) -> str:
    return f"{settings['task']}-{settings['optimizer']}-seed"


def path_of(settings: dict[str, Any], seed: int, folder: Path) -> Path:
    return folder / f"{_stem(settings)}{seed}.json"


def check_writable(folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"--out must be a folder that can be written. Received: {folder} "
            f"({error.strerror})"
        ) from error


def write_aside(content: dict[str, Any], path: Path) -> Path:
    """Write a file of a new name next to `path`, for the caller to rename."""
    partial = path.with_suffix(f".{uuid.uuid4().hex[:8]}.partial")
    partial.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    return partial


def write(run: Run, folder: Path) -> Path:
    """Write a run, unless another job has.

    A kill leaves the whole file or none. After any failure, the message has the run.
    """
    path = path_of(run.settings, run.seed, folder)
    content = {"format_version": FORMAT_VERSION} | asdict(run)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial = write_aside(content, path)
    except OSError as error:
        raise InputError(
            f"Could not write {path} ({error.strerror}). To keep the run, save the "
            f"next line under that name.\n{json.dumps(content)}"
        ) from error
    try:
        _put_in_place(run, partial, path)
    except (InputError, OSError) as error:
        raise InputError(f"{error} This run is in {partial}.") from error
    return path


def _put_in_place(run: Run, partial: Path, path: Path) -> None:
    if not path.exists():
        partial.replace(path)
    elif changes := _changes(read(path).settings, run.settings):
        raise InputError(
            f"{path} appeared during the run, with other settings ({changes})."
        )
    else:
        print(f"Another job finished {path} first. Its result is the one that counts.")
        partial.unlink()


def read(path: Path) -> Run:
    """Read a run, or say what is wrong with its file."""
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        if version != FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version!r}, and this release of "
                f"keras-clipada reads version {FORMAT_VERSION}."
            )
        run = Run(
            dict(content["settings"]),
            content["seed"],
            [dict(point) for point in content["curve"]],
            dict(content["environment"]),
        )
        _check(run)
    except UNREADABLE as error:
        raise InputError(f"{path} is not the result of a run: {error!r}") from error
    if "samples" in run.settings:
        run.settings.setdefault("points", _IMPLIED_POINTS)
    return run


def _check(run: Run) -> None:
    if run.settings["task"] not in TASKS:
        raise ValueError(f"the task must be one of {TASKS}")
    optimizer = run.settings["optimizer"]
    if not isinstance(optimizer, str) or not optimizer.isprintable():
        raise ValueError("the optimizer must be a name")
    if not _is_finite(run.seed) or run.seed % 1:
        raise ValueError("the seed must be a whole number")
    if not run.curve:
        raise ValueError("the curve must have points")
    for point in run.curve:
        for name in ("step", *SCORES):
            has_diverged = name == "val_loss" and point[name] is None
            if not (has_diverged or _is_finite(point[name])):
                raise ValueError(f"each {name} must be a finite number")
        if "samples" in run.settings:
            check_noise(point)


def check_noise(point: dict[str, Any]) -> None:
    norms = point["noise_norms"]
    if len(norms) < FEWEST_VALUES or not all(map(_is_finite, norms)):
        raise ValueError(f"noise_norms must be {FEWEST_VALUES} numbers or more")


def _is_finite(x: Any) -> bool:
    return type(x) in (int, float) and math.isfinite(x)


def finished(settings: dict[str, Any], folder: Path) -> dict[int, Run]:
    """Return the runs of these settings in `folder`, by seed.

    Runs of the same task and optimizer with other settings are an error: their
    files would pass for more seeds of one experiment.
    """
    runs = {}
    for path in sorted(folder.glob(f"{_stem(settings)}*.json")):
        run = read(path)
        if changes := _changes(run.settings, settings):
            raise InputError(
                f"{path} has other settings ({changes}). Use another --out."
            )
        runs[run.seed] = run
    return runs


def gather(folders: list[Path]) -> Studies:
    """Return the runs in `folders`, by task and optimizer. A copy counts once."""
    studies: dict[tuple[str, str], dict[int, tuple[Path, Run]]] = {}
    for folder in folders:
        paths = sorted(folder.glob("*-seed*.json"))
        if not paths:
            raise InputError(f"{folder} is not a folder with results of `finetune`.")
        for path in paths:
            run = read(path)
            key = run.settings["task"], run.settings["optimizer"]
            seeds = studies.setdefault(key, {})
            twin_path, twin = seeds.setdefault(run.seed, (path, run))
            first_path, first = next(iter(seeds.values()))
            if changes := _changes(_outline(first), _outline(run)):
                raise InputError(
                    f"{path} cannot be plotted with {first_path} ({changes})."
                )
            if twin.curve != run.curve:
                raise InputError(
                    f"{path} and {twin_path} are two runs of one seed. Keep one."
                )
    return {key: [run for _, run in studies[key].values()] for key in sorted(studies)}


def compare_settings(studies: Studies) -> list[str]:
    """Refuse studies of a task that had different jobs, and note lesser differences."""
    notes, firsts = [], dict[str, dict[str, Any]]()
    for (task, optimizer), runs in studies.items():
        own = runs[0].settings
        first = firsts.setdefault(task, own)
        pair = f"On {task}, {first['optimizer']} (there) and {optimizer} (here)"
        if changes := _changes(first, own, _THE_JOB):
            raise InputError(
                f"{pair} cannot be compared: {changes}. Plot them apart, by folder or "
                "with --optimizer."
            )
        others = [name for name in own | first if name not in _THEIR_OWN]
        if changes := _changes(first, own, others):
            notes.append(f"{pair} differ: {changes}.")
    return notes


def _outline(run: Run) -> dict[str, Any]:
    return run.settings | {"steps": [point["step"] for point in run.curve]}


def _changes(
    there: dict[str, Any], here: dict[str, Any], names: Sequence[str] = ()
) -> str:
    return "; ".join(
        f"{name} is {there.get(name)!r} there and {here.get(name)!r} here"
        for name in names or here | there
        if there.get(name) != here.get(name)
    )
