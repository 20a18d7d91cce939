"""A forward pass that changes nothing, and measures the response to each row."""

from functools import cached_property
from typing import Any, NamedTuple

import keras

from keras_clipada._backends import ops, rows
from keras_clipada._backends.protocols.rows import Count
from keras_clipada._fit.screening import batches, missing
from keras_clipada._fit.screening.activations import Activations, WatchedLayers
from keras_clipada._fit.screening.losses import LossCall, Losses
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
        loss_calls: Each call of a compiled loss.
        is_masked: By a loss's `id`, whether the step must mask its missing targets.
        missing_targets: The number of those in each row.
    """

    squares: list[Tensor]
    losses: list[Tensor]
    class_labels: list[Tensor]
    has_bad_label: Tensor
    fails: Tensor
    is_shared_loss_finite: Tensor | None
    predictions: Any
    is_rough: bool
    loss_calls: list[LossCall]
    is_masked: dict[int, Tensor]
    missing_targets: Tensor


class Probe:
    """Runs the model in inference mode, in which no row can spoil or hide another.

    With `trains`, `BatchNormalization` gets the statistics of the ordinary rows. With
    `masks`, a missing target costs only its own term.

    Attributes:
        blind_spots: What was not measured, as phrases to follow "is not watching".
        sums: What is known of the losses, which the step must mask in the same way.
    """

    def __init__(self, model: keras.Model, trains: bool, masks: bool = True) -> None:
        self._model, self._trains, self.sums = model, trains, missing.Sums()
        # A step of the user's may give the targets to anything.
        has_own_step = model_internals.has_own_step(
            model, "train" if trains else "test"
        )
        self._masks = masks and not has_own_step
        self.blind_spots: set[str] = set()

    @cached_property
    def _layers(self) -> WatchedLayers:
        return WatchedLayers(self._model, self._trains)

    @property
    def is_rough(self) -> bool:
        """Whether the step may be finite for a row that fails here."""
        return self._layers.has_unknown_statistics

    def respond(
        self,
        batch: Any,
        count: Count,
        is_suspect: Tensor,
        has_nonfinite: Tensor,
        training: bool = False,
    ) -> Response:
        model, layers = self._model, self._layers
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        seen = Activations(count, is_suspect, has_nonfinite)
        with (
            model_calls.ScratchScope(model) as scope,
            model_calls.keeping_numbers(layers.all),
            rows.without_side_effects(layers.all),
        ):
            with seen.watching(layers):
                predictions = model_internals.predict(model, x, training)
            added = list(scope.losses)
            has_other_loss = bool(added) or model_internals.has_own_loss(model)
            # A row with one target and no other loss is simply left out.
            is_simple = _has_one_target(y) and not has_other_loss
            losses = Losses(count, self.sums if self._masks and not is_simple else None)
            with model_calls.losses_through(model, losses.measure), rows.lenient():
                loss = model_internals.loss(model, x, y, predictions, sample_weight)
        if not seen.is_complete:
            seen.add_predictions(predictions)
        self._note_blind_spots(
            seen, losses, has_unused_y=loss is None and y is not None
        )

        fails = batches.has_nonfinite(added, count)
        if not has_other_loss:
            fails = batches.in_any([fails, *losses.rows_without_target()], count)
        if measures := seen.squares + losses.sizes:
            fails = fails | batches.any_in_row(~ops.isfinite(rows.beside(measures)))
        shared = added + losses.shared + [loss] * model_internals.has_own_loss(model)
        totals = [ops.sum(ops.cast(each, "float32")) for each in shared]
        has_bad_label = batches.in_any(losses.bad_labels, count)
        if is_simple:
            lost = batches.has_nan(y, count) & (fails | has_bad_label)
            losses.missing_targets.append(ops.cast(lost, "float32"))
        missing_targets = sum(losses.missing_targets, 0 * ops.cast(fails, "float32"))
        return Response(
            squares=seen.squares,
            losses=losses.sizes,
            class_labels=losses.class_labels,
            has_bad_label=has_bad_label,
            fails=fails,
            is_shared_loss_finite=(
                ~ops.any(~ops.isfinite(ops.stack(totals))) if totals else None
            ),
            predictions=predictions,
            is_rough=self.is_rough,
            loss_calls=losses.calls,
            is_masked=losses.is_masked,
            missing_targets=missing_targets,
        )

    def _note_blind_spots(
        self, seen: Activations, losses: Losses, has_unused_y: bool
    ) -> None:
        if has_unused_y and model_internals.has_own_step(self._model, "train"):
            self.blind_spots.add(_NO_LOSS)
        if not self._trains:
            return  # Validation looks for nothing that is only wild.
        if seen.hidden:
            self.blind_spots.add(_HIDDEN_LAYERS.format(", ".join(sorted(seen.hidden))))
        if losses.shared:
            self.blind_spots.add(_SHARED_LOSS)


def _has_one_target(y: Any) -> bool:
    return rows.is_tensor(y) and all(size == 1 for size in y.shape[1:])
