"""The Python examples of each page run, in order, and the reference is complete."""

import re

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    ROOT,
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
from helpers.replicas import mirrored

import keras_clipada
from keras_clipada import ClipSGD
from keras_clipada.optimizers import base, paper

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# `glue/` runs the first two, which need keras-hub. The third has its own test.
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
def test_the_example_for_several_devices_splits_its_batches():
    # A second strategy in one process would reuse the first one's keys.
    blocks = [
        block.replace("tf.distribute.MirroredStrategy()", "mirrored()")
        for block in examples("docs/guides/devices.md")
    ]
    page = run(blocks, your_own() | {"mirrored": mirrored})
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


def test_the_contributors_clipper_and_updater_work_in_a_step(monkeypatch):
    page = {}
    exec("\n".join(examples("docs/contributing.md")), page)
    gradients = [[[0.5]], [[np.nan]], [[9.0]]]
    monkeypatch.setattr(base, "make_clipper", lambda *_: page["TwiceTheLast"]())
    assert_close(train(ClipSGD(1), [[0.0]], gradients, compiled=True), [-0.5 - 1])
    x = keras.Variable([0.0])
    for name in ("RuleUpdater", "FusedUpdater"):
        monkeypatch.setattr(paper, name, lambda *_, **__: page["SignUpdater"]([x]))
    step = stepper(ClipSGD(3), [x], compiled=True)
    for gradient in gradients:
        step(gradient)
    assert_close(values([x]), [-6])


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"^::: keras_clipada\.(\w+)", text, re.MULTILINE))
    assert listed >= set(keras_clipada.__all__)
