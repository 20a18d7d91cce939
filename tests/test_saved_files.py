"""Files that a release wrote, each on one backend, resume on every backend.

Keras loads optimizer state by position, so these hold the order of our variables.
Never rewrite them. `python tests/test_saved_files.py NAME` writes those of a new case;
run it with the oldest Keras that is supported. `test_auto_format.py` has the files with
an older state of "auto".
"""

import sys
from pathlib import Path

import keras
import pytest
from helpers import (
    assert_close,
    built,
    everything,
    fit,
    make,
    once,
    portable_but,
    small_model,
)

from keras_clipada import Clipped, QuantileClipLevel, WarmupLinearDecay

SAVED = Path(__file__).parent / "saved"
EPOCHS = 4


def adam():
    optimizer = make(
        "ClipAdamW",
        WarmupLinearDecay(0.05, 30),
        clip_level="auto",
        gradient_accumulation_steps=3,
    )
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def wrapped():
    inner = keras.optimizers.AdamW(0.05, gradient_accumulation_steps=3, amsgrad=True)
    inner.exclude_from_weight_decay(var_names=["bias"])
    return Clipped(inner, clip_level="auto")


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
    "adam-auto-2-from-jax": adam,
    "adagrad-from-tensorflow": lambda: make(
        "ClipRAdaGradD", clip_level=QuantileClipLevel(0.4, 1.5), beta_1=0.5
    ),
    "delayed-adam-from-torch": lambda: make(
        "ClipRAdamD", 0.002, accumulator_mode="variable", use_ema=True
    ),
    "wrapped-adamw-auto-2-from-torch": wrapped,
    "fine-tuning-from-torch": fine_tuning,
    # These two have the note of what their state means.
    "noted-from-torch": lambda: make("ClipRAdamD", clip_level="auto", use_ema=True),
    "noted-wrapped-from-torch": wrapped,
    "tracking-from-torch": lambda: make("ClipAdam", 0.05, track_variables=True),
}


def trained(case):
    model = small_model(CASES[case]())
    fit(model, epochs=EPOCHS)
    return model


@pytest.mark.parametrize("case", portable_but(CASES, "delayed-adam-from-torch"))
def test_saved_files_resume_as_if_training_had_not_stopped(case):
    whole, loaded = trained(case), keras.saving.load_model(SAVED / f"{case}.keras")
    from_weights = built(CASES[case]())
    from_weights.load_weights(SAVED / f"{case}.weights.h5")
    assert_close(everything(from_weights), everything(loaded), 0)
    # A file from JAX asks for compilation, which takes PyTorch half a minute.
    loaded.jit_compile = whole.jit_compile
    fit(whole, epochs=2)
    fit(loaded, epochs=2)
    assert_close(everything(loaded), everything(whole), 1e-4)


@once
def test_a_file_saved_after_assigning_global_clipnorm_opens_and_clips_there():
    """It is from a release that ignored the assignment, and so trained with "auto"."""
    whole = small_model(make("ClipAdam", 0.05, clip_level="auto"))
    fit(whole, epochs=EPOCHS)
    loaded = keras.saving.load_model(SAVED / "assigned-global-clipnorm.keras")
    assert_close(everything(loaded), everything(whole), 1e-4)
    assert (loaded.optimizer.clip_level, loaded.optimizer.clip_mode) == (0.01, "global")


if __name__ == "__main__":
    model = trained(sys.argv[1])
    model.save(SAVED / f"{sys.argv[1]}.keras")
    model.save_weights(SAVED / f"{sys.argv[1]}.weights.h5")
