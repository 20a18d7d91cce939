"""The Python examples of each page run, in order, and the reference is complete."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    assert_close,
    count,
    examples,
    once,
    only_on,
    small_data,
    small_model,
    stepper,
    train,
    values,
)

import keras_clipada
from keras_clipada import ClipSGD
from keras_clipada.optimizers import base, paper

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
# `tests/glue` runs the first two, which need keras-hub. The third has its own test.
ELSEWHERE = ("transformer.md", "command-line.md", "devices.md")


def run(blocks, page):
    """Run the examples, but not those that start by importing another backend."""
    others = {"jax", "tensorflow", "torch"} - {BACKEND}
    imports = tuple(f"import {backend}" for backend in others)
    code = "\n".join(x for x in blocks if not x.startswith(imports))
    assert code
    exec(code, page)
    return page


def your_own():
    """Return what the manual leaves to its reader."""
    x, y = small_data(rows=256)
    return {"model": small_model(), "build_model": small_model, "x": x, "y": y}


@once
@pytest.mark.parametrize(
    "page",
    [
        str(p.relative_to(ROOT))
        for p in PAGES
        if examples(p) and p.name not in ELSEWHERE
    ],
)
def test_the_examples_run(page):
    run(examples(page), {} if page == "README.md" else your_own())


@only_on("jax", "tensorflow")
@pytest.mark.slow("tensorflow")
def test_the_example_for_several_devices_splits_its_batches():
    page = run(examples("docs/guides/devices.md"), your_own())
    devices = {"jax": 8, "tensorflow": 2}[BACKEND]
    assert count(page["model"].optimizer.iterations) == 256 // (16 * devices)


def test_the_manual_s_own_loop_lowers_the_loss():
    page = your_own()
    page["y"] = page["x"].sum(axis=1, keepdims=True)

    def loss():
        return np.mean((values([page["model"](page["x"])])[0] - page["y"]) ** 2)

    before = loss()
    run(examples("docs/own-loop.md")[:4], page)
    assert loss() < 0.8 * before


def test_the_guides_are_short_and_end_with_when_not_to():
    readme, *guides = (p.read_text(encoding="utf-8") for p in [PAGES[0], *GUIDES])
    assert len(" ".join([readme, *guides]).split()) <= 6000
    assert {re.findall(r"(?m)^## (.*)", text)[-1] for text in guides} == {"When not to"}


def test_the_contributors_clipper_and_updater_work_in_a_step(monkeypatch):
    page = {}
    exec("\n".join(examples("docs/contributing.md")), page)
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
