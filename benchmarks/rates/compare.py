"""The loss against the rate, with `rate_cap` and without.

    python -m benchmarks.rates.compare --chart rates.png

It needs `pip install ".[benchmarks]"`, and runs on JAX. Results are kept in `--out` as
they come, so a run that was stopped goes on from there. Empty that folder to measure
again.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"
# Two tasks run side by side, on one thread each.
os.environ["PJRT_NPROC"] = "1"

import keras

from benchmarks.networks.held_out import HELD_OUT
from benchmarks.networks.runs import Contender, Trainer
from benchmarks.networks.tasks import NETWORKS
from benchmarks.rates import report
from benchmarks.rates.growing import GROWING
from benchmarks.rates.large import LARGE, LargeTrainer
from benchmarks.rates.report import Curves
from benchmarks.rates.sweep import Sweep
from keras_clipada import ClipAdam, ClipRAdaGradD, ClipSGD

_LONG = {"digits, 8,000 steps": lambda: NETWORKS["digits"]()._replace(steps=8000)}
TASKS = NETWORKS | HELD_OUT | GROWING | _LONG | LARGE
# The constants of the cap were chosen on these.
TUNED_ON = [
    *("digits", "transformer text", "unstable recurrent", "doctor visits", "LoRA"),
    *("rare tokens", "prices in raw units", "learned scalar", "change of task"),
    *("linear, weights of 3,000", "wide linear, weights of 100"),
]


def _pair(name: str, cls: Any, pace: float, **options: Any) -> dict[str, Contender]:
    make = partial(cls, clip_level="auto", **options)
    capped = partial(make, rate_cap="auto")
    return {
        name: Contender(make, pace=pace),
        f"{name}, capped": Contender(capped, pace=pace),
    }


CONTENDERS = {
    "Adam": Contender(partial(keras.optimizers.Adam, global_clipnorm=1)),
    "Lamb": Contender(keras.optimizers.Lamb, pace=10),
    "Adafactor": Contender(keras.optimizers.Adafactor, pace=10),
    **_pair("ClipAdam", ClipAdam, 1),
    **_pair("factored Adam", ClipAdam, 1, accumulator_mode="factored", beta_1=0),
    **_pair("ClipSGD", ClipSGD, 30),
    **_pair("ClipRAdaGradD", ClipRAdaGradD, 30),
    **_pair("factored AdaGrad", ClipRAdaGradD, 30, accumulator_mode="factored"),
}


def measure(name: str, out: Path) -> Curves:
    """Return a task's curves. Those of our Adam count from Keras' Adam's best rate."""

    @cache
    def trainer(seeds: int) -> Any:
        cls = LargeTrainer if name in LARGE else Trainer
        return cls(TASKS[name]()._replace(seeds=seeds))

    def sweep(schedule: str, seeds: int) -> Sweep:
        decays, folder = schedule == "decaying", out / name / schedule
        return Sweep(partial(trainer, seeds), CONTENDERS, decays, folder)

    seeds, fewer = (3, 1) if name in LARGE or name in _LONG else (6, 6)
    main, peers = sweep("decaying", seeds), sweep("decaying", fewer)
    constant, best = sweep("constant", fewer), main.best("Adam")
    curves = {
        "Adam": main.curve("Adam", best, (-1, 0, 1, 2, 4)),
        "ClipAdam": main.curve("ClipAdam", best, (-2, -1, 0)),
        "ClipAdam, capped": main.curve("ClipAdam, capped", best, range(-2, 5)),
    }
    for peer in ("Lamb", "Adafactor"):
        curves[peer] = peers.curve(peer, peers.best(peer), (-1, 0, 1, 2, 4))
    best = constant.best("Adam")
    for each in ("Adam", "ClipAdam, capped"):
        curves[f"{each}, constant"] = constant.curve(each, best, (0, 2, 4))
    if name in NETWORKS and name not in TUNED_ON:
        for family in report.FAMILIES:
            best, capped = main.best(family), f"{family}, capped"
            curves[family] = main.curve(family, best, (0, 4))
            curves[capped] = main.curve(capped, best, (0, 2, 4))
    return curves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/rates"))
    parser.add_argument("--chart", type=Path, help="where to save a chart")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        each = pool.map(partial(measure, out=arguments.out), TASKS)
        results = dict(zip(TASKS, each, strict=True))
    print(*report.tables(results, TUNED_ON), sep="\n\n")
    if arguments.chart:
        chart = report.chart({name: results[name] for name in LARGE})
        chart.savefig(arguments.chart, dpi=110)


if __name__ == "__main__":
    main()
