"""Runs a batch that has failed once more, to name the cause.

The weights may have moved since, and dropout draws anew. So a replay can find nothing.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import keras
import numpy as np

from keras_clipada._backends import ops
from keras_clipada._backends.protocols.fit import Recorded
from keras_clipada._fit.causes import cause, in_data, in_losses
from keras_clipada._fit.causes.backward import BackwardSearch
from keras_clipada._fit.causes.cause import Cause
from keras_clipada._fit.causes.forward import ForwardSearch
from keras_clipada._fit.screening import batches
from keras_clipada._fit.screening.cleaning import Weighing
from keras_clipada._fit.screening.faults import find_faults
from keras_clipada._fit.screening.probe import Probe, Response
from keras_clipada._keras import model_internals

_MOST_BATCHES = 16
_MOST_CAUSES = 3


def batches_of(recorded: Recorded) -> Iterator[Any]:
    return chain.from_iterable(split() for split in recorded)


class Replay:
    """Searches batches of a model, which it leaves as it was.

    Args:
        is_screened: Whether the step masks missing targets, as with `ClipRows`.
        trains: Whether the batches are for training, and not for validation.
    """

    def __init__(self, model: keras.Model, is_screened: bool, trains: bool) -> None:
        self._model, self._trains = model, trains
        self._probe = Probe(model, trains, masks=is_screened)

    def causes(
        self, given: Iterable[Any], as_in_step: bool, backward: bool = True
    ) -> list[Cause]:
        """Return the causes in the first batch that has any.

        The model runs in inference mode, or `as_in_step`.
        """
        for batch in islice(given, _MOST_BATCHES):
            found: list[Cause] = []
            # This runs the user's code in a way that Keras does not, and may also lack
            # memory, or the part of a batch that is on another host.
            with suppress(Exception):
                for each in self._causes(batch, as_in_step and self._trains, backward):
                    found.append(each)
            if found:
                return found
        return []

    def causes_in_data(self, given: list[Any], bad_rows: int) -> list[Cause]:
        """Spare the model's pass, if one array alone explains so many `bad_rows`."""
        with suppress(Exception):
            dense = [batches.as_tensors(batch)[0] for batch in given]
            flags = list(map(in_data.rows_with_nonfinite, dense))
            counts = np.array([each.sum(axis=1) for each in flags])
            if counts.sum() == counts.sum(axis=0).max() == bad_rows:
                worst = int(counts.sum(axis=1).argmax())
                rows = flags[worst].max(axis=0)
                return list(in_data.in_columns(self._model, dense[worst], rows, rows))
        return []

    def failing_share(self, batch: Any) -> float:
        """Return the share of the rows that fail, or 0 if that cannot be found."""
        with suppress(Exception):
            return float(self._respond(*batches.as_tensors(batch), False)[1].mean())
        return 0.0

    def _causes(self, batch: Any, training: bool, backward: bool) -> Iterator[Cause]:
        """Yield a cause, replace the rows that it explains, and look for the next."""
        batch, count = batches.as_tensors(batch)
        for _ in range(_MOST_CAUSES):
            search = ForwardSearch(self._model, batch, count)
            with search.watching():
                response, failing = self._respond(batch, count, training)
            if not failing.any():
                break
            found = self._in_forward_pass(batch, search, response, failing)
            yield from found
            flags = [each.rows for each in found if each.rows is not None]
            if not flags or (explained := np.any(flags, axis=0)).all():
                return
            if not backward and not (failing & ~explained).any():
                return
            donors = np.flatnonzero(~explained if failing.all() else ~failing)
            sources = np.where(explained, np.resize(donors, count), np.arange(count))
            batch = batches.rearranged(batch, keras.ops.array(sources, "int32"))
        else:
            return
        if backward and self._trains:
            weights = keras.ops.ones(count, "float32")
            weighing = Weighing(weights, 1.0, response.is_masked, self._probe.sums)
            slopes = BackwardSearch(self._model, weighing, training)
            last = in_losses.in_regularizers(self._model)
            yield from filter(None, [last or slopes.first_cause(batch, count)])

    def _respond(
        self, batch: Any, count: int, training: bool
    ) -> tuple[Response, np.ndarray]:
        """Run the probe, and flag the rows that fail in it."""
        has_nonfinite = batches.has_nonfinite(batch, count)
        none = batches.in_any([], count)
        response = self._probe.respond(batch, count, none, has_nonfinite, training)
        faults = find_faults(response, has_nonfinite, none, False, ops.cast(0, "int32"))
        return response, cause.as_array(faults.is_sound) == 0

    def _in_forward_pass(
        self, batch: Any, search: ForwardSearch, response: Response, failing: np.ndarray
    ) -> list[Cause]:
        model = self._model
        results = [response.squares, response.predictions]
        has_failed = cause.as_array(batches.has_nonfinite(results, len(failing))) > 0
        # Without a compiled loss, the model's own may use the inputs.
        in_model = failing & (has_failed | (not response.loss_calls))
        if found := list(in_data.in_columns(model, batch, failing, in_model)):
            return found
        losses = (
            in_losses.in_loss(model, call, len(failing)) for call in response.loss_calls
        )
        first = search.first_cause(failing) or next(filter(None, losses), None)
        if first is None and model_internals.has_own_loss(model):
            first = in_losses.in_own_loss(model)
        return [first] if first else []
