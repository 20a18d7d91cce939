"""A keras-hub task, which takes strings and has its own `compile`."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, count, everything, once, reloaded, values
from helpers.sentences import SENTENCES, is_animal

from keras_clipada import (
    ClipAdamW,
    ClipMonitor,
    Clipped,
    ClipRows,
    MatthewsCorrelation,
    NonFiniteGuard,
    WarmupLinearDecay,
    gradient_noise,
    gradient_outliers,
)

X = [sentence.lower() for sentence in SENTENCES[::6]]
Y = [int(is_animal(sentence)) for sentence in X]
TWO_LINES = r'task\.compile\(your_optimizer\).*task\.load_weights\("task.keras"\)'
keras_warns = pytest.mark.filterwarnings(
    "ignore:`compile\\(\\)` was not called", "ignore:Skipping variable loading"
)


@pytest.fixture
def new_task(preset):
    from keras_hub import models

    def new(num_classes=2):
        keras.utils.set_random_seed(0)
        task = models.AlbertTextClassifier.from_preset(
            preset, num_classes=num_classes, dropout=0
        )
        task.preprocessor.sequence_length = 16
        return task

    return new


def ours():
    optimizer = ClipAdamW(
        WarmupLinearDecay(0.01, 8),
        weight_decay=0.1,
        clip_level="auto",
        learning_rate_multipliers={"logits/": 10},
    )
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def wrapped():
    return Clipped(keras.optimizers.Lion(0.01))


def scaled():
    return keras.optimizers.LossScaleOptimizer(ours())


def pickled(task, _):
    return pickle.loads(pickle.dumps(task))


def fit(task, **options):
    return task.fit(X, Y, 8, shuffle=False, verbose=0, **options).history


def assert_goes_on_alike(resumed, task):
    expected = fit(task, callbacks=[ClipMonitor()])
    assert fit(resumed, callbacks=[ClipMonitor()]).keys() == expected.keys()
    assert count(resumed.optimizer.iterations) == 4
    assert_close(everything(resumed), everything(task))


@pytest.mark.parametrize(
    ("make", "copy"),
    [
        (ours, reloaded),
        pytest.param(ours, pickled, marks=pytest.mark.slow),
        pytest.param(wrapped, reloaded, marks=pytest.mark.slow),
        pytest.param(scaled, reloaded, marks=pytest.mark.slow),
    ],
)
def test_a_loaded_task_goes_on_as_if_it_had_not_stopped(new_task, tmp_path, make, copy):
    task = new_task()
    task.compile(make(), metrics=[MatthewsCorrelation()])
    fit(task)
    assert_goes_on_alike(copy(task, tmp_path), task)


@keras_warns
@pytest.mark.parametrize("make", [ours, pytest.param(wrapped, marks=pytest.mark.slow)])
def test_a_task_with_a_frozen_layer_resumes_by_the_lines_of_its_warning(
    new_task, tmp_path, make
):
    task = new_task()
    task.backbone.token_embedding.trainable = False
    task.compile(make())
    fit(task)
    with pytest.warns(UserWarning, match=f"(?s)frozen.*{TWO_LINES}"):
        loaded = reloaded(task, tmp_path)
    loaded.backbone.token_embedding.trainable = False
    loaded.compile(make())
    loaded.load_weights(tmp_path / "model.keras")
    assert_goes_on_alike(loaded, task)


@pytest.mark.slow
@keras_warns
def test_a_task_with_lora_learns_on_by_the_lines_of_its_warning(new_task, tmp_path):
    def prepare(task):
        task.backbone.enable_lora(2)
        rate = WarmupLinearDecay(0.01, 8)
        task.compile(ClipAdamW(rate, beta_1=0, accumulator_mode="factored"))

    prepare(task := new_task())
    fit(task)
    cause = f"(?s)adapters merged.*enable_lora.*{TWO_LINES}"
    with pytest.warns(UserWarning, match=cause) as caught:
        loaded = reloaded(task, tmp_path)
    assert not any("frozen" in str(warning.message) for warning in caught)
    prepare(loaded)
    loaded.load_weights(tmp_path / "model.keras")
    assert_close(loaded.predict(X, verbose=0), task.predict(X, verbose=0))
    fit(loaded)
    assert count(loaded.optimizer.iterations) == 4
    adapters = values(w for w in loaded.trainable_weights if "lora" in w.name)
    assert adapters
    assert all(adapter.any() for adapter in adapters)


@once
def test_a_task_at_the_end_of_its_schedule_is_loaded_whole(new_task, tmp_path):
    task = new_task()
    task.compile(ClipAdamW(WarmupLinearDecay(0.01, 2)))
    fit(task)
    assert_close(everything(reloaded(task, tmp_path)), everything(task), 0)


@once
@keras_warns
@pytest.mark.parametrize("callback", [ClipMonitor, NonFiniteGuard])
def test_a_task_with_an_unknown_loss_opens_and_says_how_to_resume(
    new_task, tmp_path, callback
):
    def own_loss(y, logits):
        return keras.losses.sparse_categorical_crossentropy(y, logits, True)

    task = new_task()
    task.compile(ours(), own_loss)
    loaded = reloaded(task, tmp_path)
    assert_close(values(loaded.weights), values(task.weights))
    with pytest.raises(ValueError, match=TWO_LINES):
        fit(loaded, callbacks=[callback()])


@once
def test_a_task_without_our_optimizer_loads_as_in_keras(new_task, tmp_path):
    task = new_task()
    task.compile("lion")
    with pytest.warns(UserWarning, match="was not called as part of model loading"):
        assert isinstance(reloaded(task, tmp_path).optimizer, keras.optimizers.Adam)


def without_preprocessor(task, x):
    """Return a plain model with the task's weights, and `x` as that model takes it."""
    model = keras.Model(task.input, task.output)
    model.compile("sgd", task.loss)
    return model, keras.tree.map_structure(np.asarray, task.preprocessor(x=x))


def tf_batches():
    tf = pytest.importorskip("tensorflow")
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(8), None


FORMS = {
    "list": lambda: (X, Y),
    "array": lambda: (np.array(X), np.array(Y)),
    "bytes": lambda: (np.array(X, "S"), Y),
    "series": lambda: (pd.Series(X, range(99, 99 + len(X))), pd.Series(Y)),
    "tf.data": tf_batches,
}


@pytest.mark.parametrize("form", FORMS)
def test_outliers_among_strings_are_those_of_their_tokens(new_task, form):
    task = new_task()
    report = gradient_outliers(task, *FORMS[form](), top=5, verbose=False)
    expected = gradient_outliers(*without_preprocessor(task, X), Y, verbose=False)
    assert report.rows.tolist() == expected.rows[:5].tolist()
    assert_close(report.norms, expected.norms[:5])
    assert report.texts == [X[row] for row in report.rows]
    assert str(report).splitlines()[2].endswith(report.texts[0])


def test_noise_among_pairs_of_strings_is_that_of_their_tokens(new_task):
    task, pairs = new_task(), (X, X[::-1])
    options = {"batch_size": 4, "samples": 20, "verbose": False}
    expected = gradient_noise(*without_preprocessor(task, pairs), Y, **options)
    assert_close(gradient_noise(task, pairs, Y, **options).norms, expected.norms)


@once
def test_a_row_s_text_stays_text_and_on_its_line(new_task):
    text = "<b>$x$</b>\n\x1b[2J" + " cat" * 50
    pairs = [text, "a dog"], ["the end", "no"]
    report = gradient_outliers(new_task(), pairs, [7, 0], 2, clip_rows=ClipRows())
    assert report.texts == [f"{text} | the end", "a dog | no"]
    _, cause, _, first, _ = str(report).splitlines()
    assert "gets the label 7" in cause
    assert "<b>$x$</b> \ufffd[2J cat" in first
    assert first.endswith("...")
    assert "&lt;b&gt;$x$&lt;/b&gt;" in report._repr_html_()


@once
@pytest.mark.parametrize("x", [["a", np.nan, "b"], pd.Series(["a", None, "b"])])
def test_a_missing_string_is_named(new_task, x):
    with pytest.raises(ValueError, match=r"must be a string.* in row 1"):
        gradient_outliers(new_task(), x, [0, 1, 0])


@once
def test_images_are_rescaled_as_in_fit():
    from keras_hub import layers, models

    converter = layers.ResNetImageConverter((8, 8), scale=1 / 255)
    backbone = models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    preprocessor = models.ResNetImageClassifierPreprocessor(converter)
    task = models.ResNetImageClassifier(backbone, 2, preprocessor=preprocessor)
    x, y = np.random.default_rng(0).integers(256, size=(8, 8, 8, 3)), [0, 1] * 4
    options = {"batch_size": 4, "samples": 20, "verbose": False}
    norms = gradient_noise(task, x, y, **options).norms
    task.preprocessor = None
    assert_close(norms, gradient_noise(task, x / 255, y, **options).norms)


def test_a_sentence_whose_score_is_missing_is_left_out(new_task):
    def task():
        model = new_task(num_classes=1)
        model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"])
        return model

    x = SENTENCES[:24:2] + SENTENCES[-4:]
    y = np.float32([[is_animal(sentence)] for sentence in x])
    y[0], model, reference = np.nan, task(), task()
    history = model.fit(x, y, 16, verbose=0, callbacks=[ClipRows()]).history
    expected = reference.fit(x[1:], y[1:], 16, verbose=0).history
    assert history["rows_left_out"] == [1]
    assert_close([history[name] for name in expected], expected.values())
    assert_close(values(model.weights), values(reference.weights))
