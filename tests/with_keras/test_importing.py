"""Importing the package changes nothing for a program that does not use it."""

import json

import pytest
from helpers import TESTS, finish, start_python


@pytest.mark.slow
def test_keras_programs_give_the_same_results_after_the_import():
    status, output = finish(start_python(TESTS / "helpers/programs_without_us.py"))
    assert status == 0, output
    before, after = json.loads(output.partition("results:")[2].splitlines()[0])
    assert after == before
    raising = {name for name, result in before.items() if "raises" in str(result)}
    assert raising <= {"functions_before_compile"}
