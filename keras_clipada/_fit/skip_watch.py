"""Warns early in `fit` if the optimizer skips most of its updates."""

import warnings
from typing import Any

from keras_clipada._backends.protocols.fit import Recorded
from keras_clipada._fit.causes.replay import Replay, batches_of
from keras_clipada._fit.dispatcher import StepDispatcher
from keras_clipada._keras import model_link
from keras_clipada._saving.variables import Counters
from keras_clipada._step.skip_warning import SkipWarning

# Each look waits for the device. So the gap between two, in batches, doubles.
_FIRST_GAP, _LONGEST_GAP = 4, 1024
# So many more calls are searched for the cause.
_MOST_CALLS = 3


class SkipWatch(model_link.OptimizerCallback):
    """Looks at the counts now and then, and after the first epoch. It warns once."""

    def __init__(
        self, owner: str, counters: Counters, closing: SkipWarning, skips_spikes: bool
    ) -> None:
        super().__init__()
        self._owner, self._counters, self._closing = owner, counters, closing
        self._skips_spikes = skips_spikes
        self._is_done = True

    def on_train_begin(self, logs: Any = None) -> None:
        # A loop of the user's may keep the optimizer's state to itself.
        if not getattr(self._model, "train_function", None):
            return
        self._closing.are_rows_screened = self.are_rows_screened
        self._counts = self._fetch()
        self._gap = self._batches_to_look = _FIRST_GAP
        # `ClipRows` names the cause itself.
        self._news, self._calls_left = "", 0 if self.are_rows_screened else _MOST_CALLS
        self._recorded: Recorded = []
        self._is_first_epoch, self._is_done = True, False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._is_done:
            return
        if self._batches_to_look <= 0:
            self._look()
        self._batches_to_look -= self._model.steps_per_execution
        if self._news and not self._warn(is_last_chance=not self._calls_left):
            self._calls_left -= 1
            dispatcher = StepDispatcher.of(self._model, "train")
            self._recorded = dispatcher.record_next_call(insists=True)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._is_done:
            return
        # If `fit` ends here, its closing warning has the count.
        if self._is_first_epoch and epoch + 1 < (self.params or {}).get("epochs", 0):
            self._look()
        self._is_first_epoch = False
        if self._news:
            self._warn(is_last_chance=True)

    def _fetch(self) -> tuple[int, int]:
        _ = self.model  # On JAX, this copies the state into the variables.
        kept = self._counters
        return int(kept.skipped_steps.numpy()), int(kept.updates.numpy())

    def _look(self) -> None:
        self._gap = self._batches_to_look = min(2 * self._gap, _LONGEST_GAP)
        now = self._fetch()
        skipped, applied = now[0] - self._counts[0], now[1] - self._counts[1]
        if skipped + applied < 2:
            return
        self._counts = now
        if skipped > applied:
            spike = "a norm over `skip_above` levels or " * self._skips_spikes
            self._news = (
                f"{self._owner} has skipped {skipped} of its last {skipped + applied} "
                f"updates, for {spike}a gradient that is not finite. The model is "
                "hardly learning."
            )

    def _warn(self, is_last_chance: bool) -> bool:
        """Warn if the recorded batches show a cause, and say whether it has warned."""
        replay = Replay(self.model, is_screened=False, trains=True)
        causes = replay.causes(batches_of(self._recorded), as_in_step=True)
        self._recorded = []
        self._is_done = bool(causes) or is_last_chance
        if self._is_done:
            advice = [cause.text for cause in causes]
            if not (advice or self.are_rows_screened):
                advice = ["The callback `ClipRows()` can name the cause."]
            warnings.warn(" ".join([self._news, *advice]), RuntimeWarning, stacklevel=2)
        return self._is_done
