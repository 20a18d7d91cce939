"""The monitor's history of single steps, and the search for spikes in it."""

import math
import warnings
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_clipada._step.snapshot import Snapshot

_NEIGHBOURS = 10
# The type of each column, as a code that NumPy and `array` share: 22 bytes a row.
_CODES = {
    "step": "q",
    "norm": "f",
    "level": "f",
    "clipped": "B",
    "skipped": "B",
    "variable": "i",
}


class Row(NamedTuple):
    step: int
    norm: float
    level: float
    clipped: bool
    skipped: bool
    variable: str


class LocalSpike(NamedTuple):
    """A step whose norm is `ratio` times that of its neighbours."""

    step: int
    norm: float
    ratio: float
    variable: str


def row_between(then: Snapshot, now: Snapshot, names: Sequence[str]) -> Row | None:
    """Describe the worst update since `then`, or return None if there was none."""
    was_applied = now.updates > then.updates
    was_skipped = now.skipped_steps > then.skipped_steps
    if not (was_applied or was_skipped):
        return None
    peak = now.peak
    has_peak = peak.step >= then.batches
    has_size = has_peak and peak.norm > 0
    if was_skipped and (now.skip_stamp != then.skip_stamp or not has_size):
        step, norm, clipped = now.stamped_step, math.nan, False
    else:
        # There is no peak where `skip_nonfinite=False` has let a NaN through.
        step = peak.step if has_peak else now.batches - 1
        norm = peak.norm if has_peak else now.grad_norm
        clipped = not was_skipped and now.clipped_steps > then.clipped_steps
    variable = names[peak.position] if has_peak and peak.step == step else ""
    return Row(step, norm, now.level, clipped, was_skipped, variable)


class Trace:
    """Rows, stored by column. Each variable's name is stored once."""

    def __init__(self) -> None:
        self._columns: dict[str, array] = {k: array(code) for k, code in _CODES.items()}
        self._names: dict[str, int] = {}

    def append(self, row: Row) -> None:
        number = self._names.setdefault(row.variable, len(self._names))
        for column, value in zip(
            self._columns.values(), (*row[:-1], number), strict=True
        ):
            column.append(value)

    def columns(self) -> dict[str, np.ndarray]:
        columns = {name: np.array(column) for name, column in self._columns.items()}
        return columns | {
            "clipped": columns["clipped"].astype(bool),
            "skipped": columns["skipped"].astype(bool),
            "variable": np.array(list(self._names), object)[columns["variable"]],
        }


class VariableTrace:
    """The norms of these variables, at the steps when they were read."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names = names
        self._steps, self._norms = array("q"), array("f")

    def append(self, step: int, norms: np.ndarray) -> None:
        self._steps.append(step)
        self._norms.frombytes(norms.tobytes())

    def table(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps, and a row of norms for each."""
        shape = len(self._steps), len(self.names)
        return np.array(self._steps), np.array(self._norms).reshape(shape)


def local_spikes(trace: dict[str, np.ndarray], top: int) -> list[LocalSpike]:
    """Return the finite norms that are the most times their neighbours'."""
    (rows,) = np.nonzero(np.isfinite(trace["norm"]))
    norms = trace["norm"][rows].astype("float64")
    if len(norms) < 2:
        return []
    padded = np.pad(norms, _NEIGHBOURS, constant_values=math.nan)
    # The windows at both ends are empty, and a neighbour's norm can be 0.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        medians = np.nanmedian(sliding_window_view(padded, _NEIGHBOURS), axis=1)
        # Against the higher side, a lasting rise or fall is no spike.
        ratios = norms / np.fmax(medians[: len(norms)], medians[_NEIGHBOURS + 1 :])
    return [
        LocalSpike(
            int(trace["step"][rows[i]]),
            float(norms[i]),
            float(ratios[i]),
            trace["variable"][rows[i]],
        )
        for i in np.argsort(-ratios, kind="stable")[:top]
        if ratios[i] > 1
    ]
