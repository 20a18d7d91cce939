"""The trained model of a run: a keras-hub preset, in a folder beside its result."""

import tempfile
from pathlib import Path

import keras

from keras_clipada.experiments._errors import InputError
from keras_clipada.experiments.glue import _albert
from keras_clipada.experiments.glue._settings import Settings


def check_possible(result: Path) -> None:
    """Refuse a run that would not end with a result and that result's own model."""
    folder = result.with_suffix("")
    if result.exists() and not folder.exists():
        raise InputError(
            f"{result} is a finished run whose model was not saved. To train it again "
            "with --save-model, move that file away or use another --out."
        )
    if folder.exists() and not result.exists():
        raise InputError(
            f"--save-model would replace {folder}. Move it away, or use another --out."
        )


def save(trained: keras.Model, settings: Settings, result: Path) -> None:
    """Write the model of a finished run. A kill leaves the whole folder or none."""
    folder = result.with_suffix("")
    task = _albert.load_task(settings.preset, settings.max_length)
    task.set_weights(trained.get_weights())
    task.preprocessor = _albert.load_preprocessor(settings.preset, settings.max_length)
    try:
        with tempfile.TemporaryDirectory(".partial", dir=folder.parent) as aside:
            task.save_to_preset(str(Path(aside, "model")))
            Path(aside, "model").rename(folder)
    except OSError as error:
        raise InputError(
            f"Could not write {folder} ({error}). The run's scores are in {result}."
        ) from error
    print(f"Saved {folder}")
