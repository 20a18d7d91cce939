"""The optimizer's own variables. The order in which they are made is the file format.

Keras makes `iterations` and the rate, then come the `Counters`, and `clip_level` if it
is a variable. At build, Keras makes the averages and the gradient sums, then come the
clipper's state, the `CapState`, the rule's state, `variable_norms`, `weight_decay` if
it is a variable, and the `AverageMasters`. Keras loads by position, so a new option may
add variables only when it is on.

The variables are held in plain classes, where Keras' trackers do not add them again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import keras

from keras_clipada._backends import lists, ops
from keras_clipada._keras import internals
from keras_clipada._keras.internals import dtype_of
from keras_clipada._types import (
    HALF_PRECISION,
    AccumulatorMode,
    Condition,
    Shape,
    Tensor,
    Variable,
)


class Counters:
    """What `Statistics` keeps. All but `variable_norms` exist before the build.

    `_step/packed_counters.py` encodes `skip_run`, `skip_note` and `peak_norm`.
    """

    def __init__(self, optimizer: keras.optimizers.Optimizer, has_cap: bool) -> None:
        def scalar(name: str, dtype: str) -> Variable:
            return optimizer.add_variable((), dtype=dtype, name=name)

        self.updates = scalar("updates", "int")
        self.clipped_steps = scalar("clipped_steps", "int")
        self.skipped_steps = scalar("skipped_steps", "int")
        self.skip_run = scalar("skip_run", "int")
        self.grad_norm = scalar("grad_norm", "float32")
        self.level = scalar("clip_level", "float32")
        # The period that `ClipMonitor` restarts each epoch.
        self.skip_note = scalar("longest_skip_run", "int")
        self.norm_sum = scalar("norm_sum", "float32")
        self.peak_norm = scalar("peak_norm", "float32")
        self.peak_step = scalar("peak_step", "int")
        self.peak_variable = scalar("peak_variable", "int")
        self.capped_share: Variable | None = None
        if has_cap:
            self.capped_share = optimizer.add_variable(
                (1,), dtype="float32", name="capped_share"
            )
        self.variable_norms: Variable | None = None

    def add_variable_norms(self, optimizer: keras.optimizers.Optimizer) -> None:
        shape = (len(internals.model_variables(optimizer)),)
        self.variable_norms = optimizer.add_variable(
            shape, dtype="float32", name="variable_norms"
        )


class ClipperState:
    """What a clipper keeps from one update to the next."""

    def __init__(
        self, optimizer: keras.optimizers.Optimizer, shapes: Sequence[Shape]
    ) -> None:
        self.dtype = arithmetic_dtype(optimizer)
        self._kept = [
            optimizer.add_variable(shape, dtype=self.dtype, name=f"level_{i}")
            for i, shape in enumerate(shapes)
        ]

    def read(self) -> list[Tensor]:
        return [ops.read(variable) for variable in self._kept]

    def store(self, values: Sequence[Tensor], only_if: Condition = True) -> None:
        """Store the next state. `values` is empty under an assigned level."""
        if values:
            lists.assign_if(only_if, zip(self._kept, values, strict=True))


class CapState:
    """What `rate_cap` keeps. All but the first two have an entry for each variable.

    Attributes:
        updates: The number of updates that the cap has seen.
        log_norm: The mean logarithm of the gradient's global norm at the checks.
        peak_rate: The highest rate, from which a schedule counts as decaying.
        last_rate: The rate of the last update, before the cap.
        square_length: The recent mean square of a step's entries at a rate of 1.
        mean_s: The mean of the rule's S, where that is a slot.
        size: The root mean square of the weights, on which the cap is based.
        boost: The logarithm of a factor on the cap, which is at least 1.
        sample: Some of the weights, as they were at the last check.
    """

    def __init__(self, optimizer: keras.optimizers.Optimizer, sample_size: int) -> None:
        count = len(internals.model_variables(optimizer))
        self.dtype = arithmetic_dtype(optimizer)

        def add(
            name: str, shape: Shape = (count,), dtype: str = self.dtype
        ) -> Variable:
            return optimizer.add_variable(shape, dtype=dtype, name=f"cap_{name}")

        self.updates, self.log_norm = add("updates", (), "int"), add("log_norm", ())
        self.peak_rate, self.last_rate = add("peak_rate"), add("last_rate")
        self.square_length, self.mean_s = add("square_length"), add("mean_s")
        self.size, self.boost = add("size"), add("boost")
        self.sample = add("sample", (count, sample_size))


class FactorSlots(NamedTuple):
    """The means of S in each row and each column. They broadcast to their variable."""

    rows: Variable
    columns: Variable


def factor_shapes(shape: Shape) -> tuple[Shape, Shape] | None:
    """View a variable as the squarest matrix, or return None if that saves nothing."""

    def size(cut: int) -> int:
        return math.prod(shape[:cut]) + math.prod(shape[cut:])

    cut = min(range(1, len(shape)), key=size, default=0)
    if size(cut) >= math.prod(shape):
        return None
    return shape[:cut] + (1,) * (len(shape) - cut), shape[cut:]


@dataclass
class Slots:
    """One variable's own state. `master` is a half-precision variable in float32."""

    m: Variable | None
    s: Variable | FactorSlots | None
    master: Variable | None


class RuleState:
    """The m and S of the paper's rule. An S is shared, or is a slot."""

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        accumulator_mode: AccumulatorMode | None,
        has_momentum: bool,
    ) -> None:
        variables = internals.model_variables(optimizer)

        def slot(variable: Variable, name: str, is_needed: bool) -> Variable | None:
            if is_needed and not internals.is_overwritten(variable):
                return optimizer.add_variable_from_reference(variable, name)
            return None

        def factors(index: int, variable: Variable) -> FactorSlots | None:
            if accumulator_mode != "factored" or internals.is_overwritten(variable):
                return None
            if (shapes := factor_shapes(tuple(variable.shape))) is None:
                return None
            # With the variable's path in its name, a `LayoutMap` could match a factor.
            rows, columns = (
                optimizer.add_variable(shape, dtype=self.dtype, name=f"{name}_{index}")
                for name, shape in zip(("rows", "columns"), shapes, strict=True)
            )
            return FactorSlots(rows, columns)

        self.dtype = arithmetic_dtype(optimizer)
        self.shared_s: Variable | None = None
        if accumulator_mode in ("global", "variable"):
            shape = (len(variables),) if accumulator_mode == "variable" else ()
            self.shared_s = optimizer.add_variable(
                shape, dtype=self.dtype, name="accumulator"
            )
        has_own_s = accumulator_mode in ("coordinate", "factored")
        self.slots = [
            Slots(
                slot(variable, "momentum", has_momentum),
                factors(index, variable) or slot(variable, "accumulator", has_own_s),
                slot(variable, "master", dtype_of(variable) in HALF_PRECISION),
            )
            for index, variable in enumerate(variables)
        ]


class AverageMasters:
    """A float32 copy of each moving average (EMA) that is in half precision.

    The average itself must have its variable's type, since Keras swaps the two. Files
    from before format 4 lack the copies, which then start from the averages.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, Variable] = {}

    @property
    def variables(self) -> list[Variable]:
        return list(self._by_id.values())

    def add_to(self, optimizer: keras.optimizers.Optimizer) -> None:
        for group in internals.rate_holders(optimizer):
            for average in internals.averages(group):
                if average is not None and dtype_of(average) in HALF_PRECISION:
                    self._by_id[id(average)] = internals.add_wide(optimizer, average)

    def of(self, average: Variable) -> Variable | None:
        return self._by_id.get(id(average))


def iterations(optimizer: keras.optimizers.Optimizer) -> Tensor:
    """Return Keras' `iterations`: the whole windows of accumulation so far."""
    batches = ops.read(internals.batch_count(optimizer))
    steps = optimizer.gradient_accumulation_steps
    return batches // steps if steps else batches


def arithmetic_dtype(optimizer: keras.optimizers.Optimizer) -> str:
    return internals.wide_dtype(internals.model_variables(optimizer))
