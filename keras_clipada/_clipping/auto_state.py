"""The state of `"auto"`, and how it is laid out in the optimizer's variables.

Keras loads variables by position, so every format has five scalars and 32 numbers:

    1: count, median, boost, mass, chance, [drift: 32]
    2: count, median, boost, -2,   chance, [drift: 24, mass, ceiling, fall, recent: 5]
    3: count, median, boost, mark, chance, [drift: 22, lean, reversals, mass, ceiling,
                                            far, recent: 5]

A mass is never negative, and a mark is -3 or less, so the fourth scalar tells them
apart. An optimizer that was made with `clip_mode="variable"`, or has that as its
default, has a row of these for each variable. `auto_migration.py` converts old formats.
"""

from collections.abc import Sequence
from typing import NamedTuple

from keras_clipada._backends import ops
from keras_clipada._clipping import sample
from keras_clipada._clipping.bias import Evidence
from keras_clipada._types import Shape, Tensor

# The median starts from this many norms, so no single one sets it.
FIRST_NORMS = 3
RECENT = 5
SHAPES: tuple[Shape, ...] = ((), (), (), (), (), (sample.SIZE + 5 + RECENT,))

# The marks. Each row follows a norm of its own.
APART = -3.0
# The same, but the run began in an older format, which scaled all rows by one factor.
SCALED_TOGETHER = -4.0
# All rows are equal, and follow the global norm.
MERGED = -5.0


class AutoState(NamedTuple):
    """What `"auto"` knows of one norm.

    Attributes:
        seen: The count of non-zero norms so far.
        median: Their running median.
        recent: The last of them, the newest first.
        ceiling: The size of the gradients that the update rule had taken before this
            state began, or 0.
        boost: The logarithm of the factor by which bias has raised the level.
    """

    seen: Tensor
    median: Tensor
    recent: Tensor
    ceiling: Tensor
    boost: Tensor
    evidence: Evidence
    mark: Tensor

    def divisor(self, typical: Tensor) -> Tensor:
        """Return each row's `typical` norm, or the largest if they share a factor."""
        if not len(typical.shape):
            return typical
        return ops.where(self.mark == APART, typical, ops.max(typical))


def unpack(stored: Sequence[Tensor]) -> AutoState:
    count, median, boost, mark, chance, vector = stored
    drift, recent = vector[..., : sample.SIZE], vector[..., -RECENT:]
    lean, reversals, mass, ceiling, far = (
        vector[..., sample.SIZE + i] for i in range(5)
    )
    evidence = Evidence(drift, chance, mass, far, lean, reversals)
    return AutoState(count, median, recent, ceiling, boost, evidence, mark)


def pack(state: AutoState) -> list[Tensor]:
    drift, chance, mass, far, lean, reversals = state.evidence
    scalars = [x[..., None] for x in (lean, reversals, mass, state.ceiling, far)]
    vector = ops.concatenate([drift, *scalars, state.recent])
    return [state.seen, state.median, state.boost, state.mark, chance, vector]


def choose(
    condition: Tensor, stored: Sequence[Tensor], otherwise: Sequence[Tensor]
) -> list[Tensor]:
    """Return the rows of one packed state where `condition` holds, or of another."""
    conditions = [*[condition] * (len(SHAPES) - 1), condition[..., None]]
    return list(map(ops.where, conditions, stored, otherwise))
