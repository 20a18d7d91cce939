"""Keras 3 optimizers that keep training stable under heavy-tailed gradient noise."""

# First, so that a missing backend is reported with its install command.
from keras_clipada import _backends as _backends
from keras_clipada import theory
from keras_clipada._clipping.levels import QuantileClipLevel, RelativeClipLevel
from keras_clipada.diagnostics.clip_rows import ClipRows
from keras_clipada.diagnostics.guard import NonFiniteGuard
from keras_clipada.diagnostics.monitor import ClipMonitor
from keras_clipada.diagnostics.noise import gradient_noise
from keras_clipada.diagnostics.outliers import gradient_outliers
from keras_clipada.diagnostics.tails import tail_metrics
from keras_clipada.layers import RobustNormalization
from keras_clipada.metrics import MatthewsCorrelation
from keras_clipada.optimizers.adagrad import (
    AdaGrad,
    AdaGradD,
    ClipAdaGrad,
    ClipAdaGradD,
    ClipRAdaGrad,
    ClipRAdaGradD,
    RAdaGrad,
    RAdaGradD,
)
from keras_clipada.optimizers.adam import (
    ClipAdam,
    ClipAdamW,
    ClipRAdam,
    ClipRAdamD,
    RAdamD,
)
from keras_clipada.optimizers.clipped import Clipped
from keras_clipada.optimizers.multipliers import layerwise_decay
from keras_clipada.optimizers.sgd import ClipSGD
from keras_clipada.schedules import WarmupLinearDecay

__version__ = "0.1.0"

__all__ = [
    "AdaGrad",
    "AdaGradD",
    "ClipAdaGrad",
    "ClipAdaGradD",
    "ClipAdam",
    "ClipAdamW",
    "ClipMonitor",
    "ClipRAdaGrad",
    "ClipRAdaGradD",
    "ClipRAdam",
    "ClipRAdamD",
    "ClipRows",
    "ClipSGD",
    "Clipped",
    "MatthewsCorrelation",
    "NonFiniteGuard",
    "QuantileClipLevel",
    "RAdaGrad",
    "RAdaGradD",
    "RAdamD",
    "RelativeClipLevel",
    "RobustNormalization",
    "WarmupLinearDecay",
    "gradient_noise",
    "gradient_outliers",
    "layerwise_decay",
    "tail_metrics",
    "theory",
]
