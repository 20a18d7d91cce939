"""What is particular to saving `Clipped`. `test_resuming.py` has the rest."""

import contextlib
import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    built,
    count,
    everything,
    fit,
    once,
    reloaded,
    small_model,
    values,
)
from helpers.inner import INNER

from keras_clipada import Clipped

Adam = keras.optimizers.Adam


@once
@pytest.mark.parametrize("name", INNER)
def test_every_inner_optimizer_resumes_exactly(name, tmp_path):
    model = small_model(Clipped(INNER[name](0.01), clip_level="auto"))
    fit(model, epochs=2)
    resumed = reloaded(model, tmp_path)
    fit(model)
    fit(resumed)
    assert_close(everything(resumed), everything(model), 0)


@once
@pytest.mark.parametrize("name", INNER)
def test_a_file_names_no_class_that_only_pytorch_has(name):
    config = Clipped(INNER[name](0.01)).get_config()
    assert "torch" not in json.dumps(config)


@pytest.mark.parametrize("scales_loss", [False, True])
def test_a_checkpoint_of_the_plain_optimizer_loads_into_the_wrapper(
    scales_loss, tmp_path
):
    def around(optimizer):
        return (
            keras.optimizers.LossScaleOptimizer(optimizer) if scales_loss else optimizer
        )

    inners = Adam(0.05), Adam(0.05)
    plain = small_model(around(inners[0]))
    fit(plain)
    plain.save_weights(tmp_path / "plain.weights.h5")
    rescued = small_model(around(Clipped(inners[1])))
    # Keras starts its own loss scale afresh, and says so.
    warning = pytest.warns(UserWarning, match="loss_scale_optimizer")
    with warning if scales_loss else contextlib.nullcontext():
        rescued.load_weights(tmp_path / "plain.weights.h5")
    assert_close(*(values(inner.variables) for inner in inners), 0)
    assert count(inners[1].iterations) == 4


def test_the_slots_are_in_a_file_once(tmp_path):
    def numbers(optimizer):
        built(optimizer).save(tmp_path / "model.keras")
        items = []
        with zipfile.ZipFile(tmp_path / "model.keras") as archive:
            path = archive.extract("model.weights.h5", tmp_path)
        with h5py.File(path) as file:
            file.visititems(lambda name, item: items.append((name, item)))
            # The notes of what the state means, and of the settings, are text.
            arrays = [x for n, x in items if not n.endswith(("layout", "settings"))]
            return sum(getattr(x, "size", 0) for x in arrays)

    optimizer = Clipped(Adam())
    scalars = len(optimizer.variables) - len(optimizer.inner_optimizer.variables)
    assert numbers(optimizer) == numbers(Adam()) + scalars


def test_another_kind_of_level_is_warned_of_and_the_slots_still_load(tmp_path):
    saved, fresh = (
        small_model(Clipped(Adam())),
        built(Clipped(Adam(), clip_level="auto")),
    )
    fit(saved)
    saved.save_weights(tmp_path / "model.weights.h5")
    with pytest.warns(UserWarning, match="level and counts were not loaded"):
        fresh.load_weights(tmp_path / "model.weights.h5")
    inners = (model.optimizer.inner_optimizer for model in (saved, fresh))
    assert_close(*(values(inner.variables) for inner in inners), 0)


def test_set_weights_takes_what_variables_gives():
    optimizer = built(Clipped(Adam(), clip_level="auto")).optimizer
    arrays = [np.full(v.shape, i) for i, v in enumerate(optimizer.variables)]
    optimizer.set_weights(arrays)
    assert_close(values(optimizer.variables), arrays, 0)
    with pytest.raises(ValueError, match="Received: 1 arrays"):
        optimizer.set_weights(arrays[:1])


def test_numpy_arguments_round_trip(tmp_path):
    half = np.float32(0.5)
    inner = Adam(beta_1=half, epsilon=half, weight_decay=half)
    built(Clipped(inner, clip_level=half)).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    inner = loaded.inner_optimizer
    assert {loaded.clip_level, inner.beta_1, inner.epsilon, inner.weight_decay} == {0.5}
