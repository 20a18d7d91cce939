"""A layer that takes raw columns, with their gaps and their wild values."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import keras
import numpy as np

from keras_clipada import _checks
from keras_clipada._backends import ops, rows
from keras_clipada._columns import reading, report
from keras_clipada._columns.sample import TableSample
from keras_clipada._columns.scales import Scales, placeholders_in, scales_of
from keras_clipada._keras import data_layer, internals

# A larger number of spreads could overflow, and would hardly change the output.
_FARTHEST = 1e30


@keras.saving.register_keras_serializable("keras_clipada")
class RobustNormalization(data_layer.DataLayer):
    """Scales each column as `Normalization` does, but bears gaps and wild values.

    After `adapt`, a value `x` in its column's usual range becomes
    `(x - centre) / spread`. Beyond that range the output grows ever more slowly, and
    never gets twice as far from 0. A missing value becomes 0. NaN and infinities always
    count as missing.

    The centre is the median, and the spread is about the deviation of the usual values.
    The usual range has a long tail too, but no values that lie beyond a jump.

    The layer computes in float32 under mixed precision too.

    Args:
        axis: The axis or axes whose places each get a centre and a spread, or None for
            one of each. It cannot be the axis of the rows.
        missing_values: Numbers that mean "missing" in your data, such as -999.
        indicators: Whether to append a column for each column, which is 1 where the
            value is missing. Use it if a gap itself says something about the target.

    Examples:
        >>> import keras, numpy as np
        >>> from keras_clipada import RobustNormalization
        >>> x = np.array([[1.0, 50], [2, np.nan], [3, -999], [4, 70]])
        >>> layer = RobustNormalization(missing_values=[-999])
        >>> layer.adapt(x)
        RobustNormalization found missing values in 1 of 2 columns: 1 (50%).
        >>> keras.ops.convert_to_numpy(layer(x))[:, 1]
        array([-1.,  0.,  0.,  1.], dtype=float32)
    """

    def __init__(
        self,
        axis: int | Sequence[int] | None = -1,
        missing_values: float | Iterable[float] = (),
        indicators: bool = False,
        **kwargs: Any,
    ) -> None:
        # Raw numbers can lie beyond float16's range, and need more digits than it has.
        dtype = keras.dtype_policies.get(kwargs.pop("dtype", None)).variable_dtype
        super().__init__(dtype="float64" if dtype == "float64" else "float32", **kwargs)
        self.axis = _axes(axis)
        self.missing_values = _numbers(missing_values)
        self.indicators = _checks.flag("indicators", indicators)
        self.supports_masking = True
        self._is_known_adapted = False

    def build(self, input_shape: Sequence[int | None]) -> None:
        """Create the variables. The spread is 0 until the layer is adapted."""
        shape = self._columns_of(input_shape)
        if None in shape or 0 in shape:
            raise ValueError(
                "Each axis in `axis` must have a known length above 0. Received: "
                f"axis={self.axis}, and inputs of shape {tuple(input_shape)}"
            )
        self.centre, self.spread, self.reach_below, self.reach_above = (
            self.add_weight(shape, "zeros", trainable=False, name=name)
            for name in Scales._fields
        )
        # By the time that JAX calls the layer, it has taken the values out of these.
        data_layer.after_each_assignment(self.spread, self._is_adapted)

    def adapt(self, data: Any) -> None:
        """Set each column's centre and spread, and print any gaps and placeholders.

        It reads the data once, and keeps a sample of up to 65,536 rows of columns.

        Args:
            data: An array, a tensor or a data frame. Or batches: a `tf.data.Dataset`,
                a `PyDataset`, a `DataLoader`, a generator or a list. Of a batch
                `(x, y)`, it takes `x`.
        """
        sample = None
        has_one_column = not self.axis or (self.built and self.centre.shape == (1,))
        for batch in reading.batches(data, self.dtype, has_one_column):
            if not self.built:
                self.build((None, *batch.shape[1:]))
            self._check_columns(batch.shape)
            sample = sample or TableSample(math.prod(self.centre.shape))
            sample.add(self._as_table(batch))
        if sample is None or not sample.rows:
            raise ValueError("`adapt` needs at least one row. Received: no rows")

        placeholders, tiny = placeholders_in(sample), np.finfo(self.dtype).tiny
        scales = scales_of(sample, placeholders)
        # XLA takes a number below `tiny` for 0, and divides by way of the reciprocal.
        scales = scales._replace(spread=np.clip(scales.spread, tiny, 1 / tiny))
        for variable, value in zip(self.weights, scales, strict=True):
            variable.assign(value.reshape(variable.shape).astype(self.dtype))

        names = reading.column_names(data) if len(self.axis) == 1 else None
        name_of = names.__getitem__ if names else self._place_of
        shares, codes = sample.missing / sample.rows, placeholders.astype(self.dtype)
        for line in report.findings(shares, codes, name_of):
            print(f"{type(self).__name__} found {line}")

    def call(self, inputs: Any) -> Any:
        """Scale the inputs."""
        self._check_columns(inputs.shape)
        if not (self._is_adapted() or data_layer.is_inferring_shapes()):
            raise ValueError(
                f"The layer {self.name!r} has not been adapted. Call its `adapt` on "
                "the training rows first, or load its weights."
            )
        # In `tf.data`, this is TensorFlow whatever Keras' backend is.
        xp, x = self.backend.numpy, self.backend.cast(inputs, self.dtype)
        kept = self._kept_axes(len(x.shape))
        shape = [1] * len(x.shape)
        for axis, size in zip(kept, self.centre.shape, strict=False):
            shape[axis] = size
        centre, spread, below, above = (
            xp.reshape(self.convert_weight(v.value), shape) for v in self.weights
        )

        is_missing = xp.logical_not(xp.isfinite(x))
        for value in self.missing_values:
            is_missing = xp.logical_or(is_missing, xp.equal(x, value))
        z = (xp.where(is_missing, centre, x) - centre) / spread
        z = xp.clip(z, -_FARTHEST, _FARTHEST)
        reach = xp.where(z < 0, -below, above)
        reaches = z / reach
        growth = xp.log(xp.maximum(reaches, 1.0))
        result = xp.where(reaches <= 1, z, reach * (1 + growth / (1 + growth)))

        if not self.indicators:
            return result
        both = [result, self.backend.cast(is_missing, self.dtype)]
        if len(shape) == 1:
            return xp.stack(both, 1)
        return xp.concatenate(both, max(kept, default=-1))

    def compute_output_shape(
        self, input_shape: Sequence[int | None]
    ) -> tuple[int | None, ...]:
        """Return the inputs' shape, with twice the columns if there are indicators."""
        self._check_columns(input_shape)
        shape = list(input_shape)
        if self.indicators:
            shape += [1] * (len(shape) == 1)
            axis = max(self._kept_axes(len(shape)), default=-1)
            shape[axis] = (size := shape[axis]) and 2 * size
        return tuple(shape)

    def get_config(self) -> dict[str, Any]:
        """Return the arguments, for saving."""
        return super().get_config() | {
            "axis": list(self.axis),
            "missing_values": list(self.missing_values),
            "indicators": self.indicators,
        }

    def _is_adapted(self) -> bool:
        if not (self._is_known_adapted or internals.is_detached(self.spread)):
            (spread,) = internals.held_values([self.spread])
            with rows.eagerly():
                if ops.is_concrete(spread):
                    is_set = keras.ops.convert_to_numpy(spread).all()
                    self._is_known_adapted = bool(is_set)
        return self._is_known_adapted

    def _kept_axes(self, rank: int) -> list[int]:
        """Return the axes of the columns. A vector has none, and is one column."""
        if rank == 1 and self.axis == (-1,):
            return []
        kept = sorted({axis % rank for axis in self.axis if -rank <= axis < rank} - {0})
        if len(kept) < len(self.axis):
            raise ValueError(
                "`axis` must name distinct axes of the inputs, and not that of the "
                f"rows. Received: axis={self.axis}, and inputs with {rank} axes"
            )
        return kept

    def _columns_of(self, shape: Sequence[int | None]) -> tuple[int | None, ...]:
        columns = tuple(shape[axis] for axis in self._kept_axes(len(shape)))
        return columns or (1,) * len(self.axis)

    def _check_columns(self, shape: Sequence[int | None]) -> None:
        if not self.built:
            return
        pairs = zip(self._columns_of(shape), self.centre.shape, strict=True)
        if any(size not in (None, own) for size, own in pairs):
            count = " x ".join(map(str, self.centre.shape))
            raise ValueError(
                f"The layer {self.name!r} was built or adapted for {count} column(s), "
                f"on axis {self.axis}. Received: inputs of shape {tuple(shape)}"
            )

    def _as_table(self, batch: np.ndarray) -> np.ndarray:
        """Return a row for each place on the other axes. NaN marks what is missing."""
        kept = self._kept_axes(batch.ndim)
        table = np.moveaxis(batch, kept, range(-len(kept), 0))
        table = table.reshape(-1, math.prod(self.centre.shape))
        is_code = np.isin(table, np.array(self.missing_values, self.dtype))
        return np.where(np.isfinite(table) & ~is_code, table, np.nan)

    def _place_of(self, column: int) -> str:
        place = tuple(map(int, np.unravel_index(column, self.centre.shape or (1,))))
        return str(place if len(place) > 1 else place[0])


def _axes(axis: Any) -> tuple[int, ...]:
    axes = () if axis is None else axis if isinstance(axis, list | tuple) else (axis,)
    if not all(isinstance(each, int | np.integer) and each != 0 for each in axes):
        raise _checks.rejected(
            "axis", "None, or one or more integers other than 0", axis
        )
    return tuple(map(int, axes))


def _numbers(values: Any) -> tuple[float, ...]:
    given = list(values) if isinstance(values, Iterable) else [values]
    if not all(isinstance(value, Real) for value in given):
        raise _checks.rejected("missing_values", "a number, or a list of them", values)
    return tuple(float(value) for value in given if math.isfinite(value))
