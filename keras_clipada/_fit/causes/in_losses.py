"""Causes that lie in a loss, or in the labels that it gets."""

import keras
import numpy as np

from keras_clipada._fit.causes import cause
from keras_clipada._fit.causes.cause import SUSPECTS, Cause
from keras_clipada._fit.screening import batches, labels
from keras_clipada._fit.screening.losses import LossCall
from keras_clipada._keras import internals, model_internals

# Predictions of this size are reason enough for a loss to overflow.
_LARGE = 1e15


def in_loss(model: keras.Model, call: LossCall, count: int) -> Cause | None:
    """Describe a call of a loss, if it has failed."""
    values, subject = cause.as_array(call.values), cause.loss_title(model, call.loss)
    is_marked = labels.is_sparse(call.loss) & (values < labels.STILL_MARKED)
    if is_marked.any():
        return _wrong_class(subject, call, cause.by_row(is_marked, count))
    if not (is_bad := ~np.isfinite(values)).any():
        return None
    rows = cause.by_row(is_bad, count)
    if labels.is_ctc(call.loss) and (found := _too_long(subject, call, rows)):
        return found

    y, p = (
        list(map(cause.as_array, batches.numbers(each, "float", "int")))
        for each in (call.y, call.predictions)
    )
    is_overflow = any((abs(x) > _LARGE).any() for x in p)
    what, where = cause.what_is_in(values[is_bad]), cause.in_rows(rows)
    remedy = (
        f"The targets there are {cause.span(y, rows)}, and the predictions "
        f"{cause.span(p, rows)}. {'Those are too large.' if is_overflow else SUSPECTS}"
    )
    news = f"is the first to give {what}, {where}"
    return cause.told(subject, news, remedy, rows, is_overflow)


def in_regularizers(model: keras.Model) -> Cause | None:
    for variable in model.trainable_weights:
        penalty = variable.regularizer(variable) if variable.regularizer else 0.0
        if not np.isfinite(cause.as_array(penalty)).all():
            subject = f"the regularizer of {internals.path(variable)!r}"
            return cause.told(subject, "is not finite", SUSPECTS)
    return None


def in_own_loss(model: keras.Model) -> Cause:
    subject = f"`compute_loss` of {cause.title(model)}"
    return cause.told(subject, "is the first to give NaN or an infinity", SUSPECTS)


def _wrong_class(subject: str, call: LossCall, rows: np.ndarray | None) -> Cause:
    axis = model_internals.loss_options(call.loss).get("axis", -1)
    classes, y = call.predictions.shape[axis], cause.as_array(call.y)[rows]
    wrong = cause.listed(np.unique(y[~((y >= 0) & (y < classes))]))
    remedy = (
        f"With {classes} outputs, labels must run from 0 to {classes - 1}. To leave "
        "one out on purpose, give it to the loss as `ignore_class`."
    )
    news = f"gets the label {wrong}, {cause.in_rows(rows)}"
    return cause.told(subject, news, remedy, rows)


def _too_long(subject: str, call: LossCall, rows: np.ndarray | None) -> Cause | None:
    needed = int(cause.as_array(labels.frames_needed(call.y)).max())
    if needed <= (frames := call.predictions.shape[1]):
        return None
    remedy = (
        f"One needs {needed} frames, with a blank between equal symbols, and the model "
        f"gives {frames}. Shorten the time axis less, or remove those rows."
    )
    news = f"gets a label that is too long for its frames, {cause.in_rows(rows)}"
    return cause.told(subject, news, remedy, rows)
