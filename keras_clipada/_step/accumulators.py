"""One variable's own S in an update: a slot of its shape, or two factors."""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from keras_clipada._backends import ops
from keras_clipada._clipping.norms import GradientNorms
from keras_clipada._clipping.scaling import NormScaling, Scaling
from keras_clipada._saving.variables import FactorSlots
from keras_clipada._step.rule import Coefficients, Rule
from keras_clipada._types import Tensor, Variable

# The sums of a clipped gradient's squares in each row, and in each column.
Margins = tuple[Tensor, Tensor]


class Incoming(NamedTuple):
    """A clipped gradient, with its `margins` if they are known already.

    If it is sparse, `c` has only these `rows`.
    """

    c: Tensor
    rows: Tensor | None
    margins: Margins | None
    now: Coefficients
    dtype: str


class Entries:
    """S has an entry for each weight. `used` is the S that this step divides by."""

    def __init__(self, rule: Rule, slot: Variable, new: Incoming) -> None:
        self._slot, self._rows, self._is_delayed = slot, new.rows, rule.delayed
        before = ops.cast(ops.read(slot, new.rows), new.dtype)
        self._change = rule.accumulator_change(before, new.c * new.c, new.now)
        self.used = before if rule.delayed else before + self._change

    def store(self, moved: Variable) -> None:
        change = self._change
        if self._is_delayed or self._rows is not None:
            # The move reads the old S. XLA would copy all of it, unless S is
            # written later.
            change = ops.once_written(moved, change, self._rows)
        ops.add(self._slot, change, self._rows)


class Factors:
    """S[i, j] = R[i] * C[j] / mean(C), where R has S's row means and C its columns'.

    R has the same mean as C, but a sparse step must not read all of R.
    """

    def __init__(self, rule: Rule, slots: FactorSlots, new: Incoming) -> None:
        self._rule, self._slots, self._new = rule, slots, new
        self._height, self._width = (math.prod(slot.shape) for slot in slots)
        self._r = ops.cast(ops.read(slots.rows, new.rows), new.dtype)
        self._c = ops.cast(ops.read(slots.columns), new.dtype)
        self._changes = self._changes_for(new.margins or _margins(new.c, slots))
        r, c = self._r, self._c
        if not rule.delayed:
            r, c = r + self._changes[0], c + self._changes[1]
        # A sum that has overflowed may stop the steps, but must not make a NaN.
        limits = np.finfo(new.dtype)
        r, c = (ops.minimum(x, float(limits.max) / 2) for x in (r, c))
        mean = ops.maximum(ops.sum(c / self._width), float(limits.tiny))
        self.used = r * (c / mean)

    def store(self, moved: Variable) -> None:
        (of_rows, of_columns), new = self._changes, self._new
        if new.rows is not None:
            # As in `Entries`. A table's R is as long as the table.
            c = ops.once_written(moved, new.c, new.rows)
            of_rows, _ = self._changes_for(_margins(c, self._slots))
        ops.add(self._slots.rows, of_rows, new.rows)
        ops.add(self._slots.columns, of_columns)

    def _changes_for(self, margins: Margins) -> tuple[Tensor, Tensor]:
        change, now = self._rule.accumulator_change, self._new.now
        of_rows, of_columns = margins
        return (
            change(self._r, of_rows / self._width, now),
            change(self._c, of_columns / self._height, now),
        )


def margins_before_clipping(
    factors: Mapping[int, FactorSlots], measured: GradientNorms, scaling: Scaling
) -> dict[int, Margins]:
    """Return the margins that follow from those of the unclipped gradients.

    To sum the squares of the very tensor that the move reads, XLA on a CPU would first
    write all of it to memory.
    """
    if not isinstance(scaling, NormScaling):
        return {}
    gradients = {i: g for i in factors if (g := measured.values[i]) is not None}
    if not gradients:
        return {}

    def margins_at(scales: Mapping[int, Tensor]) -> dict[int, Margins]:
        return {i: _margins(g, factors[i], scales.get(i)) for i, g in gradients.items()}

    # The scales are nearly always 1, and the sums are much faster without them.
    scaled = partial(margins_at, {i: scaling.scales.at(i) for i in gradients})
    margins = measured.if_overflowed(scaled, otherwise=margins_at({}))
    for index, (of_rows, of_columns) in margins.items():
        factor = scaling.factors.at(index)
        margins[index] = of_rows * factor * factor, of_columns * factor * factor
    return margins


def _margins(x: Tensor, slots: FactorSlots, scale: Tensor | None = None) -> Margins:
    return ops.margin_squares(x, scale, len(slots.columns.shape))
