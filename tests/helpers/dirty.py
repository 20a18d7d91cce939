"""A fit with `ClipRows` on dirty rows, beside a plain fit on the rows that are good."""

import keras
import numpy as np

from helpers import assert_close, values
from keras_clipada import ClipRows, ClipSGD

BATCH = 32
# In the first, the last and a short batch, and on either half of a batch.
BAD_ROWS = [0, 31, 70, 100]


def table(rows=3 * BATCH + 16, features=4):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, features)).astype("float32")
    return x, (x[:, :1] + rng.normal(size=(rows, 1))).astype("float32")


def spoiled(array, value=np.nan, rows=BAD_ROWS):
    """Return a copy with `value` as the first entry of these rows."""
    array = array.copy()
    array.reshape(len(array), -1)[rows, 0] = value
    return array


def net(*front, optimizer=None, loss="mse", outputs=1, activation=None, **options):
    """SGD shows any error in the size of a gradient, which Adam would hide."""
    layers = [keras.layers.Dense(8, "relu"), keras.layers.Dense(outputs, activation)]
    model = keras.Sequential([keras.Input((4,)), *front, *layers])
    model.compile(optimizer or keras.optimizers.SGD(0.02), loss, **options)
    return model


def compiled(model, loss="mse", **options):
    model.compile(keras.optimizers.SGD(0.02), loss, **options)
    return model


def twice(make):
    """Return two models that start alike."""
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        models.append(make())
    return models


def fit_rows(model, x, y=None, batch=BATCH, callbacks=(), **options):
    options = {"batch_size": batch, "shuffle": False, "verbose": 0} | options
    return model.fit(x, y, callbacks=[*callbacks, ClipRows()], **options).history


def fit_plain(model, x, y, batch=BATCH, **options):
    return model.fit(x, y, batch, shuffle=False, verbose=0, **options).history


def fit_good(model, data, bad_rows=BAD_ROWS, batch=BATCH):
    """Fit on the same batches without their bad rows. No callback takes part."""
    rows = np.arange(len(keras.tree.flatten(data)[0]))
    kept = [np.setdiff1d(rows[i : i + batch], bad_rows) for i in rows[::batch]]
    batches = [
        keras.tree.map_structure(lambda a, k=k: a[k], data) for k in kept if len(k)
    ]
    options = {"steps_per_epoch": len(batches), "shuffle": False, "verbose": 0}
    return model.fit((b for b in batches), **options).history


def assert_trains_as_without_bad_rows(
    make, data, bad_rows=BAD_ROWS, tolerance=1e-5, batch=BATCH, **options
):
    model, reference = twice(make)
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    history = fit_rows(model, x, y, batch, sample_weight=weights, **options)
    expected = fit_good(reference, data, bad_rows, batch)
    assert history["rows_left_out"] == [len(bad_rows)]
    assert history["rows_clipped"] == [0]
    assert_close(values(model.weights), values(reference.weights), tolerance)
    assert_close([history[name] for name in expected], expected.values(), tolerance)
    return model


def assert_no_harm(make, x, y, batch=BATCH, **options):
    model, reference = twice(make)
    history = fit_rows(model, x, y, batch, **options)
    expected = fit_plain(reference, x, y, batch, **options)
    assert not any(history["rows_left_out"] + history["rows_clipped"])
    assert_close(values(model.weights), values(reference.weights))
    assert_close([history[name] for name in expected], expected.values())


def assert_replicas_equal_one_device(scope, rows=112):
    """Fit and validate in `scope`, beside one device that gets only the good rows."""

    def make():
        keras.utils.set_random_seed(0)
        return net(optimizer=ClipSGD(0.05), metrics=["mae"])

    x, y = table(rows)
    bad_rows = [0, 1, 31, 70]
    with scope():
        model = make()
        validation = spoiled(x, rows=bad_rows), y
        history = fit_rows(
            model, spoiled(x, -999, bad_rows), y, validation_data=validation
        )
    reference = make()
    fit_good(reference, (x, y), bad_rows)
    assert history["rows_left_out"] == history["val_rows_left_out"] == [4]
    assert_close(values(model.weights), values(reference.weights))
    errors = np.delete(keras.ops.convert_to_numpy(reference(x)) - y, bad_rows)
    assert_close(history["val_mae"], [np.mean(abs(errors))])
    if rows % 2 == 0:
        assert_close(history["val_loss"], [np.mean(errors**2)])


def fit_with_gaps(part=slice(None), batch=BATCH):
    """All replicas lack as many targets. Only the last has a NaN gradient."""
    x, y = table(128)
    x[[31, 63]] = 0
    y = spoiled(np.hstack([y, -y]), rows=np.arange(128) % 4 < 2)
    keras.utils.set_random_seed(0)
    size = keras.layers.Lambda(lambda x: keras.ops.sqrt(keras.ops.square(x)))
    parts = (
        keras.layers.Dense(4, use_bias=False, name="dense"),
        size,
        keras.layers.Dense(2, name="last"),
    )
    model = keras.Sequential([keras.Input((4,)), *parts])
    model.compile(ClipSGD(0.05), "mse", metrics=["mae"])
    history = fit_rows(model, x[part], y[part], batch)
    return values(model.weights), history


def assert_gaps_as_on_one_device(weights, history):
    expected_weights, expected = fit_with_gaps()
    assert history["targets_missing"] == [64]
    assert history["gradients_mended"] == expected["gradients_mended"] != [0]
    assert_close(weights, expected_weights)
    assert_close(history["mae"], expected["mae"])
