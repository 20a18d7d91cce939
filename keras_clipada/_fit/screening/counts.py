"""How many rows and steps `ClipRows` has touched, and why."""

from typing import Any, NamedTuple


class Counts(NamedTuple):
    """Numbers of rows. `faults.py` describes the reasons that are not given here.

    Attributes:
        wild: Left out, because their features make activations or the loss wild.
        stranded: Good, but in a batch of which one replica had no good row.
        spared: Wild, and kept whole because they may be signal.
        targets_missing: Targets, and not rows, that were NaN and counted for nothing.
    """

    rows: Any = 0
    bad_data: Any = 0
    bad_label: Any = 0
    bad_result: Any = 0
    unexplained: Any = 0
    wild: Any = 0
    stranded: Any = 0
    clipped: Any = 0
    spared: Any = 0
    unjudged: Any = 0
    targets_missing: Any = 0

    @property
    def faulty(self) -> Any:
        return self.bad_data + self.bad_label + self.bad_result + self.unexplained

    @property
    def failed(self) -> Any:
        """The rows that were not finite in the probe, whether left out or not."""
        return self.faulty + self.unjudged

    @property
    def left_out(self) -> Any:
        return self.faulty + self.wild + self.stranded


class StepCounts(NamedTuple):
    """Numbers of steps.

    Attributes:
        mended: Those in which an entry of a gradient was dropped.
        emptied: Those in which all the gradient that entered a layer was dropped.
        skipped: Those that the optimizer skipped for a NaN or an overflow.
    """

    steps: Any = 0
    mended: Any = 0
    emptied: Any = 0
    skipped: Any = 0
