"""Has the cause of each kind of failure found, as soon as `ClipRows` meets one.

A step's counts are read while the next step runs, so the device is never left idle.
Until then, its batch is kept.
"""

from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_clipada._backends.protocols.fit import Recorded
from keras_clipada._fit.causes.cause import Cause
from keras_clipada._fit.causes.replay import Replay, batches_of
from keras_clipada._fit.dispatcher import StepDispatcher
from keras_clipada._fit.screening.counts import Counts, StepCounts
from keras_clipada._fit.screening.ledger import decoded
from keras_clipada._fit.screening.screen import RowScreen
from keras_clipada._types import Tensor

_IN_PROBE = ("bad_data", "bad_label", "bad_result", "unexplained")
_IN_STEP = ("unjudged", "mended", "skipped")
# A kind of failure whose cause stays hidden is searched in these of its calls only.
_ATTEMPTS = frozenset(4**power for power in range(16))


class _Sound(NamedTuple):
    """The first data on which the model worked, and the share that failed even then."""

    recorded: Recorded
    failing_share: float


class CauseWatch:
    """Follows the calls of one phase of one `fit` or `evaluate`.

    Args:
        synced_model: Returns the model, with its present state in its variables.

    Attributes:
        causes: By the field of `Counts` or `StepCounts` that they explain.
    """

    def __init__(
        self,
        trains: bool,
        synced_model: Callable[[], keras.Model],
        tell: Callable[[Cause], None],
    ) -> None:
        self._trains = trains
        self._synced_model, self._tell = synced_model, tell
        self.causes: dict[str, list[Cause]] = {}
        self._failures = Counter[str]()
        self._sound: _Sound | None = None
        self._insists = False
        self._recorded: Recorded | None = None
        self._unread = deque[tuple[Recorded, Tensor]]()
        self._counts = Counts(), StepCounts()

    def before_call(self, dispatcher: StepDispatcher, screen: RowScreen) -> None:
        self._read(leave=1)
        self._screen = screen
        self._recorded = dispatcher.record_next_call(self._insists)

    def end_pass(self) -> tuple[Counts, StepCounts]:
        """Return the counts of a pass over the data. The next starts from 0."""
        self._read(leave=0)
        counts, self._counts = self._counts, (Counts(), StepCounts())
        return counts

    def _read(self, leave: int) -> None:
        if self._recorded is not None:
            self._unread.append((self._recorded, self._screen.ledger.reading()))
            self._recorded = None
        while len(self._unread) > leave:
            recorded, reading = self._unread.popleft()
            before, self._counts = self._counts, decoded(reading)
            self._follow(recorded, *before)

    def _follow(self, recorded: Recorded, rows: Counts, steps: StepCounts) -> None:
        """Look at one call, given the counts from before it."""
        now, steps_now = self._counts
        if self._sound is None:
            failing, total = now.failed - rows.failed, now.rows - rows.rows
            self._sound = _Sound(recorded, failing / total) if failing < total else None
        if now.failed == rows.failed and steps_now[1:] == steps[1:]:
            return
        before, after = (
            rows._asdict() | steps._asdict(),
            now._asdict() | steps_now._asdict(),
        )
        kinds = [
            k
            for k in _IN_PROBE + _IN_STEP
            if after[k] > before[k] and k not in self.causes
        ]
        if not kinds:
            return
        if recorded:
            self._failures.update(kinds)
        due = [k for k in kinds if self._failures[k] + (not recorded) in _ATTEMPTS]
        self._insists = bool(due) and not recorded
        if recorded and due:
            self._search(list(batches_of(recorded)), due, now.bad_data - rows.bad_data)

    def _search(self, batches: list[Any], kinds: list[str], bad_data: int) -> None:
        replay = Replay(self._synced_model(), is_screened=True, trains=self._trains)
        found = []
        if kinds == ["bad_data"]:
            found = replay.causes_in_data(batches, bad_data)
        # A failure in the probe alone is no failure of the run.
        if not found and not (kinds == ["unjudged"] and self._screen.is_rough):
            as_in_step = set(kinds).isdisjoint(_IN_PROBE)
            backward = "mended" in kinds or "skipped" in kinds
            found = replay.causes(batches, as_in_step, backward)
        if "skipped" in kinds:
            self._screen.mending.is_on = True
        if self._trains and any(self._shows_divergence(replay, each) for each in found):
            found = [_as_divergence(found[0])]
        if found:
            self.causes.update(dict.fromkeys(kinds, found))
        for each in found:
            self._tell(each)

    def _shows_divergence(self, replay: Replay, found: Cause) -> bool:
        if self._sound is None or not found.is_overflow:
            return False
        if not self._sound.recorded:
            return found.rows is None or bool(found.rows.all())
        shares = list(map(replay.failing_share, batches_of(self._sound.recorded[:1])))
        # Most of the rows that were sound must fail now.
        return bool(np.mean(shares) > (1 + self._sound.failing_share) / 2)


def _as_divergence(found: Cause) -> Cause:
    text = (
        "The model has diverged: rows that gave finite results no longer do. Start "
        "again with a lower learning rate, or cap it with `rate_cap`. The overflow "
        f"shows first in {found.subject}."
    )
    return Cause("divergence", text)
