"""What `ClipRows` tells the user."""

from keras_clipada._keras.model_link import Phase
from keras_clipada._screening.screen import Counts

# Beyond this share of the rows, what is usual in a batch is itself in doubt.
_TOO_MANY = 0.1
_NOUNS = {"train": "training rows", "test": "validation rows"}
_REASONS = {
    "bad_data": "with a NaN or an infinity in the data",
    "bad_result": "for which the model or the loss gave a NaN or an infinity",
    "wild": "with wild features",
    "stranded": "in a batch of which one device had no good row",
}

DIVERGED = (
    "The model has diverged: its weights are not finite. ClipRows does not count that "
    "against the rows. Start again with a lower learning rate, or with clipping."
)
FAILS_ON_ALL_ROWS = (
    "The model gave no row of its last batches a finite result, not even rows whose "
    "data is finite. ClipRows let those batches change nothing, and does not count "
    "them against the rows. Most likely the model has diverged: start again with a "
    "lower learning rate, or with clipping. Or a layer mixes the rows of a batch."
)


def summary(phase: Phase, counts: Counts) -> str:
    """Over several epochs, a row counts each time that it is seen."""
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
    return f"{text}."


def too_many(phase: Phase, counts: Counts) -> str | None:
    if counts.left_out + counts.clipped <= _TOO_MANY * counts.rows:
        return None
    return (
        f"{summary(phase, counts)} That is so many that the data or the model must be "
        "wrong, and the other rows may not be typical. If a column often has missing "
        "values, fill them in. `gradient_outliers` can name the rows."
    )


def nothing_to_evaluate(counts: Counts) -> str:
    cause = (
        "The model has diverged"
        if counts.bad_result
        else "Each has a NaN or an infinity in its data"
    )
    return f"None of the {counts.rows:,} rows has a finite loss. {cause}."


def _share(number: int, counts: Counts, phase: Phase) -> str:
    return f"{number:,} of {counts.rows:,} {_NOUNS[phase]} ({_percent(number, counts)})"


def _percent(number: int, counts: Counts) -> str:
    return f"{float(f'{100 * number / counts.rows:.2g}'):g}%"
