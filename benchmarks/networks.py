"""Ways to clip, on twelve small networks: `python benchmarks/networks.py`.

It needs `pip install ".[benchmarks]"`. Every contender trains each task over a grid of
rates, both decaying and constant, on JAX. Results are kept in `--out` as they come, so
a run that was stopped goes on from there. Empty that folder to measure again.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"
# These models are too small for threads to help. Two tasks run side by side instead.
os.environ["PJRT_NPROC"] = "1"

import keras
import level_rules as rules
import network_report as report
import numpy as np
from network_runs import Contender, Trainer
from network_tasks import BAD_BATCHES, HELD_OUT, TASKS

from keras_clipada import ClipAdam, Clipped, ClipRAdaGradD, RelativeClipLevel

# As multiples of a task's `rate`.
RATES = np.array([1 / 9, 1 / 3, 1, 3])
_GLOBAL = partial(ClipAdam, clip_mode="global")
_PLAIN = partial(ClipAdam, clip_level=None)


def _small_state(pace: float, **options: object) -> Contender:
    return Contender(partial(ClipRAdaGradD, **options), pace=pace)


# Keras' level of 1 is also the grid's.
FIXED = {
    "no clipping": Contender(_PLAIN),
    "Keras, level 1": Contender(partial(keras.optimizers.Adam, global_clipnorm=1)),
    **{
        f"level {level}": Contender(partial(_GLOBAL, clip_level=level))
        for level in (0.03, 0.3, 3, 10, 100)
    },
}
ADAPTIVE = {
    "AutoClip": Contender(_PLAIN, rules.AUTOCLIP),
    "ZClip": Contender(_PLAIN, rules.ZCLIP),
    "AdaGC": Contender(_PLAIN, rules.ADAGC),
    "auto, variable": Contender(partial(ClipAdam, clip_level="auto")),
    "auto, global": Contender(partial(_GLOBAL, clip_level="auto")),
    "auto, Clipped": Contender(
        lambda rate: Clipped(keras.optimizers.Adam(rate), clip_level="auto")
    ),
}
SMALL_STATE = {
    "global, level 1": _small_state(30),
    "global": _small_state(30, clip_level="auto"),
    "variable": _small_state(30, clip_level="auto", accumulator_mode="variable"),
    "coordinate": _small_state(100, clip_level="auto", accumulator_mode="coordinate"),
}
RELATIVE = {
    f"{mode}, {ratio}": Contender(
        partial(ClipAdam, clip_level=RelativeClipLevel(ratio), clip_mode=mode)
    )
    for mode in ("unit", "variable")
    for ratio in (0.01, 0.1)
}
# Each is compared with the same level without skipping.
_SKIPPED_LEVELS = {"Keras, level 1": 1, "auto, global": "auto"}
SKIPPING = {
    f"level {level}, skip above {factor}": (
        Contender(partial(_GLOBAL, clip_level=level, skip_above=factor)),
        peer,
    )
    for peer, level in _SKIPPED_LEVELS.items()
    for factor in (3, 10)
}
CONTENDERS = FIXED | ADAPTIVE | SMALL_STATE | RELATIVE
CONTENDERS |= {name: contender for name, (contender, _) in SKIPPING.items()}


def measure(name: str, out: Path) -> dict[str, np.ndarray]:
    """Return each contender's losses on a task, by schedule, rate and seed."""
    task, trainer, losses = (TASKS | BAD_BATCHES)[name](), None, {}
    for label in CONTENDERS if name in TASKS else [*_SKIPPED_LEVELS, *SKIPPING]:
        path, contender = out / f"{name} - {label}.npy", CONTENDERS[label]
        if not path.exists():
            trainer = trainer or Trainer(task)
            rates = task.rate * contender.pace * RATES
            np.save(path, trainer.losses(contender, rates, decays=(True, False)))
        losses[label] = np.load(path)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/networks"))
    parser.add_argument("--chart", type=Path, help="where to save a chart")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    names = [*TASKS, *BAD_BATCHES]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        each = pool.map(partial(measure, out=arguments.out), names)
        losses = dict(zip(names, each, strict=True))
    results = report.Results({name: losses[name] for name in TASKS}, FIXED, HELD_OUT)
    shown = ["no clipping", "Keras, level 1", *ADAPTIVE]
    unskipped = {name: peer for name, (_, peer) in SKIPPING.items()}
    unskipped["auto, global"] = "Keras, level 1"
    print(
        report.regrets(results, shown),
        report.over_rates(results, shown),
        report.beside(results, list(SMALL_STATE), "auto, variable"),
        report.paired(results, dict.fromkeys(RELATIVE, "Keras, level 1")),
        report.paired(report.Results(losses, FIXED, HELD_OUT), unskipped),
        sep="\n\n",
    )
    if arguments.chart:
        report.chart(results, shown).savefig(arguments.chart, dpi=110)


if __name__ == "__main__":
    main()
