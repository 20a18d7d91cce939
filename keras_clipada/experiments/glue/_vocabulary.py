"""ALBERT's preparation of text, as rules inside its SentencePiece model."""

import functools
import re
import sys
import tempfile
import unicodedata
from collections.abc import Callable
from pathlib import Path

from keras_clipada._extras import require

_ERRORS_ONLY = 2


@functools.cache
def uncased(sentencepiece_model: bytes) -> bytes:
    """Return a SentencePiece model that prepares text as ALBERT's pre-training did.

    ALBERT has seen only lower case, without accents, and with commas parted from
    numbers. keras-hub's tokenizer leaves text as it is, so each capital letter becomes
    an unknown token. After `tokenizer.set_proto(uncased(tokenizer.proto))`, a task
    takes raw text. So does its saved file or preset, without any code of ours.
    """
    spm = require("sentencepiece")
    parse = require("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString
    model = parse(sentencepiece_model)
    own = spm.SentencePieceNormalizer(
        model_proto=sentencepiece_model,
        add_dummy_prefix=False,
        escape_whitespaces=False,
        remove_extra_whitespaces=False,
    )
    spm.set_min_log_level(_ERRORS_ONLY)
    with tempfile.TemporaryDirectory() as folder:
        rules = Path(folder, "rules.tsv")
        rules.write_text(_rule_table(own.normalize))
        compiled = spm.SentencePieceNormalizer(rule_tsv=str(rules))
    spec = parse(compiled.serialized_model_proto()).normalizer_spec
    model.normalizer_spec.precompiled_charsmap = spec.precompiled_charsmap
    for piece in model.pieces:
        # Pieces like "1995," exist but were not trained: the comma was parted.
        if re.search(r"\d,$", piece.piece):
            piece.type = piece.UNUSED
    return model.SerializeToString()


def _rule_table(own_rules: Callable[[str], str]) -> str:
    """Return lower case, no accents and then `own_rules`, in SentencePiece's format."""
    characters = map(chr, range(1, sys.maxunicode + 1))
    rules = {"``": '"', "''": '"'} | {
        c: own_rules(_plain(c))
        for c in characters
        if unicodedata.category(c) not in ("Cn", "Co", "Cs")  # These are no text.
    }
    return "".join(f"{_hex(a)}\t{_hex(b)}\n" for a, b in rules.items() if a != b)


def _plain(character: str) -> str:
    return "".join(
        " " if c.isspace() else c.lower()
        for c in unicodedata.normalize("NFKD", character)
        if not unicodedata.category(c).startswith("M")
    )


def _hex(text: str) -> str:
    return " ".join(f"{ord(c):X}" for c in text)
