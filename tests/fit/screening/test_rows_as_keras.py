"""A sound program ends with the same weights and logs, with `ClipRows` or without."""

import keras
import pytest
from helpers import assert_close, values
from helpers.programs import PROGRAMS

from keras_clipada import ClipRows


def run(name, *callbacks):
    keras.utils.set_random_seed(0)
    model, arguments = PROGRAMS[name]()
    options = {"epochs": 2, "shuffle": False, "verbose": 0}
    history = model.fit(**arguments, **options, callbacks=list(callbacks)).history
    return values(model.weights), history


@pytest.mark.filterwarnings(
    "ignore:ClipRows is not watching (for wild|the activations)"
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_sound_program_is_as_without_the_callback(name):
    (weights, logs), (expected, expected_logs) = run(name, ClipRows()), run(name)
    assert logs["rows_left_out"] == logs["rows_clipped"] == [0, 0]
    assert_close(weights, expected)
    assert_close([logs[key] for key in expected_logs], expected_logs.values())
