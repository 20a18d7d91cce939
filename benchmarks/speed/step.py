"""The cost of an optimizer step beside its peers.

    python -m benchmarks.speed.step

Contenders take turns in one process, on a GPU if the backend finds one. Each figure is
a median, with its quartiles. Run it while nothing else does.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

BACKENDS = ["tensorflow", "jax", "torch"]
_PAIRS = ["ClipAdam", "Keras Adam", "ClipRAdaGradD", "Keras Adagrad"]
# A title, and the arguments of each process.
PARTS = {
    "albert": ("ALBERT's shapes, ms", [[]]),
    "large": ("BERT's shapes, ms", [[]]),
    "wrapped": (
        "`Clipped` beside `global_clipnorm`, ms",
        [["Adam"], ["Lion"], ["Lion", "bert"], ["Lamb"], ["Nesterov SGD"]],
    ),
    "options": (
        "An option's time over the plain step's, on ALBERT's shapes",
        [["ClipAdam"], ["ClipRAdaGradD"]],
    ),
    "bert": ("BERT's shapes beside ALBERT's, ms", [[]]),
    "many": ("1,000 small variables, ms", [[]]),
    "compiling": (
        "The first step on this many small variables, s",
        [[name, count] for count in ("300", "1000") for name in _PAIRS] * 3,
    ),
    "memory": ("Peak memory on BERT's shapes, MB", [[name] for name in _PAIRS]),
    "sparse": ("256 sparse rows, ms", [[]]),
    "fit": ("`model.fit`, ms", [["small"], ["albert"]]),
}
_PASSES = {
    "ClipAdam": 8,
    "ClipRAdaGradD": 4,
    "ClipRAdaGradD, factored": 4,
    "ClipAdam, factored": 4,
}

Results = dict[str, dict[str, list[float]]]


def measure(part: str, backend: str) -> dict[str, list[float]]:
    results = defaultdict(list)
    for arguments in PARTS[part][1]:
        process = subprocess.run(
            [sys.executable, "-m", "benchmarks.speed.parts", part, *arguments],
            env=os.environ | {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"},
            stdout=subprocess.PIPE,
            check=True,
        )
        for name, values in json.loads(process.stdout.splitlines()[-1]).items():
            results[name] += values
    return results


def with_limits(times: dict[str, list[float]]) -> dict[str, list[float]]:
    """Add the time of the fewest passes over memory that each step could take."""
    return times | {
        f"limit of {name}": [t * passes / 3 for t in times["x -= a * g"]]
        for name, passes in _PASSES.items()
    }


def _cell(values: list[float] | None) -> str:
    if values is None:
        return ""
    low, median, high = (
        f"{x:.3g}" if x < 1000 else f"{x:,.0f}"
        for x in np.percentile(values, [25, 50, 75])
    )
    return median if len(values) == 1 else f"{median} ({low} to {high})"


def print_table(title: str, results: Results) -> None:
    print(
        f"\n| {title} | {' | '.join(results)} |\n" + "|---" * (len(results) + 1) + "|"
    )
    for name in dict.fromkeys(name for each in results.values() for name in each):
        cells = (_cell(each.get(name)) for each in results.values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def draw_chart(results: Results, path: Path) -> None:
    figure = Figure(figsize=(7.5, 2.3 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False)[:, 0]
    for ax, (backend, times) in zip(panels, results.items(), strict=True):
        names = [
            n for n in times if "Ada" in n and "auto" not in n and "limit" not in n
        ]
        names.sort(key=lambda name: "Adam" not in name)
        low, median, high = np.percentile([times[n] for n in names], [25, 50, 75], 1)
        colors = ["C0" if name.startswith("Clip") else "0.7" for name in names]
        bars = ax.barh(names, median, xerr=[median - low, high - median], color=colors)
        ax.bar_label(bars, fmt="%.1f", padding=3)
        for name in _PASSES:
            limit = np.median(times[f"limit of {name}"])
            ax.plot(limit, names.index(name), "|", color="C1", ms=12, mew=3)
        ax.invert_yaxis()
        ax.margins(x=0.1)
        ax.set_title(backend, loc="left")
    panels[-1].set_xlabel("ms a step on ALBERT's shapes (orange: the memory limit)")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--chart", type=Path, metavar="PNG", help="of the albert part")
    args = parser.parse_args()
    for part in args.parts:
        results = {backend: measure(part, backend) for backend in args.backends}
        if part in ("albert", "large"):
            results = {backend: with_limits(t) for backend, t in results.items()}
        if part == "albert" and args.chart:
            draw_chart(results, args.chart)
        print_table(PARTS[part][0], results)


if __name__ == "__main__":
    main()
