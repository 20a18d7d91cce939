"""Fine-tune ALBERT on a GLUE task, once for each optimizer and seed."""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from keras_clipada.experiments.glue import _albert, _data, _models, _results
from keras_clipada.experiments.glue._settings import Settings
from keras_clipada.experiments.glue._training import Trainer

Train = Callable[[Trainer, int], tuple[Any, Any]]


def finetune(
    studies: list[Settings],
    seeds: list[int],
    out: Path,
    data_dir: Path | None,
    hold_out: float | None,
    save_model: bool,
) -> None:
    """Do the runs that `out` lacks, and print the last score of each."""

    def train(trainer: Trainer, seed: int) -> Any:
        every = trainer.settings.validate_every
        return trainer.train(seed, lambda last: {*range(every, last, every), last})

    held = {} if hold_out is None else {"hold_out": hold_out}
    for run in runs(studies, seeds, out, data_dir, train, held, save_model):
        last = run.curve[-1]
        scores = {k: math.nan if last[k] is None else last[k] for k in _results.SCORES}
        print(" ".join(f"{name}={x:.4f}" for name, x in scores.items()), flush=True)


def runs(
    studies: list[Settings],
    seeds: list[int],
    out: Path,
    data_dir: Path | None,
    train: Train,
    other_settings: dict[str, Any],
    save_model: bool = False,
) -> Iterator[_results.Run]:
    """Yield each run, from `out` or newly trained. Studies differ in optimizer only."""
    common = studies[0]
    examples = _data.load_splits(common.task, data_dir, other_settings.get("hold_out"))
    tokenizer = _albert.load_tokenizer(common.preset)
    training, validation = (
        _albert.tokenize(tokenizer, part, common.max_length) for part in examples
    )
    # Of the ids, so that runs on differently tokenized text do not mix either.
    seen = [(split.rows, split.labels.tolist()) for split in (training, validation)]
    data = {"data": hashlib.sha256(json.dumps(seen).encode()).hexdigest()[:16]}
    described = [asdict(settings) | other_settings | data for settings in studies]
    out.mkdir(parents=True, exist_ok=True)
    for known in described:
        _results.finished(known, out)  # Refuses other settings, before any training.
    if save_model:
        for known, seed in itertools.product(described, seeds):
            _models.check_possible(_results.path_of(known, seed, out))
    trainers = [Trainer(settings, (training, validation)) for settings in studies]

    for seed in seeds:
        for trainer, known in zip(trainers, described, strict=True):
            title = f"{known['task']}, {known['optimizer']}, seed {seed}"
            # The folder is read each time, since another job may be writing to it.
            if run := _results.finished(known, out).get(seed):
                print(f"{title}: finished earlier")
            else:
                _results.check_writable(out)
                print(f"{title}: training")
                new = _results.Run(known, seed, *train(trainer, seed))
                path = _results.write(new, out)
                run = _results.read(path)
                # If another job was first, the result and the model are that job's.
                if save_model and run == new:
                    _models.save(trainer.model, trainer.settings, path)
            yield run
