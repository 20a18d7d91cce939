"""LoRA's adapters go on learning after Keras has loaded them as zeros."""

import keras
import numpy as np
import pytest
from helpers import assert_close, count, fit, once, reloaded, values

from keras_clipada import ClipAdam, ClipRAdaGradD, WarmupLinearDecay

layers = keras.layers
RNG = np.random.default_rng(0)
X = RNG.normal(size=(128, 8)).astype("float32")
Y = X @ RNG.normal(size=(8, 4)).astype("float32")
EPOCHS = 30
OPTIMIZERS = {
    "adam": lambda: ClipAdam(
        WarmupLinearDecay(0.05, 8 * EPOCHS), beta_1=0, accumulator_mode="factored"
    ),
    "adagrad": lambda: ClipRAdaGradD(accumulator_mode="factored"),
}


class Late(keras.Model):
    """Keras loads attributes by the alphabet, so this layer follows the optimizer."""

    def __init__(self):
        super().__init__()
        self.top = layers.Dense(4, use_bias=False)

    def call(self, x):
        return self.top(x)


def plain():
    return keras.Sequential([keras.Input((8,)), layers.Dense(4, use_bias=False)])


def adapted(make_model, optimizer):
    keras.utils.set_random_seed(0)
    (model := make_model())(X)
    model.layers[0].enable_lora(4)
    model.compile(optimizer, "mse")
    return model


def stop(epoch, logs):
    if epoch == 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("name", "make_model"), [("adam", plain), ("adagrad", plain), ("adam", Late)]
)
def test_backup_and_restore_goes_on_learning(name, make_model, tmp_path):
    def run(*others):
        model = adapted(make_model, OPTIMIZERS[name]())
        callbacks = [keras.callbacks.BackupAndRestore(str(tmp_path)), *others]
        return model, fit(model, (X, Y), epochs=EPOCHS, callbacks=callbacks)

    unbroken = run()[1].history["loss"]
    with pytest.raises(KeyboardInterrupt):
        run(keras.callbacks.LambdaCallback(on_epoch_begin=stop))
    model, resumed = run()
    assert resumed.epoch[0] == 2
    assert count(model.optimizer.iterations) == 8 * EPOCHS
    # Dead adapters gain nothing. New ones start small, so they lag a little.
    gain = unbroken[2] - unbroken[-1]
    assert resumed.history["loss"][-1] < unbroken[-1] + gain / 20


@once
@pytest.mark.parametrize(
    ("make_layer", "x"),
    [
        (lambda: layers.Dense(3), X),
        (lambda: layers.EinsumDense("ab,bcd->acd", (2, 3)), X),
        (lambda: layers.Conv1D(3, 2), X.reshape(-1, 4, 2)),
        (lambda: layers.Embedding(2, 3), np.int32(X > 0)),
    ],
)
@pytest.mark.parametrize("way", ["load_model", "before compile"])
def test_each_kind_of_adapter_keeps_its_output_and_moves(make_layer, x, way, tmp_path):
    def new():
        model = keras.Sequential([keras.Input(x.shape[1:]), make_layer()])
        model.layers[0].enable_lora(2)
        return model

    (saved := new()).compile(ClipAdam(0.05, beta_1=0), "mse")
    data = x, np.ones((len(x), *saved.output_shape[1:]), "float32")
    fit(saved, data)
    model = reloaded(saved, tmp_path)
    if way == "before compile":
        (model := new()).load_weights(tmp_path / "model.keras")
        model.compile(ClipAdam(0.05, beta_1=0), "mse")
    assert_close(values([model(x)]), values([saved(x)]))
    fit(model, data)
    adapters = values(w for w in model.trainable_weights if "lora" in w.name)
    assert [adapter.any() for adapter in adapters] == [True, True]
