"""Hundreds of small files are read together, which changes neither their rows, their order nor their errors."""

import csv
import gzip
import io
import json
import random
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lazydata as ld
from lazydata.order import in_memory
from lazydata.sources.file_reader import FileReader

FILES = 300


def as_csv(rows):
    writer = csv.DictWriter(text := io.StringIO(), ["text", "other"])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode("utf-8-sig")


def as_parquet(rows):
    table = pa.Table.from_pylist(rows, pa.schema({"text": pa.string(), "other": pa.string()}))
    pq.write_table(
        table,
        stored := io.BytesIO(),
        row_group_size=2,
        compression=None,
        write_statistics=False,
        write_page_checksum=True,
    )
    return stored.getvalue()


WRITERS = {
    "jsonl": lambda rows: "\r\n\n".join(map(json.dumps, rows)).encode(),
    "json": lambda rows: json.dumps(rows[0], indent=1).encode(),
    "txt": lambda rows: "\r\n".join(row["text"] for row in rows).encode(),
    "csv": as_csv,
    "csv.gz": lambda rows: gzip.compress(as_csv(rows)),
    "jsonl.zst": lambda rows: pa.compress("\n".join(map(json.dumps, rows)).encode(), "zstd", asbytes=True),
    "parquet": as_parquet,
}


def write(folder, ending):
    """The texts of each file. Some files have none."""
    rng, files = random.Random(0), []
    for file in range(FILES):
        count = 1 if ending == "json" else rng.randrange(6)
        texts = [f'{file}-{row}, "বাংলা"' + "x" * rng.randrange(40) for row in range(count)]
        (folder / f"{file:03}.{ending}").write_bytes(WRITERS[ending]([{"text": t, "other": "a\nb"} for t in texts]))
        files.append(texts)
    return files


def texts_of(batches):
    return [text for batch in batches for text in batch["text"]]


@pytest.fixture(autouse=True)
def together(monkeypatch):
    """Whether each attempt to read files together succeeded. No source is held in memory."""
    monkeypatch.setattr(in_memory, "MEMORY_BYTES", 0)
    outcomes, read_small = [], FileReader.read_small

    def watched(reader, files):
        outcomes.append(found := read_small(reader, files))
        return found

    monkeypatch.setattr(FileReader, "read_small", watched)
    return outcomes


@pytest.mark.parametrize("ending", WRITERS)
@pytest.mark.parametrize("shuffled", [False, True])
def test_files_read_together_give_the_batches_of_files_read_singly(tmp_path, monkeypatch, together, ending, shuffled):
    written = [text for texts in write(tmp_path, ending) for text in texts]
    rows = ld.source(tmp_path, columns=["text"])
    stream, options = (rows.shuffle(5), {"lanes": 2}) if shuffled else (rows, {})
    loader = stream.batches(7, epochs=1, **options)
    first, state = texts_of(islice(coming := iter(loader), 30)), loader.state_dict()
    rest = texts_of(coming)
    assert together and all(together)
    assert sorted(first + rest) == sorted(written) and (first + rest == written) != shuffled
    for _ in ("together", "singly"):
        loader = stream.batches(7, epochs=1, **options)
        assert texts_of(loader) == first + rest
        loader.load_state_dict(state)
        assert texts_of(loader) == rest
        monkeypatch.setattr(FileReader, "read_small", lambda reader, files: None)


BAD = [
    ("jsonl", b'{"text": "kept"}\n{"text": \n', "line 2", ["kept"]),
    ("jsonl", b'{"text": "kept"}\n{"text": 5}\n', "line 2", ["kept"]),
    ("txt", b"kept\n\xff\n", "line 2", ["kept"]),
    ("txt", b"<!doctype html>\n<p>Sign in", "HTML page", []),
    ("txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS", []),
    ("csv", b'text,other\r\nkept,b\r\n"open,b\r\n', "line 3", ["kept"]),
    ("csv", b"text,other\r\nkept,b\r\n\xff,b\r\n", "line 3", ["kept"]),
    ("parquet", as_parquet([{"text": "lost"}])[:-20], "cut short", []),
    ("parquet", as_parquet([{"text": "lost"}]).replace(b"text", b"te\xfft"), "cut short", []),
    (
        "parquet",
        as_parquet([{"text": t} for t in ("lost", "too", "kept")]).replace(b"lost", b"last"),
        "row 0",
        ["kept"],
    ),
]


@pytest.mark.parametrize(("ending", "content", "cause", "kept"), BAD)
def test_a_bad_file_among_them_is_named_or_skipped(tmp_path, ending, content, cause, kept):
    files = write(tmp_path, ending)
    (tmp_path / f"150.{ending}").write_bytes(content)
    files[150] = kept
    with pytest.raises(ld.LazyDataError, match=rf"150\.{ending}.*{cause}"):
        list(ld.source(tmp_path, columns=["text"]).batches(7, epochs=1))
    skipping = ld.source(tmp_path, columns=["text"], on_error="skip")
    assert texts_of(skipping.batches(7, epochs=1)) == [text for texts in files for text in texts]


@pytest.mark.parametrize(
    ("ending", "content", "texts"),
    [
        ("csv", b"other,text\nb,swapped\n", ["swapped"]),
        ("json", b'{"text": {"0": "a", "1": "b"}}', ["a", "b"]),
        ("json", b'[{"text": "a"}, {"text": "b"}]', ["a", "b"]),
    ],
)
def test_a_file_that_is_laid_out_differently_gives_its_own_rows(tmp_path, ending, content, texts):
    files = write(tmp_path, ending)
    (tmp_path / f"150.{ending}").write_bytes(content)
    files[150] = texts
    assert texts_of(ld.source(tmp_path, columns=["text"]).batches(7, epochs=1)) == [t for own in files for t in own]


@pytest.mark.parametrize(
    ("ending", "content", "cause"), [("jsonl", b'{"body": "a"}', "no column 'text'"), ("txt", b"a\0b\0", "UTF-16")]
)
def test_a_file_that_cannot_be_used_is_refused(tmp_path, ending, content, cause):
    write(tmp_path, ending)
    (tmp_path / f"150.{ending}").write_bytes(content)
    with pytest.raises(ld.LazyDataError, match=rf"150\.{ending}.*{cause}"):
        list(ld.source(tmp_path, columns=["text"]).batches(7, epochs=1))


def test_a_row_in_a_later_row_group_is_located(tmp_path):
    write(tmp_path, "parquet")
    (tmp_path / "150.parquet").write_bytes(as_parquet([{"text": text} for text in "abcde"]))
    with pytest.raises(ld.LazyDataError, match=r"150\.parquet, row 3"):
        list(ld.source(tmp_path).filter(lambda row: 1 / (row["text"] != "d")).batches(7, epochs=1))


@pytest.mark.parametrize(
    ("ending", "empty", "filled"),
    [("csv", b"\n", b"\nother,text\na,b\n"), ("parquet", as_parquet([]), as_parquet([{"text": "b", "other": "a"}]))],
)
def test_a_run_of_empty_files_adds_no_rows(tmp_path, ending, empty, filled):
    for file in range(FILES):
        (tmp_path / f"{file:03}.{ending}").write_bytes(empty if file < 140 else filled)
    assert texts_of(ld.source(tmp_path, columns=["text", "other"]).batches(7, epochs=1)) == ["b"] * (FILES - 140)
