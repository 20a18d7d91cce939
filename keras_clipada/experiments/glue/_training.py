"""Fine-tuning runs, measured at chosen steps."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import keras
import numpy as np

import keras_clipada
from keras_clipada.experiments.glue import _albert
from keras_clipada.experiments.glue._batches import Batch, Split, stream
from keras_clipada.experiments.glue._settings import Settings
from keras_clipada.metrics import MatthewsCorrelation

_VALIDATION_BATCH = 16

Point = dict[str, Any]


class Trainer:
    """Trains one seed after another, in a model that is compiled once.

    On an accelerator, compiling takes far longer than an epoch.
    """

    def __init__(self, settings: Settings, splits: tuple[Split, Split]) -> None:
        self.settings, self.splits = settings, splits
        self.model: keras.Model | None = None
        # From the modules, since a nightly build is installed under another name.
        self._versions = {
            "keras": keras.__version__,
            "keras-hub": _albert.keras_hub().__version__,
            "keras-clipada": keras_clipada.__version__,
        }

    def train(
        self,
        seed: int,
        measured_at: Callable[[int], Collection[int]],
        measure: Callable[[keras.Model], Point] = lambda model: {},
    ) -> tuple[list[Point], dict[str, Any]]:
        """Return a curve of validation scores, and what the run was made on.

        `measured_at` maps the number of steps to those that get a point, where 0 is
        the start. `measure` adds to each point.
        """
        start, settings = time.monotonic(), self.settings
        with _all_devices() as devices:
            # The order has its own generator, so all optimizers see the same batches.
            rng = np.random.default_rng(seed)
            batches = [
                batch
                for _ in range(settings.epochs)
                for batch in self.splits[0].batches(
                    settings.batch_size, rng, settings.by_length, devices
                )
            ]
            validation = self.splits[1].batches(_VALIDATION_BATCH, devices=devices)
            curve = _Curve(
                measured_at(len(batches)), lambda m: score(m, validation) | measure(m)
            )
            self._started(seed, len(batches)).fit(
                stream(batches),
                steps_per_epoch=len(batches),
                shuffle=False,
                callbacks=[curve],
            )
        return curve.points, {
            "backend": keras.backend.backend(),
            "devices": devices,
            "versions": self._versions,
            "seconds": round(time.monotonic() - start),
        }

    def _started(self, seed: int, steps: int) -> keras.Model:
        """Return the model, with all the state of a new one that has this seed."""
        keras.utils.set_random_seed(seed)
        new = _albert.load_classifier(self.settings.preset, self.settings.max_length)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        new.compile(self.settings.make_optimizer(steps), loss)
        new.optimizer.build(new.trainable_variables)
        if self.model is None:
            self.model = new
            size = sum(v.numpy().nbytes for v in new.optimizer.variables)
            print(f"The optimizer's state takes {size / 1e6:.3g} MB.")
        else:
            for variable, start in zip(_state(self.model), _state(new), strict=True):
                variable.assign(start.value)
        return self.model


def _state(model: keras.Model) -> list[keras.Variable]:
    return [*model.variables, *model.optimizer.variables]


@contextlib.contextmanager
def _all_devices() -> Iterator[int]:
    """Split each batch over the local devices, and yield their number."""
    # `keras.distribution` is for JAX only.
    is_jax = keras.backend.backend() == "jax"
    devices = keras.distribution.list_devices() if is_jax else []
    if len(devices) < 2:
        yield 1
        return
    with keras.distribution.DataParallel(devices=devices).scope():
        yield len(devices)


def score(model: keras.Model, batches: list[Batch]) -> dict[str, float | None]:
    """Return the loss, accuracy and Matthews correlation over every real row."""
    is_real = np.concatenate([weights for _, _, weights in batches]) > 0
    labels = np.concatenate([labels for _, labels, _ in batches])[is_real]
    logits = np.concatenate([model.predict_on_batch(x) for x, _, _ in batches])[is_real]
    margins = (logits[:, 1] - logits[:, 0]).astype("float64") * (2 * labels - 1)
    return {
        "val_loss": _or_none(float(np.mean(np.logaddexp(0, -margins)))),
        "accuracy": float(np.mean(logits.argmax(axis=1) == labels)),
        "mcc": float(MatthewsCorrelation()(labels, logits)),
    }


def _or_none(loss: float) -> float | None:
    # JSON has no NaN.
    return loss if math.isfinite(loss) else None


class _Curve(keras.callbacks.Callback):
    def __init__(
        self, steps: Collection[int], measure: Callable[[keras.Model], Point]
    ) -> None:
        super().__init__()
        self._steps, self._measure = steps, measure
        self.points: list[Point] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self._visit(0, math.nan)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._visit(batch + 1, logs["loss"])

    def _visit(self, step: int, loss: Any) -> None:
        if step not in self._steps:
            return
        model = self.model
        counts = {
            name: int(getattr(model.optimizer, name).numpy())
            for name in ("clipped_steps", "skipped_steps")
            if hasattr(model.optimizer, name)
        }
        point = {"step": step, "train_loss": _or_none(float(loss))}
        self.points.append(point | self._measure(model) | counts)
