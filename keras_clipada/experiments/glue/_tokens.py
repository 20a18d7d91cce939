"""Text to the token ids that ALBERT was trained on."""

import re
import unicodedata
from typing import NamedTuple

from keras_clipada._extras import require

# How SentencePiece marks the start of a word.
_SPACE = "\u2581"


class Encoded(NamedTuple):
    """One row's ids, and how many of them belong to its first segment."""

    ids: list[int]
    first_length: int


def normalize(text: str) -> str:
    """Prepare text as ALBERT's pre-training did. keras-hub's tokenizer does not."""
    text = text.replace("``", '"').replace("''", '"')
    letters = unicodedata.normalize("NFKD", text)
    plain = (c.lower() for c in letters if not unicodedata.category(c).startswith("M"))
    return " ".join("".join(plain).split())


class Tokenizer:
    """Packs one or two sentences as `[CLS] first [SEP] second [SEP]`."""

    def __init__(self, sentencepiece_model: bytes) -> None:
        spm = require("sentencepiece")
        self._pieces = spm.SentencePieceProcessor(model_proto=sentencepiece_model)
        self._start = self._pieces.piece_to_id("[CLS]")
        self._end = self._pieces.piece_to_id("[SEP]")

    def encode(self, sentences: tuple[str, ...], max_length: int) -> Encoded:
        """Return at most `max_length` ids. The longer sentence is cut first."""
        parts = [self._ids(text) for text in sentences]
        room = max_length - len(parts) - 1
        for left, part in zip(
            range(len(parts), 0, -1), sorted(parts, key=len), strict=True
        ):
            del part[room // left :]
            room -= len(part)
        ids = [self._start, *(i for part in parts for i in (*part, self._end))]
        return Encoded(ids, len(parts[0]) + 2)

    def _ids(self, text: str) -> list[int]:
        pieces = self._pieces.encode(normalize(text), out_type=str)
        return self._pieces.piece_to_id([p for x in pieces for p in self._split(x)])

    def _split(self, piece: str) -> list[str]:
        """Part a comma from a digit. Pieces like "1995," exist but were not trained."""
        if not re.search(r"\d,$", piece):
            return [piece]
        first, *rest = self._pieces.encode(piece[:-1].lstrip(_SPACE), out_type=str)
        if not piece.startswith(_SPACE):
            first = first.lstrip(_SPACE)
        return [p for p in (first, *rest, ",") if p]
