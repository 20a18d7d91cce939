"""A forward pass that changes nothing, and measures the response to each row."""

from functools import cached_property
from typing import Any, NamedTuple

import keras

from keras_clipada._backends import ops, rows
from keras_clipada._backends.protocols.rows import Count
from keras_clipada._fit.screening import batches
from keras_clipada._fit.screening.activations import Activations, WatchedLayers
from keras_clipada._fit.screening.losses import Losses
from keras_clipada._keras import model_calls, model_internals
from keras_clipada._types import Tensor

_HIDDEN_LAYERS = (
    "the activations of {}, inside a compiled loop or mapping. It finds wild features "
    "there only if they make the model's output wild"
)
_SHARED_LOSS = (
    "for wild targets under a loss that gives one number for the whole batch. Return "
    "one value for each row from the loss's `call`"
)
_NO_LOSS = (
    "the targets, because the model's own step computes its loss. Give `compile` a "
    "`loss`, and have the step call `self.compute_loss`"
)


class Response(NamedTuple):
    """What a probe has measured. Most fields have an entry for each row.

    Attributes:
        squares: For each layer that learns, the mean square activation.
        losses: The size of each loss that is given by row, before any weights.
        class_labels: The targets of each sparse cross-entropy.
        has_bad_label: Whether a label is not one of the classes.
        fails: Whether a square, a loss or a term from `add_loss` is not finite.
        is_shared_loss_finite: For the losses that give one number a batch, if any.
        predictions: The model's outputs.
        is_rough: Whether the step may be finite for a row that fails here.
    """

    squares: list[Tensor]
    losses: list[Tensor]
    class_labels: list[Tensor]
    has_bad_label: Tensor
    fails: Tensor
    is_shared_loss_finite: Tensor | None
    predictions: Any
    is_rough: bool


class Probe:
    """Runs the model in inference mode, in which no row can spoil or hide another.

    With `trains`, `BatchNormalization` gets the statistics of the ordinary rows.

    Attributes:
        blind_spots: What was not measured, as phrases to follow "is not watching".
    """

    def __init__(self, model: keras.Model, trains: bool) -> None:
        self._model, self._trains = model, trains
        self.blind_spots: set[str] = set()

    @cached_property
    def _layers(self) -> WatchedLayers:
        return WatchedLayers(self._model, self._trains)

    def respond(
        self, batch: Any, count: Count, is_suspect: Tensor, has_nonfinite: Tensor
    ) -> Response:
        model, layers = self._model, self._layers
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        seen, losses = Activations(count, is_suspect, has_nonfinite), Losses(count)
        with (
            model_calls.ScratchScope(model) as scope,
            model_calls.keeping_numbers(layers.all),
            rows.without_side_effects(layers.all),
        ):
            with seen.watching(layers):
                predictions = model_internals.predict(model, x)
            added = list(scope.losses)
            with model_calls.losses_through(model, losses.measure), rows.lenient():
                loss = model_internals.loss(model, x, y, predictions, sample_weight)
        if not seen.is_complete:
            seen.add_predictions(predictions)
        self._note_blind_spots(
            seen, losses, has_unused_y=loss is None and y is not None
        )

        fails = batches.has_nonfinite(added, count)
        if measures := seen.squares + losses.sizes:
            fails = fails | batches.any_in_row(~ops.isfinite(rows.beside(measures)))
        shared = added + losses.shared + [loss] * model_internals.has_own_loss(model)
        totals = [ops.sum(ops.cast(each, "float32")) for each in shared]
        return Response(
            squares=seen.squares,
            losses=losses.sizes,
            class_labels=losses.class_labels,
            has_bad_label=batches.in_any(losses.bad_labels, count),
            fails=fails,
            is_shared_loss_finite=(
                ~ops.any(~ops.isfinite(ops.stack(totals))) if totals else None
            ),
            predictions=predictions,
            is_rough=layers.has_unknown_statistics,
        )

    def _note_blind_spots(
        self, seen: Activations, losses: Losses, has_unused_y: bool
    ) -> None:
        if has_unused_y and model_internals.has_own_train_step(self._model):
            self.blind_spots.add(_NO_LOSS)
        if not self._trains:
            return  # Validation looks for nothing that is only wild.
        if seen.hidden:
            self.blind_spots.add(_HIDDEN_LAYERS.format(", ".join(sorted(seen.hidden))))
        if losses.shared:
            self.blind_spots.add(_SHARED_LOSS)
