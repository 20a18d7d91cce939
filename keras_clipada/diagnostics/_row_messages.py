"""What `ClipRows` tells the user."""

from keras_clipada._fit.screening.counts import Counts
from keras_clipada._keras.model_link import Phase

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
_FIND_THEM = "`gradient_outliers` can name the rows."
_ADVICE = {
    "bad_data": f"If a column often has missing values, fill them in. {_FIND_THEM}",
    "bad_label": (
        "Labels must run from 0 to the number of outputs less one. To leave a label "
        "out on purpose, give it to the loss as `ignore_class`."
    ),
    "unexplained": (
        "A term from `add_loss`, or another loss that gives one number for the batch, "
        "does not show which row made it overflow, so each such batch was lost. Have "
        f"it give one value for each row, or bound it. {_FIND_THEM}"
    ),
}

DIVERGED = (
    "The model has diverged: its weights are not finite. ClipRows does not count that "
    "against the rows. Start again with a lower learning rate, or with clipping."
)
FAILS_ON_ALL_ROWS = (
    "The model gave no finite result for whole batches, not even for rows whose data "
    "is finite. ClipRows does not count that against the rows. Most likely the model "
    "has diverged: start again with a lower learning rate, or with clipping. Or a term "
    "of its loss is never finite, or a layer mixes the rows of a batch."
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


def summary(phase: Phase, counts: Counts) -> str:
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
    return f"{text}."


def too_many(phase: Phase, counts: Counts) -> str | None:
    if counts.left_out + counts.clipped <= _TOO_MANY * counts.rows:
        return None
    main_reason = max([*_REASONS, "clipped"], key=lambda name: getattr(counts, name))
    return (
        f"{summary(phase, counts)} That is so many that the data or the model must be "
        "wrong, and the other rows may not be typical. "
        + _ADVICE.get(main_reason, _FIND_THEM)
    )


def nothing_to_evaluate(counts: Counts) -> str:
    cause = "The model has diverged. " if counts.bad_result else ""
    return (
        f"None of the {counts.rows:,} rows has a finite loss. "
        f"{cause}{summary('test', counts)}"
    )


def _share(number: int, counts: Counts, phase: Phase) -> str:
    return f"{number:,} of {counts.rows:,} {_NOUNS[phase]} ({_percent(number, counts)})"


def _percent(number: int, counts: Counts) -> str:
    return f"{float(f'{100 * number / counts.rows:.2g}'):g}%"
