"""The rows that cannot be trained on, because something about them is not finite."""

from typing import Any, NamedTuple

from keras_clipada._backends import ops, rows
from keras_clipada._fit.screening import batches
from keras_clipada._fit.screening.probe import Response
from keras_clipada._types import Tensor

# If the model fails on all rows of this many batches in a row, they are not the cause.
# The model has diverged, or the probe misjudges it. Either way, Keras' step takes over.
_FAILED_BATCHES = 3
# A loss that names no row can fail by chance in several batches in a row.
_UNEXPLAINED_BATCHES = 20


class Faults(NamedTuple):
    """Vectors with an entry for each row. Exactly one of them holds for a row.

    Attributes:
        is_sound: The row's activations and loss are finite.
        bad_data: They are not, and the row's data has a NaN or an infinity.
        bad_label: Its label is not one of the classes.
        bad_result: The model or the loss made a NaN or an infinity from finite data.
        unexplained: A loss of the whole batch is not finite, and no row shows why.
        unjudged: The probe cannot be trusted, so the row goes to the step as it is.
    """

    is_sound: Tensor
    bad_data: Tensor
    bad_label: Tensor
    bad_result: Tensor
    unexplained: Tensor
    unjudged: Tensor


def find_faults(
    response: Response,
    has_nonfinite: Tensor,
    is_suspect: Tensor,
    is_uneven: Any,
    failed_batches: Tensor,
) -> Faults:
    """Classify the rows. The last `failed_batches` batches had no sound row."""
    fails, bad_label = response.fails, response.has_bad_label
    unexplained = fails & ~fails
    if response.is_shared_loss_finite is not None:
        # Such a loss names no row. Blame each one that can be the cause.
        outputs = batches.has_nonfinite(response.predictions, rows.count(fails))
        may_be_cause = fails | has_nonfinite | outputs
        fails = fails | (may_be_cause & ~response.is_shared_loss_finite)
        unexplained = ~bad_label & ~response.is_shared_loss_finite & ~ops.any(fails)

    is_sound = ~(fails | bad_label | unexplained)
    bad_data = fails & has_nonfinite & ~bad_label
    bad_result = fails & ~has_nonfinite & ~bad_label

    has_sound_row, running = ops.any(is_sound), failed_batches + 1
    unjudged = bad_result & ~has_sound_row & (running >= _FAILED_BATCHES)
    unjudged = unjudged | (unexplained & (running >= _UNEXPLAINED_BATCHES))
    if response.is_rough:
        unjudged = unjudged | (bad_result & ~(is_suspect & has_sound_row))
    unjudged = unjudged | is_uneven
    judged = is_sound, bad_data, bad_label, bad_result, unexplained
    return Faults._make([*(each & ~unjudged for each in judged), unjudged])
