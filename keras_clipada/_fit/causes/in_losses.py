"""Causes that lie in a loss, or in the labels that it gets."""

import keras
import numpy as np

from keras_clipada._fit.causes import cause
from keras_clipada._fit.causes.cause import Cause
from keras_clipada._fit.causes.forward import SUSPECTS
from keras_clipada._fit.screening import batches, labels
from keras_clipada._fit.screening.losses import LossCall
from keras_clipada._keras import internals, model_internals

_LARGE = 1e15


def in_loss(model: keras.Model, call: LossCall, count: int) -> Cause | None:
    """Describe a call of a loss, if it has failed."""
    values, subject = cause.as_array(call.values), cause.loss_title(model, call.loss)
    is_bad = ~np.isfinite(values)
    is_marked = labels.is_sparse(call.loss) & (values < labels.STILL_MARKED)
    if not (is_bad | is_marked).any():
        return None
    rows = cause.by_row(is_marked if is_marked.any() else is_bad, count)
    y, p = (
        list(map(cause.as_array, batches.numbers(each, "float", "int")))
        for each in (call.y, call.predictions)
    )
    where, is_overflow = cause.in_rows(rows), False
    if is_marked.any():
        classes = p[0].shape[model_internals.loss_options(call.loss).get("axis", -1)]
        wrong = np.unique(y[0][rows][~((y[0][rows] >= 0) & (y[0][rows] < classes))])
        news = f"{subject} gets the label {cause.listed(wrong)}, {where}"
        remedy = (
            f"With {classes} outputs, labels must run from 0 to {classes - 1}. To leave "
            "one out on purpose, give it to the loss as `ignore_class`."
        )
    elif labels.is_ctc(call.loss) and (frames := _most_frames(call)) > p[0].shape[1]:
        news = f"{subject} gets a label that is too long for its frames, {where}"
        remedy = (
            f"One needs {frames} frames, with a blank between equal symbols, and the "
            f"model gives {p[0].shape[1]}. Shorten the time axis less, or remove those rows."
        )
    else:
        news = f"{subject} is the first to give {cause.what_is_in(values[is_bad])}, {where}"
        is_overflow = any((abs(x) > _LARGE).any() for x in p)
        remedy = (
            f"The targets there are {cause.span(y, rows)}, and the predictions "
            f"{cause.span(p, rows)}. {'Those overflow it.' if is_overflow else SUSPECTS}"
        )
    return Cause(subject, f"{cause.sentence(news)} {remedy}", rows, is_overflow)


def in_regularizers(model: keras.Model) -> Cause | None:
    for variable in model.trainable_weights:
        if (
            variable.regularizer
            and not np.isfinite(cause.as_array(variable.regularizer(variable))).all()
        ):
            subject = f"the regularizer of {internals.path(variable)!r}"
            return Cause(
                subject, f"{cause.sentence(f'{subject} is not finite')} {SUSPECTS}"
            )
    return None


def in_own_loss(model: keras.Model) -> Cause:
    subject = f"`compute_loss` of {cause.title(model)}"
    news = f"{subject} is the first to give a number that is not finite."
    return Cause(subject, f"{news} {SUSPECTS}")


def _most_frames(call: LossCall) -> int:
    return int(cause.as_array(labels.frames_needed(call.y)).max())
