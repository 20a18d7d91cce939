"""Check and time the optimizers on the device that Keras finds: `make test-device`.

It needs Keras, one backend and pytest. `KERAS_BACKEND` picks the backend. The result is
one table. Each check and each measurement has a process of its own, one after another:
a process can hold all of a GPU's memory, and a TPU serves only one.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

_FIRST_CASES = "not repeat"
# Each check's tests, with pytest's filters by mark and by name.
CHECKS = {
    "the paper's rule": (
        "tests/step/test_contract.py::test_follows_the_paper",
        "",
        "global-global or ClipAdam-",
    ),
    "the guards": ("tests/step/test_guards.py", _FIRST_CASES, ""),
    '`"auto"`': ("tests/clipping/test_auto.py", _FIRST_CASES, "transcription"),
    "factored state": ("tests/step/test_factored.py", _FIRST_CASES, "reference"),
    "`rate_cap`": ("tests/step/test_rate_cap.py", _FIRST_CASES, "transcription"),
    "`ClipRows`": (
        "tests/fit/screening/test_rows.py",
        _FIRST_CASES,
        "no_trace or see_no_nan or wild_target or changes_nothing",
    ),
}
# The first is the peer of the others. `device_parts.py` says what they are.
FITS = ["Keras Adam", "ClipAdam", "ClipAdam and ClipRows", "ClipAdam, factored"]


def _run(*arguments: str) -> tuple[bool, str]:
    """Return whether a module ran without an error, and its last line."""
    process = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=Path(__file__).parents[2],
        # With a pool of its own, JAX would report that as its peak.
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        print(process.stdout, process.stderr, file=sys.stderr)
    return not process.returncode, process.stdout.strip().rpartition("\n")[2]


def check(tests: str, marks: str, names: str) -> tuple[bool, str]:
    """Return whether the tests pass, and pytest's summary."""
    # The cases named "gpu" only imitate one.
    names = f"not gpu and ({names})" if names else "not gpu"
    options = "-q", "-p", "no:cacheprovider", "--tb=short", "--color=no"
    return _run("pytest", *options, "-m", marks, "-k", names, tests)


def measure(part: str, *arguments: str) -> Any:
    """Return the result of a function in `device_parts.py`, or None if it fails."""
    has_run, line = _run("benchmarks.speed.device_parts", part, *arguments)
    return json.loads(line) if has_run else None


def _print_row(title: str, result: str, memory: str = "") -> None:
    print(f"| {title} | {result} | {memory} |", flush=True)


def _beside(value: float, peer: float | None, unit: str) -> str:
    text = f"{value:,.{1 if value < 100 else 0}f} {unit}"
    return f"{text} ({value / peer:.2f})" if peer else text


def report_checks() -> bool:
    outcomes = []
    for title, selection in CHECKS.items():
        has_passed, summary = check(*selection)
        outcomes.append(has_passed)
        _print_row(f"Tests of {title}", summary)
    return all(outcomes)


def report_steps(model: str) -> bool:
    if (times := measure("steps", model)) is None:
        _print_row("The optimizer's step", "failed")
        return False
    for name, ms in times.items():
        _print_row(f"Step of {name}", _beside(ms, times["Keras Adam, global"], "ms"))
    return True


def report_fits(model: str, batch_size: int) -> bool:
    results = {}
    for name in FITS:
        results[name] = measure("fit", name, model, str(batch_size))
        cells = ["failed"]
        if results[name] is not None:
            peer = results[FITS[0]] or (None, None)
            cells = list(map(_beside, results[name], peer, ("ms", "MB")))
        _print_row(f"`fit` with {name}", *cells)
    return None not in results.values()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", choices=["bert", "albert", "tiny"], default="bert")
    parser.add_argument("--batch-size", type=int, default=16)
    args = parser.parse_args()
    if (setting := measure("setting")) is None:
        sys.exit("Keras did not start. Set KERAS_BACKEND to an installed backend.")
    # Where it is not set, the tests would choose another backend than Keras does.
    os.environ["KERAS_BACKEND"], title = setting
    print(f"| {title} | Result | Peak memory |\n|---|---|---|", flush=True)
    outcomes = [
        report_checks(),
        report_steps(args.shapes),
        report_fits(args.shapes, args.batch_size),
    ]
    print("\nIn brackets: the ratio to Keras' `Adam(global_clipnorm=1)`.")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
