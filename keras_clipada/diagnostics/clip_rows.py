"""A callback that keeps bad rows out of each batch."""

import math
import warnings
from typing import Any

import keras
import numpy as np

from keras_clipada import _checks
from keras_clipada._fit.causes.cause import Cause
from keras_clipada._fit.causes.in_weights import in_weights
from keras_clipada._fit.causes.watch import CauseWatch
from keras_clipada._fit.dispatcher import StepDispatcher
from keras_clipada._fit.screening.counts import Counts, StepCounts
from keras_clipada._fit.screening.screen import RowScreen
from keras_clipada._keras import model_internals, model_link
from keras_clipada._keras.model_link import Phase
from keras_clipada.diagnostics import _row_messages as messages
from keras_clipada.optimizers.base import find_ours, statistics_of


class ClipRows(model_link.LinkedCallback):
    """Keeps bad rows out of each batch, so that dirty data trains like clean data.

    Before each step, one more forward pass looks at each row:

    - If its activations or its loss are not finite, or its label is not one of the
      classes, it is left out.
    - If a feature is out of place in its column, and the row's activations or its loss
      are wild, it is left out.
    - If its target is out of place and its loss is wild, it is clipped: it gets a
      weight that bounds its loss and its pull.

    A target that is NaN costs only its own term of the loss. In the backward pass, the
    entries of a gradient that are not finite are dropped. The first time that something
    is not finite, it prints the cause: the column, variable, layer or loss.

    Once wild rows prove to be real events, whose features and targets go together, they
    are kept. Where it cannot judge, it does what Keras does, and warns once.

    A row that is left out reaches no gradient, no layer's state and no logged number.
    In validation, only rows that are not finite are left out. Each epoch's logs get
    `rows_left_out`, `rows_clipped`, `targets_missing`, `gradients_mended` and
    `val_rows_left_out`, and a summary is printed at the end. It works with any
    optimizer.

    Args:
        factor: How far beyond the rest of its batch a row must lie to be wild. Its
            activations must be this many times the usual, or its loss the square of
            that, as a squared error would be.

    Examples:
        >>> import keras, numpy as np
        >>> from keras_clipada import ClipRows
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.compile("adam", "mse")
        >>> x, y = np.ones((100, 2)), np.ones(100)
        >>> x[7, 0], x[40, 1] = np.nan, -999
        >>> callbacks = [ClipRows()]
        >>> run = model.fit(x, y, 50, verbose=0, callbacks=callbacks)
        ClipRows: The input has NaN in column 0, in 1 of a batch's 50 rows. ...
        ClipRows left out 2 of 100 training rows (2%): 1 with a NaN ...
        >>> run.history["rows_left_out"]
        [2]
    """

    _screens_rows = True

    def __init__(self, factor: float = 20.0) -> None:
        super().__init__()
        self.factor = _checks.number("factor", factor, "(1, 1e18]")

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        # On JAX, each reading of `self.model` would copy the state into its variables.
        self._screened = model
        self._is_fitting = False
        self._validation: Counts | None = None
        self._totals = {"train": Counts(), "test": Counts()}
        self._mended = 0
        self._watches: dict[Phase, CauseWatch] = {}
        self._has_warned: set[str] = set()
        self._has_told: set[str] = set()
        self._unwatched: set[Phase] = set()

    def on_train_begin(self, logs: Any = None) -> None:
        self._is_fitting, self._watches = True, {}
        self._screen("train").ledger.forget()
        if cause := in_weights(model_internals.layers(self.model)):
            self._has_told.add(cause.subject)
            self._warn_once("model", messages.before_training(cause))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._screen("train").ledger.reset_counts()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._screen_next_batch("train")

    def on_test_begin(self, logs: Any = None) -> None:
        self._screen("test").ledger.forget()

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._screen_next_batch("test")

    def on_test_end(self, logs: Any = None) -> None:
        self._validation = counts = self._watch("test").end_pass()[0]
        if self._is_fitting:
            return
        if counts.rows and counts.left_out == counts.rows:
            # `evaluate` would return a loss of 0, and takes no changes from a callback.
            raise ValueError(
                messages.nothing_to_evaluate(counts, self._watch("test").causes)
            )
        self._close("test", counts, logs or {})
        self._summarize("test")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs = {} if logs is None else logs
        counts, steps = self._watch("train").end_pass()
        counts = self._close("train", counts, logs)
        logs.update(
            rows_left_out=counts.left_out,
            rows_clipped=counts.clipped,
            targets_missing=counts.targets_missing,
            gradients_mended=self._count_mended(steps),
        )
        if self._validation is not None:
            counts = self._close("test", self._validation, logs, "val_")
            logs["val_rows_left_out"], self._validation = counts.left_out, None

    def on_train_end(self, logs: Any = None) -> None:
        self._summarize("train", "test")
        self._watches = {}  # They hold a batch.

    def _screen(self, phase: Phase) -> RowScreen:
        model, factor = self._screened, self.factor if phase == "train" else None

        def make() -> RowScreen:
            ours = find_ours(model.optimizer) if phase == "train" else None
            return RowScreen(model, factor, statistics_of(ours).skips if ours else None)

        return StepDispatcher.of(model, phase).cached(factor, make)

    def _watch(self, phase: Phase) -> CauseWatch:
        if phase not in self._watches:
            trains = phase == "train"
            self._watches[phase] = CauseWatch(trains, lambda: self.model, self._tell)
        return self._watches[phase]

    def _screen_next_batch(self, phase: Phase) -> None:
        if phase in self._unwatched:
            return
        model, screen = self._screened, self._screen(phase)
        self._name_blind_spots(screen)
        if not model_internals.has_call(model):
            return self._stand_aside(phase, messages.NO_CALL)
        if phase == "test" and model_link.has_own_function(model, phase):
            return self._stand_aside(phase, messages.own_function(phase))
        dispatcher = StepDispatcher.of(model, phase)
        try:
            dispatcher.wrap_next_call(screen=screen)
        except model_link.OwnFunctionError:
            return self._stand_aside(phase, messages.own_function(phase))
        self._watch(phase).before_call(dispatcher, screen)

    def _stand_aside(self, phase: Phase, subject: str) -> None:
        self._unwatched.add(phase)
        self._say_unwatched(subject)

    def _close(
        self, phase: Phase, counts: Counts, logs: dict[str, Any], prefix: str = ""
    ) -> Counts:
        """End one pass over the data. Return its counts, less the model's faults."""
        self._name_blind_spots(self._screen(phase))
        has_no_rows = counts.rows > 0 and counts.left_out == counts.rows
        if has_no_rows:
            # A mean over no rows reads 0, which would pass for the best loss so far.
            names = [prefix + name for name in self.model.get_metrics_result()]
            logs.update({name: math.nan for name in names if name in logs})
        if has_no_rows or counts.unjudged:
            counts = self._blame_model(phase, counts, logs.get(f"{prefix}loss", 0.0))
        if warning := messages.too_many(phase, counts, self._watch(phase).causes):
            self._warn_once(phase, warning)
        self._totals[phase] = Counts(*np.add(self._totals[phase], counts).tolist())
        return counts

    def _blame_model(self, phase: Phase, counts: Counts, loss: Any) -> Counts:
        """Warn if the model is at fault, and then take that off the rows' counts."""
        is_finite = np.isfinite(loss).all()
        has_failed = (counts.bad_result or counts.unjudged) and not is_finite
        in_variable = in_weights(model_internals.layers(self.model))
        if not (has_failed or in_variable):
            if counts.unjudged:
                self._say_unwatched(messages.UNJUDGED)
            return counts
        causes = self._watch(phase).causes
        self._warn_once("model", messages.fails_on_all_rows(causes, in_variable))
        return counts._replace(bad_data=0, bad_result=0)

    def _count_mended(self, steps: StepCounts) -> int:
        mended = self._screen("train").ledger.fetch_mended() if steps.mended else 0
        self._mended += mended
        if warning := messages.too_many_emptied(steps, self._watch("train").causes):
            self._warn_once("emptied", warning)
        return mended

    def _tell(self, cause: Cause) -> None:
        if cause.subject not in self._has_told:
            self._has_told.add(cause.subject)
            # The progress bar leaves its line unfinished.
            start = "\n" * ((self.params or {}).get("verbose") in (1, "auto"))
            print(f"{start}ClipRows: {cause.text}", flush=True)

    def _name_blind_spots(self, screen: RowScreen) -> None:
        for subject in sorted(screen.blind_spots):
            self._say_unwatched(subject)

    def _say_unwatched(self, subject: str) -> None:
        self._warn_once(subject, messages.not_watching(subject), UserWarning)

    def _warn_once(
        self, subject: str, message: str, category: type[Warning] = RuntimeWarning
    ) -> None:
        if subject not in self._has_warned:
            self._has_warned.add(subject)
            warnings.warn(message, category, stacklevel=2)

    def _summarize(self, *phases: Phase) -> None:
        is_verbose = bool((self.params or {}).get("verbose"))
        for phase in phases:
            counts = self._totals[phase]
            mended = self._mended if phase == "train" else 0
            touched = counts.left_out + counts.clipped + counts.targets_missing
            if touched or counts.spared or mended or (counts.rows and is_verbose):
                print(messages.summary(phase, counts, mended))
