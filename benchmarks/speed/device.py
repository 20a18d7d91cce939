"""Check and time the optimizers on the device that Keras finds: `make test-device`.

It needs Keras, one backend and pytest. `KERAS_BACKEND` picks the backend.
"""

import argparse
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import keras
import numpy as np

from benchmarks.speed.cases import BACKEND, CONTENDERS, SHAPES
from benchmarks.speed.parts import interleaved, steps_on

CHECKS = {
    "the paper's rule": "tests/step/test_contract.py",
    "the guards": "tests/step/test_guards.py",
    '"auto"': "tests/clipping/test_auto.py::test_our_classes_follow_the_transcription",
}
OURS = ["ClipAdam", "ClipRAdaGradD"]


def check(tests: str) -> tuple[bool, str]:
    """Return whether the tests pass, and pytest's last line."""
    # The cases named "gpu" only imitate one.
    options = ["-q", "-p", "no:cacheprovider", "--tb=short", "-k", "not gpu"]
    process = subprocess.run(
        [sys.executable, "-m", "pytest", *options, tests],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"KERAS_BACKEND": BACKEND},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if process.returncode:
        print(process.stdout, file=sys.stderr)
    return process.returncode == 0, process.stdout.splitlines()[-1]


def device_name() -> str:
    device = keras.Variable(0.0).value.device
    if BACKEND == "jax":
        return device.device_kind
    if BACKEND == "torch" and device.type == "cuda":
        import torch

        return torch.cuda.get_device_name(device)
    return str(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", choices=SHAPES, default="bert")
    shapes = parser.parse_args().shapes

    # The tests come first: once this process has used a GPU, it can hold all memory.
    print("| Check | Result |\n|---|---|")
    outcomes = []
    for title, tests in CHECKS.items():
        has_passed, summary = check(tests)
        outcomes.append(has_passed)
        print(f"| {title} | {summary} |", flush=True)

    peers = [name for name in CONTENDERS if "Adam" in name and "Clip" not in name]
    times = interleaved(steps_on(shapes, [*OURS, *peers]), 10)
    medians = {name: np.median(each) for name, each in times.items()}
    speedups = " | ".join(f"Speed-up of {name}" for name in OURS)
    print(f"\n| Step on {shapes} shapes | ms | {speedups} |\n|---|---|---|---|")
    for name, ms in medians.items():
        ratios = (f"{ms / medians[own]:.2f}" if name in peers else "" for own in OURS)
        print(f"| {name} | {ms:,.2f} | {' | '.join(ratios)} |")
    software = (
        f"Keras {keras.__version__}, {BACKEND} {import_module(BACKEND).__version__}"
    )
    print(f"\nOn {device_name()}, with {software}.")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
