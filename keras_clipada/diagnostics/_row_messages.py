"""What `ClipRows` tells the user."""

from typing import TypeAlias

from keras_clipada._fit.causes.cause import Cause
from keras_clipada._fit.screening.counts import Counts, StepCounts
from keras_clipada._keras.model_link import Phase

_Causes: TypeAlias = dict[str, list[Cause]]

# Beyond this share of the rows, what is usual in a batch is itself in doubt.
_TOO_MANY = 0.1
_NOUNS = {"train": "training rows", "test": "validation rows"}
_REASONS = {
    "bad_data": "with a NaN or an infinity in the data",
    "bad_label": "with a label that is not one of the classes",
    "bad_result": "for which the model or the loss gave a NaN or an infinity",
    "unexplained": "in a batch whose loss as a whole was not finite",
    "wild": "with wild features",
    "stranded": "in a batch of which one device had no good row",
}
_WHOLE_BATCHES = (
    " A loss that gives one number for the batch does not show which row spoiled it, "
    "so each such batch was lost. Have it give one value for each row, or bound it."
)

# These follow "is not watching".
NO_CALL = (
    "this model, because it judges a row by calling the model, which has no `call` "
    "method. For a GAN or another model with only a `train_step`, use NonFiniteGuard"
)
UNJUDGED = (
    "all rows. For some, the model's result was not finite in inference mode, though "
    "it was in the step, or the parts of their batch differed in length"
)


def not_watching(subject: str) -> str:
    return f"ClipRows is not watching {subject}. There it does what Keras does."


def own_function(phase: Phase) -> str:
    return (
        f"the {_NOUNS[phase]}, because it works inside Keras' own {phase} function, "
        "which this model replaces"
    )


def summary(phase: Phase, counts: Counts, mended: int = 0) -> str:
    """Describe the counts. Over several epochs, a row counts once in each."""
    text = f"ClipRows left out {_share(counts.left_out, counts, phase)}"
    if reasons := [
        f"{number:,} {reason}"
        for name, reason in _REASONS.items()
        if (number := getattr(counts, name))
    ]:
        text += f": {', '.join(reasons)}"
    if counts.clipped:
        percent = _percent(counts.clipped, counts)
        text += f". It clipped the wild loss of {counts.clipped:,} ({percent})"
    if counts.spared:
        percent = _percent(counts.spared, counts)
        text += (
            f". It kept {counts.spared:,} wild rows ({percent}), since their features "
            "and targets do not show them to be dirt"
        )
    if counts.targets_missing:
        text += (
            f". Missing targets, which counted for nothing: {counts.targets_missing:,}"
        )
    if mended:
        text += (
            f". Entries of gradients that were not finite, and were dropped: {mended:,}"
        )
    return f"{text}."


def too_many(phase: Phase, counts: Counts, causes: _Causes) -> str | None:
    if counts.left_out + counts.clipped <= _TOO_MANY * counts.rows:
        return None
    main_reason = max([*_REASONS, "clipped"], key=lambda name: getattr(counts, name))
    return (
        f"{summary(phase, counts)} That is so many that the data or the model must be "
        "wrong, and the other rows may not be typical. "
        + _explanation(causes, main_reason)
        + _WHOLE_BATCHES * (main_reason == "unexplained")
    )


def too_many_emptied(steps: StepCounts, causes: _Causes) -> str | None:
    if 2 * steps.emptied <= steps.steps:
        return None
    return (
        f"ClipRows dropped the whole gradient of a layer in {steps.emptied:,} of "
        f"{steps.steps:,} steps, since none of it was finite. That part of the model "
        f"is hardly learning. {_explanation(causes, 'mended')}"
    )


def before_training(cause: Cause) -> str:
    return f"The model is not finite, before any step of this `fit`. {cause.text}"


def fails_on_all_rows(causes: _Causes, in_variable: Cause | None) -> str:
    known = causes | {"weights": [in_variable] if in_variable else []}
    return (
        "The model gave no finite result for whole batches, not even for rows whose "
        "data is finite. ClipRows does not count that against the rows. "
        + _explanation(known, "unjudged", "bad_result", "unexplained", "weights")
    )


def nothing_to_evaluate(counts: Counts, causes: _Causes) -> str:
    return (
        f"None of the {counts.rows:,} rows has a finite loss. "
        f"{summary('test', counts)} {_explanation(causes, *causes)}"
    )


def _explanation(causes: _Causes, *kinds: str) -> str:
    """Return the causes of the first of these kinds of failure that has any."""
    found = next(filter(None, map(causes.get, kinds)), [])
    texts = [cause.text for cause in found]
    return " ".join(texts) or "`gradient_outliers` can name the rows and the cause."


def _share(number: int, counts: Counts, phase: Phase) -> str:
    return f"{number:,} of {counts.rows:,} {_NOUNS[phase]} ({_percent(number, counts)})"


def _percent(number: int, counts: Counts) -> str:
    return f"{float(f'{100 * number / counts.rows:.2g}'):g}%"
