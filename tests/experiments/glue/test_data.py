"""Reading GLUE, as it is published and as people save it."""

import csv
import io

import pytest

from keras_clipada.experiments._errors import InputError
from keras_clipada.experiments.glue import _data

TEXTS = [('"Stop," said Zoë.', "She spoke."), ('He is 6" taller', "NA")]
RTE = (
    "index\tsentence1\tsentence2\tlabel\n"
    '0\t"Stop," said Zoë.\tShe spoke.\tentailment\n'
    '1\tHe is 6" taller\tNA\tnot_entailment\n'
)
EXPECTED = _data.Examples(TEXTS, [0, 1])


def spreadsheet(quoting):
    text = io.StringIO()
    rows = [line.split("\t") for line in RTE.splitlines()]
    csv.writer(text, delimiter="\t", quoting=quoting).writerows(rows)
    return text.getvalue()


def load(tmp_path, content, task="rte"):
    content = content.encode() if isinstance(content, str) else content
    (tmp_path / "dev.tsv").write_bytes(content)
    return _data.load(task, "validation", tmp_path)


def write_parquet(path, **changes):
    pyarrow = pytest.importorskip("pyarrow")
    first, second = zip(*TEXTS, strict=True)
    columns = {"sentence1": first, "sentence2": second, "label": [0, 1], "idx": [0, 1]}
    path.parent.mkdir(exist_ok=True)
    pytest.importorskip("pyarrow.parquet").write_table(
        pyarrow.table(columns | changes), path
    )
    return path


SAVED = {
    "clean": RTE,
    "no last line break": RTE.rstrip(),
    "CRLF": RTE.replace("\n", "\r\n"),
    "BOM": "\ufeff" + RTE,
    "empty rows": "\n" + RTE.replace("\n", "\n\t\t\t\n\n"),
    "empty column": RTE.replace("\n", "\t\n"),
    "letter case": RTE.replace("sentence", "Sentence").replace("entail", "ENTAIL"),
    "title": "RTE, the dev rows\n\n" + RTE,
    "title in a spreadsheet": '"RTE, dev"\t\t\t\n' + spreadsheet(csv.QUOTE_MINIMAL),
    "padded": RTE.replace("\t", " \t "),
    "quoted as needed": spreadsheet(csv.QUOTE_MINIMAL),
    "all quoted": spreadsheet(csv.QUOTE_ALL),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_tsv_file_reads_the_same_however_it_was_saved(tmp_path, content):
    assert load(tmp_path, content) == EXPECTED


def test_cola_has_no_header_and_keeps_its_quotation_marks(tmp_path):
    examples = load(tmp_path, 'a\t1\t\t"Go home."\nb\t0\t*\tHome go.', "cola")
    assert examples == _data.Examples([('"Go home."',), ("Home go.",)], [1, 0])


def test_cola_with_commas_is_told_of_tabs(tmp_path):
    with pytest.raises(InputError, match="needs tabs"):
        load(tmp_path, "a,1,,Go home.\n", "cola")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (RTE + "2\tonly one\n", r"dev.tsv, row 4: expected 4 fields"),
        (RTE + "2\ta\tb\tentailment\textra\n", r"dev.tsv, row 4: expected 4 fields"),
        (RTE + "\n2\ta\tb\tneutral\n", r"dev.tsv, row 5: the label .* 'neutral'"),
        (RTE + "2\ta\t \tentailment\n", r"row 4: `sentence2` has no text"),
        (RTE.replace("\t", ";"), "needs tabs"),
        (RTE.replace("\t", ","), "needs tabs"),
        (RTE.replace("sentence1", "premise"), "one column `sentence1`"),
        (RTE.splitlines()[0], "has no rows"),
        ("", "has no rows"),
        (RTE.encode("utf-16"), "save it as UTF-8"),
        (RTE.encode("cp1252"), "save it as UTF-8"),
        (
            RTE.splitlines()[0] + '\n0\t"Yes, go."\tb\tentailment',
            "row 2: the quotation",
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_row(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


def test_parquet_in_the_layout_of_the_hub(tmp_path):
    write_parquet(tmp_path / "rte" / "validation-00000-of-00001.parquet")
    assert _data.load("rte", "validation", tmp_path) == EXPECTED


def test_an_unlabelled_parquet_row_is_refused(tmp_path):
    write_parquet(tmp_path / "validation.parquet", label=[0, -1])
    with pytest.raises(InputError, match=r"row 2: the label .* -1"):
        _data.load("rte", "validation", tmp_path)


def test_a_missing_or_ambiguous_split_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"no train\.tsv"):
        _data.load("rte", "train", tmp_path)
    write_parquet(tmp_path / "validation.parquet")
    with pytest.raises(InputError, match="Several files"):
        load(tmp_path, RTE)


def test_the_hub_is_asked_for_the_split_s_parquet_file(tmp_path, monkeypatch):
    def download(repo_id, filename, *, repo_type):
        assert (repo_id, repo_type) == ("nyu-mll/glue", "dataset")
        assert filename == "rte/validation-00000-of-00001.parquet"
        return str(write_parquet(tmp_path / filename))

    monkeypatch.setattr(
        pytest.importorskip("huggingface_hub"), "hf_hub_download", download
    )
    assert _data.load("rte", "validation", None) == EXPECTED


def test_a_failed_download_points_to_data_dir(monkeypatch):
    def download(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr(
        pytest.importorskip("huggingface_hub"), "hf_hub_download", download
    )
    with pytest.raises(InputError, match="--data-dir"):
        _data.load("cola", "train", None)
