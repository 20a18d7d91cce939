"""A made-up table, trained over a wide range of rates with `rate_cap` and without."""

from typing import Any

import keras
import numpy as np

from keras_clipada import ClipAdam
from keras_clipada.experiments.toy._restarting import restarter

_ROWS, _BATCH, _EPOCHS, _FEATURES = 4096, 64, 10, 8
_RATES = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)
_KERAS, _OURS = "Adam(global_clipnorm=1)", 'ClipAdam(rate_cap="auto")'


def compare_rates(figure: Any) -> None:
    """Print and draw the test loss at each rate."""
    print(
        f"A table of {_ROWS:,} rows, a dense net, and a rate that decays in {_EPOCHS} "
        "epochs.\nSquared error on other rows. The noise alone is 0.25.\n"
    )
    losses = {
        _KERAS: _losses(keras.optimizers.Adam(global_clipnorm=1)),
        _OURS: _losses(ClipAdam(clip_level="auto", rate_cap="auto")),
    }
    row = "{:<12}" + "{:>28}" * len(losses)
    print(row.format("first rate", *losses))
    for rate, *each in zip(_RATES, *losses.values(), strict=True):
        print(row.format(rate, *(f"{loss:.3f}" for loss in each)))
    axes = figure.subplots()
    axes.semilogx(_RATES, losses[_KERAS], "o--", label=_KERAS, zorder=3)
    axes.semilogx(_RATES, losses[_OURS], "o-", label=_OURS, lw=3)
    axes.set(xlabel="learning rate at the start", ylabel="test loss", ylim=(0, None))
    axes.legend(frameon=False)


def _table(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    x = rng.normal(size=(_ROWS, _FEATURES)).astype("float32")
    y = np.sin(2 * x[:, 0]) + np.abs(x[:, 1]) + x[:, 2] * x[:, 3]
    return x, (y + rng.normal(size=_ROWS) / 2).astype("float32")


def _losses(optimizer: keras.optimizers.Optimizer) -> list[float]:
    """Return the test loss at each rate."""
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    training, test = _table(rng), _table(rng)
    hidden = [keras.layers.Dense(64, "relu") for _ in range(3)]
    model = keras.Sequential(
        [keras.Input((_FEATURES,)), *hidden, keras.layers.Dense(1)]
    )
    model.compile(optimizer, "mse")
    restart = restarter(model)

    def loss(rate: float) -> float:
        restart()
        decay = keras.callbacks.LearningRateScheduler(
            lambda epoch: rate * (1 - epoch / _EPOCHS)
        )
        model.fit(*training, _BATCH, _EPOCHS, verbose=0, callbacks=[decay])
        return model.evaluate(*test, _ROWS, verbose=0)

    return list(map(loss, _RATES))
