"""Text to the token ids that ALBERT was trained on."""

from typing import NamedTuple

from keras_clipada._extras import require
from keras_clipada.experiments.glue._vocabulary import uncased


class Encoded(NamedTuple):
    """One row's ids, and how many of them belong to its first segment."""

    ids: list[int]
    first_length: int


class Tokenizer:
    """Packs one or two sentences as `[CLS] first [SEP] second [SEP]`."""

    def __init__(self, sentencepiece_model: bytes) -> None:
        spm = require("sentencepiece")
        self.proto = uncased(sentencepiece_model)
        self._pieces = spm.SentencePieceProcessor(model_proto=self.proto)
        self._start = self._pieces.piece_to_id("[CLS]")
        self._end = self._pieces.piece_to_id("[SEP]")

    def encode(self, sentences: tuple[str, ...], max_length: int) -> Encoded:
        """Return at most `max_length` ids. The longer sentence is cut first."""
        parts = [self._pieces.encode(text) for text in sentences]
        room = max_length - len(parts) - 1
        for left, part in zip(
            range(len(parts), 0, -1), sorted(parts, key=len), strict=True
        ):
            del part[room // left :]
            room -= len(part)
        ids = [self._start, *(i for part in parts for i in (*part, self._end))]
        return Encoded(ids, len(parts[0]) + 2)
