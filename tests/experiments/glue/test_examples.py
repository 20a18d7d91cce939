"""The examples of the manual that need keras-hub run, on a tiny ALBERT."""

import re

from helpers import examples, once
from helpers.sentences import SENTENCES, is_animal


@once
def test_the_guide_for_transformers(preset, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(examples("docs/guides/transformer.md"))
    page = {"x": SENTENCES[::6], "y": [int(is_animal(s)) for s in SENTENCES[::6]]}
    exec(code.replace("hf://albert/albert-base-v2", preset), page)
    assert re.search(r"\n\[[01]\]\n$", capsys.readouterr().out)
    tokenizer = page["classifier"].preprocessor.tokenizer
    assert list(tokenizer("The Café")) == list(tokenizer("the cafe"))


@once
def test_the_lines_that_load_a_saved_model(finetune, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert finetune("cola", "--save-model", "--out", "out") == 0
    exec(*examples("docs/command-line.md"), {})
    assert re.search(r"\n\[[01]\]\n$", capsys.readouterr().out)
