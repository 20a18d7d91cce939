"""The state of `"auto"`, and how it is laid out in the optimizer's variables.

Keras loads variables by position, so both formats have five scalars and 32 numbers:

    1: count, typical, boost, mass, chance, [drift: 32]
    2: count, typical, boost, -2,   chance, [drift: 24, mass, ceiling, fall, recent: 5]

A mass is never negative, so the fourth scalar tells them apart. Format 1 is converted
inside the step, which covers every way to load it. A new state is all zeros, and reads
as format 1. With a level for each variable, all of these gain a first axis.
"""

from collections.abc import Sequence
from typing import NamedTuple

from keras_clipada._backends import ops
from keras_clipada._clipping import sample
from keras_clipada._types import Shape, Tensor

RECENT = 5
SHAPES: tuple[Shape, ...] = ((), (), (), (), (), (sample.SIZE + 3 + RECENT,))
_FORMAT = -2.0


class AutoState(NamedTuple):
    """What `"auto"` knows of one norm.

    Attributes:
        seen: The count of non-zero norms so far.
        typical: Their running median.
        recent: The last of them, the newest first.
        fall: How far the logarithm of `typical` has sunk of late, jumps apart.
        ceiling: The size of the gradients that the update rule had taken before this
            state began, or 0.
        boost: The logarithm of the factor by which bias has raised the level.
        drift: A decaying sum of the cut-off parts, at the sampled entries.
        chance: What |drift|^2 would be if those parts were independent and unbiased.
        mass: The mean share of |g|^2 that is in the sample.
    """

    seen: Tensor
    typical: Tensor
    recent: Tensor
    fall: Tensor
    ceiling: Tensor
    boost: Tensor
    drift: Tensor
    chance: Tensor
    mass: Tensor


def unpack(stored: Sequence[Tensor]) -> AutoState:
    count, typical, boost, mark, chance, vector = stored
    is_current = mark < 0
    vector = ops.where(is_current[..., None], vector, 0.0)
    size = sample.SIZE
    return AutoState(
        seen=count,
        typical=typical,
        recent=ops.where(
            is_current[..., None], vector[..., -RECENT:], typical[..., None]
        ),
        fall=vector[..., size + 2],
        # Format 1 handed on gradients in their own units, from the third on.
        ceiling=ops.where(~is_current & (count > 2), typical, vector[..., size + 1]),
        boost=boost,
        drift=vector[..., :size],
        chance=ops.where(is_current, chance, 0.0),
        mass=ops.where(is_current, vector[..., size], mark),
    )


def pack(state: AutoState) -> list[Tensor]:
    scalars = state.mass[..., None], state.ceiling[..., None], state.fall[..., None]
    vector = ops.concatenate([state.drift, *scalars, state.recent])
    mark = 0 * state.seen + _FORMAT
    return [state.seen, state.typical, state.boost, mark, state.chance, vector]
