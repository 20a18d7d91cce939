"""The work of `ClipRows` around one step."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import keras

from keras_clipada._backends import lists, ops
from keras_clipada._backends.protocols.fit import ModelStep, StepWrapper
from keras_clipada._fit.logs import repaired_logs
from keras_clipada._fit.screening import batches
from keras_clipada._fit.screening.cleaning import Weighing
from keras_clipada._fit.screening.ledger import Ledger, Tally, empty_tally, packed_tally
from keras_clipada._fit.screening.mending import Mending
from keras_clipada._fit.screening.probe import Probe
from keras_clipada._fit.screening.verdict import judge
from keras_clipada._keras import model_internals
from keras_clipada._step.packed_counters import Skips
from keras_clipada._types import Condition, Tensor

_UNUSED_LOSS = (
    "the loss of the model's own step, which is not the one from `compile`. It cannot "
    "clip a wild target there. Have the step call `self.compute_loss`"
)


class RowScreen(StepWrapper):
    """Keeps bad rows out of a step. With no `factor`, only non-finite rows are bad.

    With a `factor` it trains, and also mends the gradients. `skips` are those of the
    model's optimizer, if that is ours.

    Attributes:
        blind_spots: What was not judged, as phrases to follow "is not watching".
    """

    may_skip = True

    def __init__(
        self, model: keras.Model, factor: float | None, skips: Skips | None
    ) -> None:
        self._model, self._factor, self._skips = model, factor, skips
        self._probe = Probe(model, trains=factor is not None)
        self.blind_spots = self._probe.blind_spots
        self._has_had_error = False
        with model_internals.creating_for(model):
            self.ledger, self.mending = Ledger(), Mending(model)
        self.own_variables = [*self.ledger.variables, self.mending.dropped]

    @property
    def is_rough(self) -> bool:
        return self._probe.is_rough

    def around(self, step: ModelStep, batch: Any) -> Any:
        finding, total = step.inspect(self._examine, batch)
        tally = Tally.of(total)
        counts = tally.counts
        touched = counts.left_out + counts.clipped + counts.targets_missing
        is_usable, is_clean = lists.for_branching(
            tally.idle_replicas == 0, touched == 0
        )
        stamp = self._skips.stamp() if self._skips else 0
        logs = step.run_if(is_usable, batch, self._cleaned, *finding, total, is_clean)
        has_skipped = self._skips.stamp() != stamp if self._skips else False
        dropped = ops.read(self.mending.dropped)
        dropped = step.summed(dropped, batch) if self._factor else dropped
        step.write(self.ledger.add, total, dropped, ops.cast(has_skipped, "float32"))
        return repaired_logs(self._model, logs, is_usable)

    def _examine(self, batch: Any) -> tuple[tuple[Any, Tensor | None, Any], Tensor]:
        """Return the first arguments of `_cleaned`, and this replica's `Tally`."""
        probe, factor, ledger = self._probe, self._factor, self.ledger
        past = ops.read(ledger.history), ops.read(ledger.failed_batches)
        try:
            rows, count = batches.as_tensors(batch)
            verdict, faults, response = judge(probe, rows, count, factor, *past)
        except Exception as error:
            # This ran the user's code in a way that Keras does not. If the fault is
            # that code's, the step raises the error again.
            if not self._has_had_error:
                self._has_had_error = True
                self.blind_spots.add(_failure(error))
            return (batch, None, {}), empty_tally(past[0])
        finding = rows, verdict.weights, response.is_masked
        return finding, packed_tally(verdict, faults, response.missing_targets)

    @contextmanager
    def _cleaned(
        self,
        batch: Any,
        weights: Tensor | None,
        is_masked: dict[int, Tensor],
        total: Tensor,
        is_clean: Condition,
    ) -> Iterator[Any]:
        """Give the batch without its bad rows, and have the losses weigh the rest."""
        if weights is None:
            ops.assign(self.mending.dropped, 0 * ops.read(self.mending.dropped))
            yield batch
            return
        tally, model = Tally.of(total), self._model
        # If the model fails as a whole, Keras' step must see that.
        is_judged = tally.counts.unjudged == 0
        mending = self.mending.in_step(is_judged) if self._factor else nullcontext()
        if ops.peek(is_clean):
            with mending:
                yield batch
            return
        share = ops.maximum(tally.kept, 1.0) / ops.maximum(tally.counts.rows, 1.0)
        weighing = Weighing(weights, share, is_masked, self._probe.sums)
        with weighing.applied_to(model), mending:
            yield batches.rearranged(batch, batches.copy_sources(weights > 0))
        if model_internals.compiled_losses(model) and not weighing.is_used:
            self.blind_spots.add(_UNUSED_LOSS)


def _failure(error: Exception) -> str:
    # Keras puts a long account of the call around the error's own words.
    words = re.search("\x1b\\[1m(.*?)\x1b\\[0m", str(error), re.DOTALL)
    cause = (words[1] if words else str(error)).strip().partition("\n")[0]
    return (
        "these rows, because it could not run the model and its loss on them in "
        f"inference mode ({type(error).__name__}: {cause})"
    )
