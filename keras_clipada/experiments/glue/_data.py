"""CoLA and RTE, from the Hugging Face Hub or from TSV or Parquet files."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_clipada._extras import require
from keras_clipada.experiments._errors import InputError

_HUB_DATASET = "nyu-mll/glue"
_TSV_NAMES = {"train": "train.tsv", "validation": "dev.tsv"}

_Row = tuple[int, dict[str, Any]]


@dataclass(frozen=True)
class _Layout:
    sentences: tuple[str, ...]
    labels: dict[str, int]
    # The columns of a TSV file that has no header.
    columns: tuple[str, ...] = ()


_LAYOUTS = {
    "cola": _Layout(
        ("sentence",), {"0": 0, "1": 1}, ("source", "label", "mark", "sentence")
    ),
    "rte": _Layout(
        ("sentence1", "sentence2"),
        {"entailment": 0, "not_entailment": 1, "0": 0, "1": 1},
    ),
}


@dataclass(frozen=True)
class Examples:
    """One or two sentences a row, and the row's class."""

    texts: list[tuple[str, ...]]
    labels: list[int]


def load_splits(
    task: str, data_dir: Path | None, hold_out: float | None = None
) -> tuple[Examples, Examples]:
    """Return the rows to train on, and those to score.

    With `hold_out`, that share of the training rows is scored, and is not trained on.
    They are the same rows in every run.
    """
    training = load(task, "train", data_dir)
    if hold_out is None:
        return training, load(task, "validation", data_dir)
    rows = len(training.labels)
    if not 1 <= hold_out * rows < rows:
        raise InputError(
            f"--hold-out must be a share below 1 that takes at least one of the {rows} "
            f"training rows. Received: {hold_out}"
        )
    order = np.random.default_rng(0).permutation(rows)
    held, kept = (
        Examples([training.texts[i] for i in part], [training.labels[i] for i in part])
        for part in np.split(order, [int(hold_out * rows)])
    )
    return kept, held


def load(task: str, split: str, data_dir: Path | None) -> Examples:
    """Return the "train" or "validation" split of a task."""
    path = _download(task, split) if data_dir is None else _find(task, split, data_dir)
    return read(task, path)


def read(task: str, path: Path) -> Examples:
    """Read one TSV or Parquet file, or raise an `InputError` that names the row."""
    layout = _LAYOUTS[task]
    is_parquet = path.suffix.lower() == ".parquet"
    rows = _parquet_rows(path, layout) if is_parquet else _tsv_rows(path, layout)
    examples = Examples([], [])
    for number, row in rows:
        for name in layout.sentences:
            if not isinstance(row[name], str) or not row[name].strip():
                raise InputError(f"{path}, row {number}: `{name}` has no text.")
        label = str(row["label"]).strip().lower().removesuffix(".0")
        if label not in layout.labels:
            raise InputError(
                f"{path}, row {number}: the label must be one of "
                f"{', '.join(layout.labels)}. Received: {row['label']!r}"
            )
        examples.texts.append(tuple(row[name].strip() for name in layout.sentences))
        examples.labels.append(layout.labels[label])
    if not examples.labels:
        raise InputError(f"{path} has no rows.")
    return examples


def _download(task: str, split: str) -> Path:
    hub = require("huggingface_hub")
    name = f"{task}/{split}-00000-of-00001.parquet"
    try:
        return Path(hub.hf_hub_download(_HUB_DATASET, name, repo_type="dataset"))
    except Exception as error:  # The Hub's errors share no narrower base class.
        raise InputError(
            f"Could not download {name} from the data set {_HUB_DATASET} "
            f"({type(error).__name__}). Check the network: on Kaggle, turn on Internet "
            "in the notebook's settings. Or fetch GLUE another way and pass --data-dir "
            f"DIR, where DIR/{task}/ holds train.tsv and dev.tsv, or the Hub's Parquet "
            "files."
        ) from error


def _find(task: str, split: str, data_dir: Path) -> Path:
    if not data_dir.is_dir():
        raise InputError(f"--data-dir must be a folder. Received: {data_dir}")
    name = re.compile(rf"{re.escape(_TSV_NAMES[split])}|{split}(-.*)?\.parquet")
    folders = [p for p in data_dir.iterdir() if p.name.lower() == task and p.is_dir()]
    found = sorted(
        path
        for folder in folders or [data_dir]
        for path in folder.iterdir()
        if name.fullmatch(path.name.lower())
    )
    if not found:
        raise InputError(
            f"There is no {_TSV_NAMES[split]} or {split}-00000-of-00001.parquet in "
            f"{folders[0] if folders else data_dir}, where {task} was looked for."
        )
    if len(found) > 1:
        raise InputError(
            f"Several files could be the {split} split: {', '.join(map(str, found))}. "
            "Keep one of them under --data-dir."
        )
    return found[0]


def _column_names(path: Path, header: Iterable[str], layout: _Layout) -> list[str]:
    names = [name.strip().lower() for name in header]
    for needed in (*layout.sentences, "label"):
        if names.count(needed) != 1:
            raise InputError(
                f"{path}: the header must have one column `{needed}`. Received: {names}"
            )
    return names


def _parquet_rows(path: Path, layout: _Layout) -> Iterator[_Row]:
    try:
        table = require("pyarrow.parquet").read_table(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error
    names = _column_names(path, table.column_names, layout)
    return enumerate(table.rename_columns(names).to_pylist(), start=1)


def _tsv_rows(path: Path, layout: _Layout) -> Iterator[_Row]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = dict(enumerate(file, start=1))
        rows = _fields(path, _table(path, lines, layout))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8.") from error
    except (OSError, csv.Error) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    names = list(layout.columns)
    if rows and not names:
        names = _column_names(path, rows.pop(min(rows)), layout)
    width = 1 + max(i for i, name in enumerate(names or ["?"]) if name)
    for number, fields in rows.items():
        if len(fields) < width or any(field.strip() for field in fields[width:]):
            raise InputError(
                f"{path}, row {number}: expected {width} fields separated by tabs "
                f"({', '.join(names[:width])}). Received: {len(fields)}"
            )
        yield number, dict(zip(names, fields, strict=False))


def _table(path: Path, lines: dict[int, str], layout: _Layout) -> dict[int, str]:
    """Return the lines that have text, without any title above a header."""
    lines = {n: line for n, line in lines.items() if line.replace('"', "").strip()}
    if lines and not any("\t" in line for line in lines.values()):
        raise InputError(
            f"{path} has no tabs. GLUE needs tabs between its fields, not commas or "
            "semicolons: save it as tab-separated text."
        )
    if layout.columns:
        return lines
    needed = {*layout.sentences, "label"}
    headers = (
        number
        for number, line in lines.items()
        if needed <= {name.strip('" \r\n').lower() for name in line.split("\t")}
    )
    start = next(headers, 0)
    return {number: line for number, line in lines.items() if number >= start}


def _fields(path: Path, lines: dict[int, str]) -> dict[int, list[str]]:
    """Split the lines, and undo a spreadsheet's quoting if they have it.

    GLUE never quotes fields, and its sentences hold bare quotation marks. That misleads
    `csv.Sniffer`, so the choice between the two readings is made here.
    """

    def read(quoting: Any) -> dict[int, list[str]]:
        rows = csv.reader(lines.values(), "excel-tab", quoting=quoting, strict=True)
        return dict(zip(lines, rows, strict=True))

    bare = read(csv.QUOTE_NONE)
    marked = [(n, x) for n, fields in bare.items() for x in fields if '"' in x]
    if not marked or not all(x[0] == '"' == x[-1] for _, x in marked):
        return bare
    try:
        unquoted = read(csv.QUOTE_MINIMAL)
    except (csv.Error, ValueError):  # A stray mark, or one that joins two lines.
        return bare
    has_doubled = any('""' in field for _, field in marked)
    is_in_every_row = len({number for number, _ in marked}) == len(lines) > 1
    if has_doubled or is_in_every_row:
        return unquoted
    if all("," in field for _, field in marked):
        raise InputError(
            f"{path}, row {marked[0][0]}: the quotation marks around {marked[0][1]} "
            "may be a spreadsheet's or the sentence's own. Save the file without "
            "quoting, or as Parquet."
        )
    return bare
