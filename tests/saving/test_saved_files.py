"""Files that a release wrote, each on one backend, resume on every backend.

Keras loads optimizer state by position, so these hold the order of our variables.
Never rewrite them. In `tests/`, `python -m saving.test_saved_files NAME` writes those
of a new case; run it with the oldest Keras that is supported. `test_auto_format.py` has
the files with an older state of "auto".
"""

import sys

import keras
import pytest
from helpers import (
    SAVED,
    assert_close,
    everything,
    fit,
    make,
    small_model,
)

from keras_clipada import Clipped, QuantileClipLevel, WarmupLinearDecay

EPOCHS = 4


def fine_tuning():
    optimizer = make(
        "ClipAdam",
        0.05,
        clip_level=keras.Variable(0.2, trainable=False),
        clip_mode="unit",
        skip_above=1000,
        learning_rate_multipliers={"hidden/bias": 0, "hidden": 0.5},
    )
    optimizer.weight_decay = keras.Variable(0.1, trainable=False)
    return optimizer


CASES = {
    "adagrad-from-tensorflow": lambda: make(
        "ClipRAdaGradD", clip_level=QuantileClipLevel(0.4, 1.5), beta_1=0.5
    ),
    "delayed-adam-from-torch": lambda: make(
        "ClipRAdamD", 0.002, accumulator_mode="variable", use_ema=True
    ),
    "fine-tuning-from-torch": fine_tuning,
    "auto-3-from-torch": lambda: make("ClipAdam", 0.05, clip_level="auto"),
    "wrapped-auto-3-from-torch": lambda: Clipped(
        keras.optimizers.AdamW(0.05), clip_level="auto", clip_mode="variable"
    ),
    "tracking-from-torch": lambda: make("ClipAdam", 0.05, track_variables=True),
    "factored-adam-from-torch": lambda: make(
        "ClipAdam", 0.05, clip_level="auto", beta_1=0, accumulator_mode="factored"
    ),
    "settings-from-torch": lambda: make("ClipAdamW", WarmupLinearDecay(0.05, 40)),
    "capped-from-torch": lambda: make("ClipRAdaGradD", 3.0, rate_cap="auto"),
    "capped-wrapped-from-torch": lambda: Clipped(
        keras.optimizers.AdamW(1.0), track_variables=True, rate_cap=0.25
    ),
    "factored-adagrad-from-jax": lambda: make(
        "ClipRAdaGradD", b0=0.1, accumulator_mode="factored"
    ),
}


def trained(case):
    model = small_model(CASES[case]())
    fit(model, epochs=EPOCHS)
    return model


@pytest.mark.parametrize("case", CASES)
def test_saved_files_resume_as_if_training_had_not_stopped(case):
    whole, loaded = trained(case), keras.saving.load_model(SAVED / f"{case}.keras")
    from_weights = small_model(CASES[case]())
    from_weights.load_weights(SAVED / f"{case}.weights.h5")
    assert_close(everything(from_weights), everything(loaded), 0)
    # A file from JAX asks for compilation, which takes PyTorch half a minute.
    loaded.jit_compile = whole.jit_compile
    fit(whole, epochs=2)
    fit(loaded, epochs=2)
    assert_close(everything(loaded), everything(whole), 1e-4)


if __name__ == "__main__":
    model = trained(sys.argv[1])
    model.save(SAVED / f"{sys.argv[1]}.keras")
    model.save_weights(SAVED / f"{sys.argv[1]}.weights.h5")
