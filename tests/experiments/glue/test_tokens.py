"""Token ids and batches."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import once

from keras_clipada.experiments.glue import _albert
from keras_clipada.experiments.glue._batches import Split
from keras_clipada.experiments.glue._tokens import Encoded, Tokenizer

CLS, SEP, UNKNOWN = 2, 3, 1


@pytest.fixture
def pieces(sentencepiece_model):
    spm = pytest.importorskip("sentencepiece")
    return spm.SentencePieceProcessor(model_proto=sentencepiece_model).encode


@pytest.mark.parametrize(
    ("written", "as_trained"),
    [
        ("The CAT Sees", "the cat sees"),
        ("the old Café, Jüne", "the old cafe, june"),
        ("``No''", '"no"'),
        ("  3.5\u00a0x\t\uff11\uff12 ", "3.5 x 12"),
    ],
)
def test_text_gets_the_ids_of_its_uncased_plain_form(
    sentencepiece_model, pieces, written, as_trained
):
    ids = Tokenizer(sentencepiece_model).encode((written,), 64).ids
    assert ids == [CLS, *pieces(as_trained), SEP]
    assert UNKNOWN not in ids


@pytest.mark.parametrize("number", ["12", "3.5"])
def test_a_comma_is_parted_from_a_number(sentencepiece_model, pieces, number):
    comma = pieces("x,")[-1]
    assert comma not in pieces(f"{number}, no")
    ids = Tokenizer(sentencepiece_model).encode((f"{number}, no",), 64).ids
    assert ids == [CLS, *pieces(number), comma, *pieces("no"), SEP]


def test_the_longer_sentence_of_a_pair_is_cut(sentencepiece_model, pieces):
    long, short = "the cat sees the dog " * 9, "the dog"
    encoded = Tokenizer(sentencepiece_model).encode((long, short), 16)
    kept = 13 - len(pieces(short))
    assert encoded == ([CLS, *pieces(long)[:kept], SEP, *pieces(short), SEP], kept + 2)


@pytest.mark.parametrize("by_length", [True, False])
def test_batches_hold_every_row_once_in_a_few_shapes(by_length):
    rows = [Encoded([n] * (3 + n % 27), 2) for n in range(1, 102)]
    split = Split(rows, np.arange(1, 102), max_length=30)
    seen = []
    for inputs, labels, weights in split.batches(
        6, np.random.default_rng(0), by_length, devices=4
    ):
        assert inputs["token_ids"].shape in [(8, n) for n in (8, 12, 16, 24, 30)]
        assert weights.mean() == pytest.approx(1)
        for i in np.flatnonzero(weights):
            ids, mask = rows[labels[i] - 1].ids, inputs["padding_mask"][i] == 1
            assert list(inputs["token_ids"][i][mask]) == ids
            assert list(inputs["segment_ids"][i][mask]) == [0, 0] + [1] * (len(ids) - 2)
            seen.append(labels[i])
    assert sorted(seen) == list(range(1, 102))


@once
def test_the_benchmark_counts_the_rows_on_which_a_peer_agrees(
    preset, glue, monkeypatch, capsys
):
    ours = _albert.load_tokenizer(preset)

    def peer(*texts, max_length, **_):
        """It is wrong on pairs: it has one segment."""
        ids, _ = ours.encode(texts, max_length)
        return {"input_ids": ids, "token_type_ids": [0] * len(ids)}

    peers = SimpleNamespace(from_pretrained=lambda name: peer)
    monkeypatch.setitem(
        sys.modules, "transformers", SimpleNamespace(AutoTokenizer=peers)
    )
    monkeypatch.setattr(_albert, "load_tokenizer", lambda name: ours)
    from benchmarks.rows import token_ids

    token_ids.main(glue)
    cola, rte = capsys.readouterr().out.splitlines()
    assert cola.startswith("cola: 37 of 37 rows")
    assert rte.startswith("rte: 0 of 36 rows")
