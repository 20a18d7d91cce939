"""A folder of the package imports only from the folders below it."""

import re
from pathlib import Path

import keras_clipada

LAYERS = [
    *("experiments", "diagnostics", "optimizers", "_fit", "_step"),
    *("_saving", "_clipping", "_columns", "_backends", "_keras"),
]


def test_imports_point_down():
    package = Path(keras_clipada.__file__).parent
    assert set(LAYERS) == {path.parent.name for path in package.glob("*/__init__.py")}
    for position, folder in enumerate(LAYERS):
        for path in (package / folder).rglob("*.py"):
            source = path.read_text(encoding="utf-8")
            imported = re.findall(r"from keras_clipada\.(\w+)", source)
            assert not set(imported) & set(LAYERS[:position]), path
