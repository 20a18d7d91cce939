"""The paper's Figure 2: the gradient noise at evenly spaced points of an Adam run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_clipada import tail_metrics
from keras_clipada._extras import require
from keras_clipada.diagnostics import plots
from keras_clipada.diagnostics._gradients import noise_norms
from keras_clipada.diagnostics._minibatches import Batch
from keras_clipada.experiments._errors import InputError
from keras_clipada.experiments.glue import _finetune, _results, _training
from keras_clipada.experiments.glue._batches import Split
from keras_clipada.experiments.glue._points import KeptPoints
from keras_clipada.experiments.glue._settings import Settings


def noise(
    settings: Settings,
    seeds: list[int],
    samples: int,
    points: int,
    out: Path,
    data_dir: Path | None,
) -> None:
    """Print the tail metrics of each seed, and save its norms and their histograms."""
    figures = require("matplotlib.figure")
    # In a folder of their own, these do not pass for runs of `finetune`.
    folder = out / "noise"

    def kept(seed: int) -> KeptPoints:
        return KeptPoints(folder / f"{settings.task}-seed{seed}-unfinished")

    def train(trainer: _training.Trainer, seed: int) -> Any:
        split = trainer.splits[0]
        rows = _Rows(split, settings.batch_size, seed)
        inputs = split.rows, split.labels.tolist(), settings.batch_size, samples

        def measure(model: keras.Model) -> dict[str, Any]:
            return kept(seed).measured(
                model, inputs, lambda: noise_norms(model, rows, samples, verbose=True)
            )

        def spaced(last: int) -> set[int]:
            return {round(last * k / (points - 1)) for k in range(points)}

        return trainer.train(seed, spaced, measure)

    sizes = {"samples": samples, "points": points}
    for run in _finetune.runs([settings], seeds, folder, data_dir, train, sizes):
        kept(run.seed).discard()
        figure = figures.Figure(figsize=(4.2 * points, 3.2), layout="constrained")
        _report(run, figure)
        path = folder / f"{settings.task}-seed{run.seed}.png"
        figure.savefig(path, dpi=90)
        print(f"Saved {path}")


def _report(run: _results.Run, figure: Any) -> None:
    panels = figure.subplots(1, len(run.curve), squeeze=False)[0]
    for ax, point in zip(panels, run.curve, strict=True):
        norms = np.array(point["noise_norms"])
        tails = tail_metrics(norms)
        print(f"\nAfter {point['step']} steps: median norm {np.median(norms):.3g}")
        print(tails)
        title = f"step {point['step']}: {plots.tail_title(tails)}"
        plots.noise_histogram(norms, title, ax)


class _Rows:
    """The training rows, as a source of batches for `noise_norms`."""

    def __init__(self, split: Split, batch_size: int, seed: int) -> None:
        if batch_size >= len(split.rows):
            raise InputError(
                f"--batch-size must be below the {len(split.rows)} training rows, or "
                f"there is no noise. Received: {batch_size}"
            )
        self._split, self.batch_size, self._seed = split, batch_size, seed
        # The full gradient is the same in any order, and this one pads the least.
        self._by_length = split.batches(batch_size)

    def __len__(self) -> int:
        return len(self._by_length)

    def everything(self) -> Iterator[Batch]:
        for inputs, labels, weights in self._by_length:
            is_real = weights > 0
            yield Batch({k: a[is_real] for k, a in inputs.items()}, labels[is_real])

    def draws(self) -> Iterator[Batch]:
        """Yield batches of mixed lengths. Like lengths would give other noise."""
        rng = np.random.default_rng(self._seed)
        while True:
            batches = self._split.batches(self.batch_size, rng, by_length=False)
            yield from (Batch(x, y) for x, y, weights in batches if weights.all())
