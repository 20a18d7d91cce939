"""The measured points of an unfinished `noise` run, each of which can take an hour."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from keras_clipada.experiments._errors import InputError
from keras_clipada.experiments.glue import _results


class KeptPoints:
    """One seed's folder, with a file for each point, named by weights and inputs."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def measured(
        self,
        model: keras.Model,
        inputs: Any,
        measure: Callable[[], tuple[list[float], float]],
    ) -> dict[str, Any]:
        """Return the point of these weights and `inputs`, from its file or `measure`.

        Training on another machine reaches other weights, so it never gets a point
        that is not its own.
        """
        digest = hashlib.sha256(json.dumps(inputs).encode())
        for variable in model.variables:
            digest.update(variable.numpy().tobytes())
        path = self._folder / f"{digest.hexdigest()[:16]}.json"
        if path.exists():
            print("\nThis point was measured earlier.")
            return _read(path)
        norms, full_norm = measure()
        point = {"noise_norms": norms, "full_norm": full_norm}
        self._folder.mkdir(exist_ok=True)
        _results.write_aside(point, path).replace(path)
        return point

    def discard(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._folder)


def _read(path: Path) -> dict[str, Any]:
    try:
        point = json.loads(path.read_bytes())
        _results.check_noise(point)
        return {name: point[name] for name in ("noise_norms", "full_norm")}
    except _results.UNREADABLE as error:
        raise InputError(
            f"{path} is damaged: {error!r}. Delete it to measure that point again."
        ) from error
