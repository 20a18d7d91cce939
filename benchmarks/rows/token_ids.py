"""Our token ids beside Transformers'.

    python -m benchmarks.rows.token_ids [GLUE_DIR]

It needs `pip install transformers`.
"""

import sys
from pathlib import Path

from transformers import AutoTokenizer

from keras_clipada.experiments.glue import _albert, _data

MODEL, MAX_LENGTH = "albert/albert-base-v2", 128


def main(data_dir: Path | None = None) -> None:
    ours = _albert.load_tokenizer(f"hf://{MODEL}")
    theirs = AutoTokenizer.from_pretrained(MODEL)
    for task in ("cola", "rte"):
        rows = _data.load(task, "validation", data_dir).texts
        equal = 0
        for texts in rows:
            ids, first = ours.encode(texts, MAX_LENGTH)
            segments = [0] * first + [1] * (len(ids) - first)
            peer = theirs(
                *texts,
                truncation=True,
                max_length=MAX_LENGTH,
                return_token_type_ids=True,
            )
            equal += (ids, segments) == (peer["input_ids"], peer["token_type_ids"])
        print(f"{task}: {equal} of {len(rows)} rows have the same ids and segments")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
