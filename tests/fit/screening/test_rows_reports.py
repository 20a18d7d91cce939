"""What `ClipRows` does in validation, and what it tells the user."""

import warnings

import keras
import numpy as np
import pytest
from helpers import assert_close
from helpers.dirty import BAD_ROWS, fit_rows, net, spoiled, table

from keras_clipada import ClipAdam, ClipRows, gradient_outliers


def test_validation_loses_only_its_non_finite_rows(either_path):
    x, y = table()
    x[5, 0], y[6] = -999, 1e4
    good = np.setdiff1d(np.arange(len(x)), BAD_ROWS)
    model = net(metrics=["mae"])
    dirty = spoiled(x, rows=BAD_ROWS[:2]), spoiled(y, np.inf, BAD_ROWS[2:])
    history = fit_rows(model, *table(), validation_data=dirty)
    errors = np.float64(keras.ops.convert_to_numpy(model(x[good]))) - y[good]
    assert (history["rows_left_out"], history["val_rows_left_out"]) == ([0], [4])
    assert_close(history["val_loss"], [np.mean(errors**2)])
    assert_close(history["val_mae"], [np.mean(abs(errors))])


def test_early_stopping_and_a_csv_log_get_the_numbers(tmp_path):
    x, y = table()
    others = [
        keras.callbacks.EarlyStopping(),
        keras.callbacks.CSVLogger(tmp_path / "log"),
    ]
    options = {"epochs": 3, "validation_data": (spoiled(x), y), "callbacks": others}
    history = fit_rows(net(), spoiled(x, rows=[3]), y, **options)
    assert (history["rows_left_out"], history["val_rows_left_out"]) == (
        [1] * 3,
        [4] * 3,
    )
    assert "rows_clipped,rows_left_out" in (tmp_path / "log").read_text()


def test_evaluate_takes_it_too(capsys):
    (x, y), model = table(), net()
    good = np.setdiff1d(np.arange(len(x)), BAD_ROWS)
    loss = model.evaluate(spoiled(x), y, verbose=0, callbacks=ClipRows())
    assert "left out 4 of 112 validation rows (3.6%)" in capsys.readouterr().out
    assert_close([loss], [model.evaluate(x[good], y[good], verbose=0)])
    with pytest.raises(ValueError, match="None of the 112 rows"):
        model.evaluate(x, y * np.nan, verbose=0, callbacks=ClipRows())


def test_the_summary_gives_each_reason_and_starts_anew_with_each_fit(capsys):
    x, y = table(rows=200)
    x[0, 0], x[1:3, 1], y[3:6], y[6:10] = np.nan, -999, 1e30, 1e4
    model, callback = net(), ClipRows()
    for _ in range(2):
        model.fit(x, y, 200, epochs=2, verbose=0, callbacks=callback)
        *causes, summary = capsys.readouterr().out.splitlines()
        assert "The input has NaN in column 0" in causes[0]
        assert "The target has numbers up to 1e+30" in causes[1]
        assert summary == (
            "ClipRows left out 12 of 400 training rows (3%): 2 with a NaN or an "
            "infinity in the data, 6 for which the model or the loss gave a NaN or an "
            "infinity, 4 with wild features. It clipped the wild loss of 8 (2%)."
        )
    model.fit(*table(rows=200), 200, verbose=0, callbacks=callback)
    assert capsys.readouterr().out == ""


def test_with_no_good_row_the_losses_are_nan_and_it_warns_once():
    x, y = table()
    options = {"epochs": 2, "validation_data": (x * np.nan, y)}
    with pytest.warns(RuntimeWarning, match="must be wrong") as caught:
        history = fit_rows(net(metrics=["mae"]), x, y * np.nan, **options)
    assert sum("ClipRows" in str(warning.message) for warning in caught) == 2
    assert history["rows_left_out"] == history["val_rows_left_out"] == [112, 112]
    assert np.isnan([history[name] for name in ("loss", "mae", "val_loss")]).all()


@pytest.mark.parametrize("cause", ["rate", "weights"])
def test_a_model_that_has_diverged_is_not_taken_for_bad_rows(cause):
    x, y = table(rows=640)
    model = net(optimizer=keras.optimizers.SGD(1e4))
    if cause == "weights":
        model.weights[-1].assign([np.nan])
    with warnings.catch_warnings(record=True, action="always") as caught:
        history = fit_rows(model, x, y, epochs=2, validation_data=(x, y))
    (message,) = [str(w.message) for w in caught if "The model " in str(w.message)]
    assert ("has diverged" if cause == "rate" else "bias' has NaN") in message
    assert history["rows_left_out"] == history["val_rows_left_out"] == [0, 0]
    assert np.isnan(history["loss"] + history["val_loss"]).all()


def test_terminate_on_nan_ends_a_run_that_has_diverged_and_no_other():
    x, y = table(rows=640)
    for rate, epochs in [(1e4, 1), (0.01, 3)]:
        model, stop = (
            net(optimizer=keras.optimizers.SGD(rate)),
            keras.callbacks.TerminateOnNaN(),
        )
        with warnings.catch_warnings(action="ignore"):
            history = fit_rows(
                model, spoiled(x, rows=range(160)), y, epochs=3, callbacks=[stop]
            )
        assert len(history["loss"]) == epochs


def test_an_optimizer_that_skips_many_steps_names_the_callback():
    x, y = table(rows=800)
    for rows, names_it in [([0], False), (range(0, 800, 80), True)]:
        with pytest.warns(RuntimeWarning, match="has skipped") as caught:
            net(optimizer=ClipAdam()).fit(spoiled(x, rows=rows), y, 16, verbose=0)
        assert any("ClipRows" in str(w.message) for w in caught) == names_it


def test_gradient_outliers_mixes_bad_rows_that_lie_together_as_fit_would():
    x, y = table(rows=512)
    options = {"clip_rows": ClipRows(), "verbose": False}
    report = gradient_outliers(net(), spoiled(x, -999, range(20)), y, **options)
    assert report.left_out.tolist() == list(range(20))


def test_gradient_outliers_names_the_rows_that_it_would_touch():
    x, y = table()
    x, y = spoiled(spoiled(x), -999, [31, 100]), spoiled(y, 1e4, [40])
    model = net(keras.layers.BatchNormalization())
    before = model.get_weights()
    report = gradient_outliers(model, x, y, clip_rows=ClipRows(), verbose=False)
    assert (report.left_out.tolist(), report.clipped.tolist()) == (BAD_ROWS, [40])
    assert "ClipRows would leave out 4 rows (0, 31, 70, 100), and clip 1 (40)." in repr(
        report
    )
    assert_close(model.get_weights(), before, 0)
    with pytest.raises(ValueError, match="`clip_rows` must be"):
        gradient_outliers(model, x, y, clip_rows=True)
