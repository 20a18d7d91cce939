"""The optimizer's own variables. The order in which they are made is the file format.

Keras makes `iterations` and the rate, then come the `Counters`, and `clip_level` if it
is a variable. At build, Keras makes the averages and the gradient sums, then come the
clipper's state, the rule's, `variable_norms`, and `weight_decay` if it is a variable.
Keras loads by position, so a new option may only append, and only when it is on.

The variables are held in plain classes, where Keras' trackers do not add them again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import keras

from keras_clipada._backends import ops
from keras_clipada._keras import internals
from keras_clipada._keras.hooks import HALF_PRECISION
from keras_clipada._keras.internals import dtype_of
from keras_clipada._step.rule import Rule
from keras_clipada._types import Shape, Tensor, Variable

# The ranges of the two numbers in `Counters.skip_note`. Together they fit int32.
RUNS, STAMPS = 2**12, 2**18


class Counters:
    """What `Statistics` keeps. All but `variable_norms` exist before the build.

    Since no variable can be added, three of them say two things each.

    Attributes:
        skip_run: The updates in a row that were skipped. Below 0, it counts the batches
            in a row that a `LossScaleOptimizer` dropped, and that are not yet skips.
        skip_note: `stamp * RUNS + longest run`. The stamp is `1 + batch % STAMPS` of
            the last update that was skipped for a NaN or an overflow.
        peak_norm: The largest norm since the last reading. A reading makes it negative,
            so that the next norm replaces it, and a second monitor can still read it.
    """

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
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

    def commit(self, values: Sequence[Tensor]) -> None:
        """Store `values`. There are none while an assigned level is in force."""
        if values:
            for variable, value in zip(self._kept, values, strict=True):
                ops.assign(variable, value)


@dataclass
class Slots:
    """One variable's own state. `master` is a half-precision variable in float32."""

    m: Variable | None
    s: Variable | None
    master: Variable | None


class RuleState:
    """The m and S of the paper's rule. An S is shared, or is a slot."""

    def __init__(self, optimizer: keras.optimizers.Optimizer, rule: Rule) -> None:
        variables = internals.model_variables(optimizer)

        def slot(variable: Variable, name: str, is_needed: bool) -> Variable | None:
            if is_needed and not internals.is_overwritten(variable):
                return optimizer.add_variable_from_reference(variable, name)
            return None

        self.dtype = arithmetic_dtype(optimizer)
        self.shared_s: Variable | None = None
        if rule.accumulator_mode in ("global", "variable"):
            shape = (len(variables),) if rule.accumulator_mode == "variable" else ()
            self.shared_s = optimizer.add_variable(
                shape, dtype=self.dtype, name="accumulator"
            )
        self.slots = [
            Slots(
                slot(variable, "momentum", rule.beta_1 > 0),
                slot(variable, "accumulator", rule.accumulator_mode == "coordinate"),
                slot(variable, "master", dtype_of(variable) in HALF_PRECISION),
            )
            for variable in variables
        ]


def arithmetic_dtype(optimizer: keras.optimizers.Optimizer) -> str:
    return internals.wide_dtype(internals.model_variables(optimizer))


def iterations(optimizer: keras.optimizers.Optimizer) -> Tensor:
    """Return Keras' `iterations`: the whole windows of accumulation so far."""
    batches = ops.read(internals.batch_count(optimizer))
    steps = optimizer.gradient_accumulation_steps
    return batches // steps if steps else batches
