"""The objects that a user can pass as `clip_level`."""

from typing import Any, TypeAlias

import keras

from keras_clipada import _checks

MovingLevel: TypeAlias = (
    keras.optimizers.schedules.LearningRateSchedule | keras.Variable
)


@keras.saving.register_keras_serializable("keras_clipada")
class QuantileClipLevel:
    """A clip level of `factor` times a running quantile of the gradient norm.

    There is one level for each norm that `clip_mode` takes. Rescaling the loss
    rescales the level with it. The first two non-zero norms are only observed: their
    gradients count as zero. The estimate starts from the smallest of the first three,
    and after the t-th norm its logarithm moves by

        max(0.05, 1 / sqrt(t)) * (quantile - [norm <= estimate])

    So it is slow: at quantile 0.9 it takes 1,242 steps to come within a factor of two
    of a norm that has fallen a thousandfold.

    Do not use it with a rare class. The few batches that hold one have the largest
    norms, so they are clipped, and the model learns to never predict that class.

    Args:
        quantile: Between 0 and 1. With `factor=1`, about `1 - quantile` of the steps
            are clipped.
        factor: A positive multiplier.

    Examples:
        >>> from keras_clipada import ClipAdam, QuantileClipLevel
        >>> optimizer = ClipAdam(clip_level=QuantileClipLevel(0.9))
    """

    def __init__(self, quantile: float, factor: float = 1.0) -> None:
        self.quantile = _checks.number("quantile", quantile, "(0, 1)")
        self.factor = _checks.number("factor", factor, "(0, inf)")

    def get_config(self) -> dict[str, Any]:
        """Return the arguments, for saving."""
        return {"quantile": self.quantile, "factor": self.factor}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "QuantileClipLevel":
        """Return the level that `get_config` describes."""
        return cls(**config)

    def __repr__(self) -> str:
        return f"QuantileClipLevel({self.quantile}, factor={self.factor})"


@keras.saving.register_keras_serializable("keras_clipada")
class RelativeClipLevel:
    """A clip level in proportion to the weights: `ratio * max(|weights|, floor)`.

    The norm of the weights covers what `clip_mode` covers. With `clip_mode="unit"`,
    this is adaptive gradient clipping (AGC, arXiv:2102.06171). It keeps no state, and
    costs one more pass over the weights.

    Args:
        ratio: The largest norm of a gradient, as a share of the weights' norm.
        floor: A smaller norm of the weights counts as this. It lets weights that start
            at zero move.

    Examples:
        >>> from keras_clipada import ClipSGD, RelativeClipLevel
        >>> optimizer = ClipSGD(clip_level=RelativeClipLevel(0.01), clip_mode="unit")
    """

    def __init__(self, ratio: float = 0.01, floor: float = 1e-3) -> None:
        self.ratio = _checks.number("ratio", ratio, "(0, inf)")
        self.floor = _checks.number("floor", floor, "[0, inf)")

    def get_config(self) -> dict[str, Any]:
        """Return the arguments, for saving."""
        return {"ratio": self.ratio, "floor": self.floor}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "RelativeClipLevel":
        """Return the level that `get_config` describes."""
        return cls(**config)

    def __repr__(self) -> str:
        return f"RelativeClipLevel({self.ratio}, floor={self.floor})"
