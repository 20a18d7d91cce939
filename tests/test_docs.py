"""The Python examples of each page run, in order, and the reference is complete."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, once, stepper, train, values

import keras_clipada
from keras_clipada import ClipSGD
from keras_clipada.optimizers import base, paper

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in (text := page.read_text(encoding="utf-8"))
}


def run(examples, name, page=None):
    """Run the examples, but not those that start by importing another backend."""
    others = {"jax", "tensorflow", "torch"} - {BACKEND}
    imports = tuple(f"import {backend}" for backend in others)
    code = "\n".join(x for x in examples if not x.startswith(imports))
    assert code
    page = page or {}
    exec(compile(code, name, "exec"), page)
    return page


@once
@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page):
    run(EXAMPLES[page], page)


def test_the_recipe_s_own_loop_lowers_the_loss():
    first, *others = EXAMPLES["recipes.md"]
    page = run([first], "recipes.md")

    def loss():
        return np.mean((values([page["model"](page["x"])])[0] - page["y"]) ** 2)

    before = loss()
    run(others[-4:], "recipes.md", page)
    assert loss() < 0.8 * before


def test_the_contributors_clipper_and_updater_work_in_a_step(monkeypatch):
    page = {}
    exec("\n".join(EXAMPLES["contributing.md"]), page)
    gradients = [[[0.5]], [[np.nan]], [[9.0]]]
    monkeypatch.setattr(base, "make_clipper", lambda *_: page["TwiceTheLast"]())
    assert_close(train(ClipSGD(1), [[0.0]], gradients, compiled=True), [-0.5 - 1])
    x = keras.Variable([0.0])
    monkeypatch.setattr(
        paper, "choose_updater", lambda *_, **__: page["SignUpdater"]([x])
    )
    step = stepper(ClipSGD(3), [x], compiled=True)
    for gradient in gradients:
        step(gradient)
    assert_close(values([x]), [-6])


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"^::: keras_clipada\.(\w+)", text, re.MULTILINE))
    assert listed >= set(keras_clipada.__all__)


def test_imports_point_down_the_contributors_table():
    text = (ROOT / "docs" / "contributing.md").read_text(encoding="utf-8")
    folders = re.findall(r"^\| `(\w+)/` \|", text, re.MULTILINE)
    package = ROOT / "keras_clipada"
    assert set(folders) == {path.parent.name for path in package.glob("*/__init__.py")}
    for position, folder in enumerate(folders):
        for path in (package / folder).rglob("*.py"):
            source = path.read_text(encoding="utf-8")
            imported = re.findall(r"from keras_clipada\.(\w+)", source)
            assert not set(imported) & set(folders[:position]), path
