"""Files as people, Windows and spreadsheets save them."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lazydata.base.errors import LazyDataError
from reading import read
from test_sources_formats import as_csv, saved

ROWS = [
    {"id": "007", "text": 'Café, "noir"; deux\nlignes', "when": "2024-01-02"},
    {"id": "1.0", "text": "NA", "when": ""},
    {"id": "null", "text": " one, two, three ", "when": "1e5"},
]
CSV = as_csv(ROWS, lineterminator="\n").decode()
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
QUESTION = {"id": "q", "question": "Où?", "answers": [{"text": "Café", "answer_start": 0}]}
SQUAD = json.dumps({"data": [{"paragraphs": [{"context": "Café", "qas": [QUESTION]}]}]}, ensure_ascii=False, indent=1)
SAVED = {
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": as_csv(ROWS),
    "cr.csv": CSV.replace('lignes"', "\0").replace("\n", "\r").replace("deux\r", "deux\n").replace("\0", 'lignes"'),
    "MY DATA [1].CSV": CSV.rstrip("\n"),
    "blank.csv": "\n\n" + CSV.replace("\n1.0", "\n\n,,\n  \n1.0") + ",,\n\n",
    "semicolons.csv": as_csv(ROWS, delimiter=";"),
    "declared.csv": b"sep=;\r\n" + as_csv(ROWS, delimiter=";"),
    "tabs.csv": as_csv(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "title.csv": "Survey of 2024\n" + CSV,
    "spaced title.csv": "Survey\n\n" + CSV,
    "padded title.csv": "Survey,,\nMade on Monday,,\n,,\n" + CSV,
    "spaced header.csv": CSV.replace("id,text,when", "id, text , when"),
    "unused columns.csv": as_csv([{**row, "": ""} for row in ROWS]),
    "lines.json": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").rstrip(),
    "array.JSON": "\ufeff\r\n" + json.dumps(ROWS, indent="\t").replace("\n", "\r\n"),
    "array.jsonl": json.dumps(ROWS),
    "indented.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_saved_files_give_the_clean_rows(tmp_path, name):
    path = saved(tmp_path, name, SAVED[name])
    assert read(path) == ROWS
    assert read(path, only=["text"]) == [{"text": row["text"]} for row in ROWS]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL), ("a.json", SQUAD), ("a.txt", "Café\nnoir")], ids="abcd"
)
def test_another_encoding_is_an_option_that_the_error_suggests(tmp_path, name, text, encoding):
    expected = read(saved(tmp_path, name, text))
    path = saved(tmp_path, name, text.encode(encoding))
    assert read(path, encoding=encoding) == expected
    with pytest.raises(LazyDataError, match="encoding="):
        read(path)


def test_unclear_tables_name_the_option_that_settles_them(tmp_path):
    path = saved(tmp_path, "a.csv", "text\nyes,please\nno,thanks\n")
    with pytest.raises(LazyDataError, match="skip_lines="):
        read(path)
    assert read(path, skip_lines=1) == [{"yes": "no", "please": "thanks"}]
    assert read(path, delimiter="\t") == [{"text": "yes,please"}, {"text": "no,thanks"}]
    path = saved(tmp_path, "a.tsv", '"Go" he said\t1\n"Stay\t0\n')
    assert [row["text"] for row in read(path, header=["text", "n"], quoted=False)] == ['"Go" he said', '"Stay']


def test_the_lower_of_two_header_rows_is_found_by_a_needed_column(tmp_path):
    path = saved(tmp_path, "a.csv", "Details,,Dates\n" + CSV)
    assert read(path, columns=list(ROWS[0])) == read(path, skip_lines=1) == ROWS
    with pytest.raises(LazyDataError, match="two header rows; pass skip_lines=1"):
        read(path)


def test_a_cell_that_spells_a_needed_column_is_no_header(tmp_path):
    with pytest.raises(LazyDataError, match=r"no column 'text'.*\['kind', 'body'\]"):
        read(saved(tmp_path, "a.csv", "kind,body\ntext,hello\nimage,cat\n"), only=["text"])


def test_squad_offsets_may_be_written_as_text(tmp_path):
    path = saved(tmp_path, "a.json", SQUAD.replace('"answer_start": 0', '"answer_start": "0"'))
    assert read(path)[0]["answers"] == {"text": ["Café"], "answer_start": [0]}


def test_a_single_column_is_not_split_at_its_semicolons(tmp_path):
    path = saved(tmp_path, "a.csv", 'text\n"a, b"\nc; d\ne; f\ng; h\n')
    assert read(path, only=["text"]) == [{"text": text} for text in ("a, b", "c; d", "e; f", "g; h")]


def test_notes_and_lock_files_in_a_folder_are_left_out(tmp_path):
    for name in "_SUCCESS", ".hidden.csv", "~$a.csv", "notes.txt", "README.txt":
        saved(tmp_path, name, "not data")
    saved(tmp_path, "a.csv", CSV)
    assert read(tmp_path) == ROWS
    assert read(tmp_path, format="text") == [{"text": "not data"}]


def test_files_may_differ_in_string_type_and_in_unused_columns(tmp_path):
    kinds = [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())]
    for index, (kind, other) in enumerate(zip(kinds, [1, "one", [1.5]], strict=True)):
        pq.write_table(pa.table({"text": pa.array(["a"], kind), "other": [other]}), tmp_path / f"{index}.parquet")
    saved(tmp_path, "3.json", json.dumps([{"text": "a", "other": other} for other in (1, "one", {})]))
    assert read(tmp_path, only=["text"]) == [{"text": "a"}] * 6


def test_parquet_testing_files_give_their_expected_values(data):
    paths = sorted((data / "parquet").glob("*.parquet"))
    assert paths
    for path in paths:
        rows = read(path, batch_bytes=500)
        assert rows == pq.read_table(path).to_pylist(), path.name
        if (listed := path.with_name(f"{path.stem}_expect.csv")).exists():
            with listed.open(newline="") as stream:
                expected = list(csv.reader(stream))[1:]
            assert [["" if value is None else str(value) for value in row.values()] for row in rows] == expected
            assert [list(row.values()) for row in read(listed)] == expected
