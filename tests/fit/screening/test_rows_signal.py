"""`ClipRows` keeps wild rows that are real events, and still stops those of dirt."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, KERAS, assert_close, once
from helpers.dirty import compiled, fit_rows, net, spoiled, table, twice

from keras_clipada import ClipAdam, ClipRows, gradient_outliers

layers = keras.layers
ROWS = 1024
EVENTS = np.arange(7, ROWS, 50)


def waveforms(rows=2048):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(rows, 32, 1)), rng.random((rows, 1)) < 0.02
    events = np.flatnonzero(y)
    x[events, 8:24] *= rng.uniform(30, 100, (len(events), 1, 1))
    return np.float32(x), np.float32(y)


def detector():
    parts = [layers.BatchNormalization(), layers.Conv1D(8, 5), layers.GlobalMaxPool1D()]
    model = keras.Sequential([keras.Input((32, 1)), *parts, layers.Dense(1, "sigmoid")])
    model.compile(ClipAdam(3e-3, clip_level="auto"), "bce")
    return model


def with_events(size=200):
    x, y = table(ROWS)
    x[EVENTS, 1] = size * (1 + np.arange(len(EVENTS)) / len(EVENTS))
    return x, y


def steady(*front, **options):
    return net(*front, optimizer=ClipAdam(1e-2), **options)


def touched(history):
    return list(np.add(history["rows_left_out"], history["rows_clipped"]))


@pytest.mark.slow
def test_rare_loud_events_are_learned_as_without_the_callback(capsys):
    (x, y), model = waveforms(), detector()
    history = fit_rows(model, x, y, epochs=30)
    assert sum(history["rows_left_out"]) <= 3
    assert np.array_equal(model.predict(x, verbose=0) > 0.5, y > 0)
    assert "do not show them to be dirt" in capsys.readouterr().out


def test_a_large_batch_shows_them_to_be_real_before_one_is_lost():
    x, y = waveforms()
    model, reference = twice(detector)
    assert touched(fit_rows(model, x, y, 512)) == [0]
    reference.fit(x, y, 512, shuffle=False, verbose=0)
    assert_close(model.get_weights(), reference.get_weights())


@pytest.mark.parametrize("sign", [1, -1, (-1) ** np.arange(len(EVENTS))[:, None]])
def test_a_surge_in_a_feature_and_its_target_is_kept(sign):
    x, y = with_events()
    y[EVENTS] = sign * 10 * x[EVENTS, 1:2]
    assert touched(fit_rows(steady(), x, y, 128, epochs=2))[1] == 0


def test_after_large_events_the_first_wild_one_needs_no_proof():
    x, y = with_events(15)
    x[EVENTS[-1], 1] = 1000
    y[EVENTS] = 5
    assert touched(fit_rows(steady(), x, y, 128)) == [0]


def test_a_loud_class_among_many_is_kept():
    x, _ = with_events()
    y = np.arange(ROWS) % 20
    y[y == 9], y[EVENTS] = 0, 9
    loss = keras.losses.SparseCategoricalCrossentropy(True)
    assert touched(fit_rows(steady(loss=loss, outputs=20), x, y, 128, epochs=2))[1] == 0


def test_huge_targets_that_an_ordinary_feature_foretells_are_not_clipped():
    x, y = table(ROWS)
    x[:, 1] = 0
    x[EVENTS, 1], y[EVENTS] = 1, 1e4
    assert touched(fit_rows(steady(), x, y, 128, epochs=2))[1] == 0


def test_huge_targets_that_only_the_model_foretells_are_not_clipped():
    x, y = table(ROWS, features=32)
    y[x.sum(1) > 10] = 1e4

    def clipped(kernel):
        model = keras.Sequential([keras.Input((32,)), layers.Dense(1, "exponential")])
        model.layers[0].kernel.assign(np.full((32, 1), kernel))
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return fit_rows(model, x, y, 256)["rows_clipped"]

    assert (clipped(0.01), clipped(0.0)) == ([0], [np.sum(y == 1e4)])


def test_an_event_does_not_overflow_an_exponential_after_batch_normalization():
    x, _ = with_events(1000)
    y = np.float32(1 + 50 * (x[:, 1:2] > 10))

    def make():
        parts = [layers.BatchNormalization(), layers.Dense(1, "exponential")]
        model = keras.Sequential([keras.Input((4,)), *parts])
        model.compile(ClipAdam(), "poisson")
        model.layers[-1].kernel.assign(np.ones((4, 1)) / 2)
        return model

    assert touched(fit_rows(make(), x, y, 256)) == [0]


@pytest.mark.parametrize("has_targets", [True, False])
def test_an_autoencoder_cannot_tell_dirt_from_events_so_it_keeps_both(has_targets):
    class Adding(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(4)

        def call(self, x):
            self.add_loss(keras.losses.huber(x, self.dense(x)) / 100)
            return x

    x, _ = with_events()
    model = steady(outputs=4) if has_targets else compiled(Adding(), None)
    history = fit_rows(
        model, spoiled(x, -999), x if has_targets else None, 128, epochs=2
    )
    assert history["rows_left_out"][1] == 4


@pytest.mark.skipif(
    BACKEND == "torch" and KERAS < (3, 15),
    reason="that Keras masks in place when it pools, and cannot train this model",
)
def test_a_placeholder_that_pads_most_rows_does_not_count_against_an_event():
    x, y = waveforms(512)
    x[:, 28:] = -999
    parts = [keras.Input((32, 1)), layers.Masking(-999.0), layers.Dense(2, "tanh")]
    model = keras.Sequential([*parts, layers.GlobalAvgPool1D(), layers.Dense(1)])
    assert touched(fit_rows(compiled(model), x, y, 512)) == [0]


def test_dirt_with_ordinary_targets_is_left_out_in_every_epoch():
    x, y = with_events()
    history = fit_rows(steady(), x, y, 128, epochs=3)
    assert history["rows_left_out"] == [len(EVENTS)] * 3


def test_one_dirty_row_with_a_rare_label_proves_nothing_by_coming_again():
    x, _ = table(64)
    x[3, 0], y = 1e3, np.float32(np.arange(64) == 3)
    model = steady(loss="bce", activation="sigmoid")
    assert fit_rows(model, x, y, 64, epochs=10)["rows_left_out"] == [1] * 10


def test_what_one_fit_has_learned_does_not_reach_the_next():
    (x, y), model = with_events(), steady()
    surges = y.copy()
    surges[EVENTS] = 100
    assert touched(fit_rows(model, x, surges, 512)) == [0]
    assert fit_rows(model, x, y, 512)["rows_left_out"] == [len(EVENTS)]


@once
def test_unrelated_targets_seldom_pass_the_test():
    from keras_clipada._fit.screening import betting

    rng, alarms = np.random.default_rng(0), 0
    rows = keras.ops.arange(32)
    for _ in range(100):
        state, is_signal = keras.ops.zeros(betting.STATE_SIZE), False
        for step in range(10):
            targets = keras.ops.array(rng.standard_t(2, (32, 3)), "float32")
            test = betting.BettingTest(0.25, rows >= 0, rows + 32 * step, targets.clone)
            evidence = test.run(state, rows < 2)
            state += evidence.change
            is_signal |= bool(evidence.is_proof)
        alarms += is_signal
    assert alarms <= 2


def test_gradient_outliers_lists_no_row_that_proves_to_be_real():
    x, y = waveforms(512)
    x[3, 0] = -999
    report = gradient_outliers(detector(), x, y, clip_rows=ClipRows(), verbose=False)
    assert (report.left_out.tolist(), report.clipped.tolist()) == ([3], [])


@pytest.mark.slow
def test_many_prices_in_cents_do_not_pass_for_the_tail_of_skewed_prices():
    rng = np.random.default_rng(0)
    x = np.float32(rng.uniform(-1.7, 1.7, (16_000, 4)))
    y = np.float32(2.5 * np.exp(x[:, :1] + 0.1 * rng.normal(size=(len(x), 1))))
    dirty = np.where(rng.random(y.shape) < 0.05, 100 * y, y)

    def error(optimizer, targets, callbacks=()):
        keras.utils.set_random_seed(0)
        model = net(optimizer=optimizer)
        model.fit(x, targets, shuffle=False, verbose=0, callbacks=list(callbacks))
        return model.evaluate(x, y, 4000, verbose=0)

    rate = keras.optimizers.schedules.PolynomialDecay(0.03, 500, 0.0)
    ours = error(ClipAdam(rate, clip_level="auto"), dirty, [ClipRows()])
    assert ours < error(keras.optimizers.Adam(rate, global_clipnorm=1), dirty)
    assert ours < 2 * error(ClipAdam(rate, clip_level="auto"), y)
