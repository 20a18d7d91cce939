"""`ClipRows` on a keras-hub task, which takes strings and has its own `compile`."""

import keras
import numpy as np
import pytest
from conftest import SENTENCES, is_animal
from helpers import assert_close, values

from keras_clipada import ClipRows


@pytest.mark.slow("tensorflow")
def test_a_sentence_whose_score_is_missing_is_left_out(preset):
    from keras_hub import models

    def task():
        keras.utils.set_random_seed(0)
        model = models.AlbertTextClassifier.from_preset(
            preset, num_classes=1, dropout=0
        )
        model.preprocessor.sequence_length = 16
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
