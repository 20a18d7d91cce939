"""Work that the training loop leaves behind, to be done later and in order."""

import collections
import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")

# One for all, so that a callback can still be copied and pickled.
_LOCK = threading.RLock()
_LONGEST_DELAY = 0.1


class JobQueue(Generic[Result]):
    """Jobs, one for each execution of the train function, that are run in order.

    A job is added under its first batch's number, and asked for by its last batch's.
    Keras can end several executions at once in its threads, and a later one first.
    """

    def __init__(self) -> None:
        self._jobs = collections.deque[tuple[int, Callable[[], Result]]]()
        self._results: dict[int, Result] = {}
        self._due = 0.0
        self.has_had_jobs = False

    def add(self, first_batch: int, job: Callable[[], Result]) -> None:
        self._jobs.append((first_batch, job))
        self.has_had_jobs = True

    def result(self, last_batch: int) -> Result | None:
        """Do the jobs up to this batch's, and return its result if it had a job."""
        with _LOCK:
            self.catch_up(last_batch)
            for number in reversed(self._results):
                if number <= last_batch:
                    return self._results.pop(number)
            return None

    def run_soon(self, last_batch: int) -> None:
        """Run the jobs up to this batch soon, together, and drop their results."""
        if (now := time.monotonic()) >= self._due:
            self._due = now + _LONGEST_DELAY
            with _LOCK:
                self.catch_up(last_batch)
                self._results.clear()

    def catch_up(self, last_batch: float = math.inf) -> None:
        with _LOCK:
            while self._jobs and self._jobs[0][0] <= last_batch:
                number, job = self._jobs.popleft()
                self._results[number] = job()
