"""Metrics."""

from typing import Any

import keras
from keras import ops

from keras_clipada import _checks
from keras_clipada._keras import model_internals
from keras_clipada._types import Tensor


@keras.saving.register_keras_serializable("keras_clipada")
class MatthewsCorrelation(keras.metrics.Metric):
    """The Matthews correlation of a binary classifier: CoLA's score.

    It runs from -1 to 1, and is 0 when the labels or the predictions are all alike.
    With two outputs a row, the larger is the prediction. Labels are 0 and 1, or
    one-hot.

    Args:
        name: The name in the logs.
        dtype: The type of the result.
        threshold: With one output a row, class 1 is predicted above this. Use 0 if
            that output is a logit.

    Examples:
        >>> from keras_clipada import MatthewsCorrelation
        >>> metric = MatthewsCorrelation()
        >>> round(float(metric([1, 1, 0, 0], [0.9, 0.2, 0.1, 0.3])), 3)
        0.577
    """

    def __init__(
        self,
        name: str = "matthews_correlation",
        dtype: str | None = None,
        *,
        threshold: float = 0.5,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.threshold = _checks.number("threshold", threshold, "(-inf, inf)")
        self._counts = self.add_variable((4,), "zeros", dtype="float32", name="counts")
        model_internals.mark_higher_as_better(self)

    def update_state(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> None:
        """Add a batch to the confusion counts."""
        actual = _is_positive("y_true", y_true, 0.5)
        predicted = _is_positive("y_pred", y_pred, self.threshold)
        cells = ops.one_hot(2 * actual + predicted, 4, dtype="float32")
        if sample_weight is not None:
            weights = ops.cast(ops.convert_to_tensor(sample_weight), "float32")
            cells = cells * ops.reshape(weights, (-1, 1))
        self._counts.assign_add(ops.sum(cells, axis=0))

    def result(self) -> Tensor:
        """Return the correlation over the batches so far."""
        # As shares, the product of four sums cannot overflow.
        shares = ops.divide_no_nan(self._counts, ops.sum(self._counts))
        tn, fp, fn, tp = ops.unstack(shares, num=4)
        spread = ops.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
        return ops.cast(ops.divide_no_nan(tp * tn - fp * fn, spread), self.dtype)

    def get_config(self) -> dict[str, Any]:
        """Return the arguments, for saving."""
        return super().get_config() | {"threshold": self.threshold}


def _is_positive(name: str, values: Tensor, threshold: float) -> Tensor:
    values = ops.cast(ops.convert_to_tensor(values), "float32")
    shape = tuple(values.shape)
    if shape[1:] == (2,):
        return ops.cast(values[:, 1] > values[:, 0], "int32")
    if shape[1:] in ((), (1,)):
        return ops.cast(ops.reshape(values, (-1,)) > threshold, "int32")
    raise ValueError(
        f"`{name}` must have one or two values a row. Received: {name}.shape={shape}"
    )
