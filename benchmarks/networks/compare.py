"""Ways to clip, on small networks.

    python -m benchmarks.networks.compare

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
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"
# These models are too small for threads to help. Two tasks run side by side instead.
os.environ["PJRT_NPROC"] = "1"

import keras
import numpy as np

from benchmarks.levels import rules
from benchmarks.networks import report
from benchmarks.networks.hazards import HAZARDS
from benchmarks.networks.held_out import HELD_OUT
from benchmarks.networks.runs import Contender, Trainer
from benchmarks.networks.tasks import BAD_BATCHES, NETWORKS
from keras_clipada import ClipAdam, ClipAdamW, Clipped, ClipRAdaGradD, RelativeClipLevel

# As multiples of a task's `rate`.
RATES = np.array([1 / 9, 1 / 3, 1, 3])
TASKS = NETWORKS | BAD_BATCHES | HAZARDS | HELD_OUT
_Adam, _AdamW = keras.optimizers.Adam, keras.optimizers.AdamW
_PLAIN = partial(ClipAdam, clip_level=None)


def _ours(cls: Any, pace: float = 1.0, **options: Any) -> Contender:
    return Contender(partial(cls, **{"clip_level": "auto"} | options), pace=pace)


def _wrapped(rate: Any, **options: Any) -> Clipped:
    return Clipped(_Adam(rate), **options)


LEVEL_ONE = "Adam, level 1"
BASELINES = {
    LEVEL_ONE: Contender(partial(_Adam, global_clipnorm=1)),
    "AdamW, level 1": Contender(partial(_AdamW, global_clipnorm=1)),
    "ClipRAdaGradD, level 1": _ours(ClipRAdaGradD, 30, clip_level=1),
}
# From here on, each contender comes with the one that its loss is divided by.
AUTO = {
    "ClipAdam": (_ours(ClipAdam), LEVEL_ONE),
    "ClipAdamW": (_ours(ClipAdamW), "AdamW, level 1"),
    "Clipped(Adam)": (_ours(_wrapped), LEVEL_ONE),
    "ClipRAdaGradD": (_ours(ClipRAdaGradD, 30), "ClipRAdaGradD, level 1"),
}
OTHERS = {
    "auto, variable": (_ours(ClipAdam, clip_mode="variable"), LEVEL_ONE),
    "no clipping": (Contender(_PLAIN), LEVEL_ONE),
    "AutoClip": (Contender(_PLAIN, rules.AUTOCLIP), LEVEL_ONE),
    "ZClip": (Contender(_PLAIN, rules.ZCLIP), LEVEL_ONE),
    "AdaGC": (Contender(_PLAIN, rules.ADAGC), LEVEL_ONE),
    "GradientStabilizer": (Contender(_PLAIN, rules.GRADIENT_STABILIZER), LEVEL_ONE),
}
SMALL_STATE = {
    "ClipRAdaGradD": (AUTO["ClipRAdaGradD"][0], "ClipAdam"),
    **{
        mode: (_ours(ClipRAdaGradD, pace, accumulator_mode=mode), "ClipAdam")
        for mode, pace in (("variable", 30), ("coordinate", 100))
    },
}
_Adafactor = keras.optimizers.Adafactor
FACTORED = {
    name: (contender, "ClipAdam")
    for name, contender in {
        "factored Adam": _ours(ClipAdam, accumulator_mode="factored", beta_1=0),
        "factored AdaGrad": _ours(ClipRAdaGradD, 100, accumulator_mode="factored"),
        "Adafactor": Contender(_Adafactor, pace=9),
        "Adafactor, 1e-16": Contender(partial(_Adafactor, epsilon_1=1e-16), pace=9),
    }.items()
}
RELATIVE = {
    f"{mode}, {ratio}": (
        _ours(ClipAdam, clip_level=RelativeClipLevel(ratio), clip_mode=mode),
        LEVEL_ONE,
    )
    for mode in ("unit", "variable")
    for ratio in (0.01, 0.1)
}
SKIPPING = {
    f"{title}, skip above {factor}": (
        _ours(ClipAdam, clip_level=level, clip_mode="global", skip_above=factor),
        peer,
    )
    for title, level, peer in (("level 1", 1, LEVEL_ONE), ("auto", "auto", "ClipAdam"))
    for factor in (3, 10)
}
# The contenders of each table, its tasks, and the runs that it compares.
TABLES = [
    (AUTO, TASKS, report.by_schedule),
    (AUTO, TASKS, report.untuned),
    (OTHERS, TASKS, report.tuned),
    (SMALL_STATE, NETWORKS, report.tuned),
    (FACTORED, NETWORKS | HELD_OUT, report.tuned),
    (FACTORED, NETWORKS | HELD_OUT, report.untuned),
    (RELATIVE, NETWORKS, report.tuned),
    (SKIPPING, NETWORKS | BAD_BATCHES, report.tuned),
]


def contenders(task: str) -> dict[str, Contender]:
    groups = [group for group, tasks, _ in TABLES if task in tasks]
    return BASELINES | {name: pair[0] for g in groups for name, pair in g.items()}


def _peers(group: dict[str, tuple[Contender, str]]) -> dict[str, str]:
    return {name: peer for name, (_, peer) in group.items()}


def measure(name: str, out: Path) -> dict[str, np.ndarray]:
    """Return each contender's losses on a task, by schedule, rate and seed."""
    task, trainer, losses = TASKS[name](), None, {}
    for label, contender in contenders(name).items():
        path = out / f"{name} - {label}.npy"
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
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        each = pool.map(partial(measure, out=arguments.out), TASKS)
        losses = dict(zip(TASKS, each, strict=True))
    for group, tasks, view in TABLES:
        print(
            view.__doc__, report.table(losses, tasks, _peers(group), view), sep="\n\n"
        )
        print()
    if arguments.chart:
        peers = {"ClipAdam": LEVEL_ONE} | _peers(OTHERS)
        report.chart(losses, peers).savefig(arguments.chart, dpi=110)


if __name__ == "__main__":
    main()
