"""The paper's measurement of gradient noise (its section 4 and Figure 2)."""

import warnings
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_clipada import _checks
from keras_clipada.diagnostics import plots
from keras_clipada.diagnostics._gradients import check_model, noise_norms
from keras_clipada.diagnostics._minibatches import minibatches
from keras_clipada.diagnostics._preprocessing import Preprocessed
from keras_clipada.diagnostics.tails import FEWEST_VALUES, TailMetrics, tail_metrics


@dataclass(frozen=True, repr=False, eq=False)
class NoiseReport:
    """What `gradient_noise` returns. Print it, display it, or call `plot()`.

    Attributes:
        norms: The norm of minibatch gradient minus full gradient, for each batch.
        full_norm: The norm of the full gradient.
        batch_size: The number of rows in a batch.
        tails: `tail_metrics(norms)`.
    """

    norms: np.ndarray
    full_norm: float
    batch_size: int
    tails: TailMetrics
    _shortfall: str = ""

    def plot(self, ax: Any = None) -> Any:
        """Draw the histogram against a normal curve, and return the Matplotlib axes."""
        return plots.noise_histogram(self.norms, plots.tail_title(self.tails), ax)

    def _summary(self) -> str:
        return (
            f"Gradient noise in {len(self.norms):,} batches of {self.batch_size}: "
            f"median {np.median(self.norms):.3g}, largest {self.norms.max():.3g}. "
            f"Full gradient: {self.full_norm:.3g}. {self._shortfall}"
        ).strip()

    def __repr__(self) -> str:
        return f"{self._summary()}\n{self.tails}"

    def _repr_html_(self) -> str:
        return f"<p>{self._summary()}</p>{self.tails._repr_html_()}"


def gradient_noise(
    model: keras.Model,
    x: Any,
    y: Any = None,
    batch_size: int | None = None,
    samples: int = 1000,
    seed: int = 0,
    *,
    verbose: bool = True,
) -> NoiseReport:
    """Measure how far minibatch gradients lie from the gradient of all the data.

    The model runs in inference mode: dropout is off and batch normalization uses
    its moving statistics, so the noise is that of sampling alone. A stateful RNN
    starts each batch from zeros. The model's weights, states, metrics and optimizer
    are left as they were. The cost is one pass over the data and `samples` batches;
    the memory is that of a few gradients.

    Args:
        model: A compiled model, whose loss is a mean over rows.
        x: An array, a list or dict of arrays, or a data set of `(x, y)` or
            `(x, y, sample_weight)` batches that has a length: `tf.data.Dataset`,
            `DataLoader` or `PyDataset`. A data set's own batches are the samples,
            those of its usual size. So it should shuffle its rows before it batches
            them: otherwise there is only one pass of samples. A keras-hub task takes
            what its `fit` takes, such as a list of strings.
        y: The targets, if `x` is arrays.
        batch_size: The rows in a batch: 32 for arrays, unless given.
        samples: The number of batches to measure. A batch that comes again is left
            out, and the report says so if that leaves fewer.
        seed: Picks the batches from arrays.
        verbose: Whether to show a progress bar.

    Examples:
        >>> import keras, numpy as np
        >>> from keras_clipada import gradient_noise
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x, y = np.ones((200, 2)), np.arange(200.0)
        >>> noise = gradient_noise(model, x, y, batch_size=8, samples=50, verbose=False)
        >>> noise.norms.shape
        (50,)
    """
    check_model(model)
    samples = _checks.integer("samples", samples, FEWEST_VALUES)
    source = minibatches(x, y, batch_size, _checks.integer("seed", seed, 0))
    source.check_noisy()
    norms, full_norm = noise_norms(model, Preprocessed(model, source), samples, verbose)
    shortfall = ""
    if len(norms) < samples:
        shortfall = (
            f"The batches repeat, and repeats do not count, so there are {len(norms)} "
            f"samples and not {samples}. For more, pass arrays with more rows, or a "
            "data set that shuffles its rows before it batches them."
        )
        if len(norms) < FEWEST_VALUES:
            raise ValueError(f"A report needs {FEWEST_VALUES} samples. {shortfall}")
        warnings.warn(shortfall, stacklevel=2)
    tails = tail_metrics(norms)
    return NoiseReport(np.array(norms), full_norm, source.batch_size, tails, shortfall)
