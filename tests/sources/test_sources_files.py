import csv
import gzip
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
from contextlib import closing
from itertools import zip_longest

import fsspec
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lazydata.base.cache import Cache
from lazydata.base.errors import Closed, LazyDataError
from lazydata.base.rows import BlockSizes
from lazydata.sources.base.session import Session
from lazydata.sources.base.utf8 import is_utf8
from lazydata.sources.formats.json.jsonl import JsonLinesFile
from lazydata.sources.formats.parquet import ParquetFile
from lazydata.sources.source import make_source
from reading import ALL, ROWS, read, rows_of, write


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.json.gz", "a.jsonl.zst", "A [1].JSONL"])
def test_any_slice_of_any_format_is_the_slice_of_its_rows(tmp_path, name):
    rng = random.Random(0)
    with closing(Session()) as session:
        session.batch_bytes = 3000
        reader = make_source(write(tmp_path / name, group=500)).open(session, None)
        assert rows_of(reader) == ROWS
        for _ in range(40):
            rows = slice(rng.randrange(520), rng.choice([None, rng.randrange(520)]), rng.choice([None, 1, 3, 64]))
            assert rows_of(reader, rows) == ROWS[rows]


@pytest.mark.parametrize("cache_bytes", [None, 1])
@pytest.mark.parametrize(("name", "kind"), [("a.parquet", ParquetFile), ("a.jsonl.gz", JsonLinesFile)])
@pytest.mark.parametrize("strided", [True, False])
def test_lanes_share_one_decoding_and_survive_eviction(tmp_path, monkeypatch, name, kind, strided, cache_bytes):
    calls, decode = [], kind.decode
    monkeypatch.setattr(kind, "decode", lambda self, block: calls.append(block) or decode(self, block))
    monkeypatch.setattr("lazydata.sources.file_reader._TINY_SOURCE_BYTES", 0)
    slices = [slice(k, None, 8) if strided else slice(k * 63, k * 63 + 63) for k in range(8)]
    with closing(Session(open_blocks=8)) as session:
        session.batch_bytes = 3000
        if cache_bytes:
            session.batches, session.decoders = Cache(cache_bytes), Cache(cache_bytes)
        reader = make_source(write(tmp_path / name, group=500)).open(session, None)
        steps = list(zip_longest(*(reader.read(0, 0, rows) for rows in slices)))
    for lane, rows in enumerate(slices):
        assert [row for step in steps if step[lane] for row in step[lane].to_pylist()] == ROWS[rows]
    assert cache_bytes or calls == [0]


def test_a_tiny_source_is_read_from_disk_once(tmp_path):
    with closing(Session()) as session:
        reader = make_source(write(tmp_path / "a.jsonl")).open(session, None)
        assert rows_of(reader) == ROWS
        (tmp_path / "a.jsonl").unlink()
        assert rows_of(reader) == ROWS


@pytest.mark.parametrize("seed", range(12))
def test_byte_blocks_hold_every_line_once_and_know_its_number(tmp_path, seed):
    rng = random.Random(seed)
    sizes = BlockSizes(stream_bytes=rng.choice([7, 16, 50, 300]))
    text, expected = "\ufeff" * (seed % 2), []
    for _ in range(25):
        text += rng.choice(["", "", "\n", " \r\n"])
        expected.append({"line": text.count("\n") + 1, "text": "ক\u2028" * rng.choice([0, 1, 30])})
        text += json.dumps(expected[-1], ensure_ascii=False) + rng.choice(["\n", "\r\n"])
    path = tmp_path / "a.jsonl"
    path.write_bytes((text.rstrip() if seed % 3 else text).encode())
    with closing(Session(block_sizes=sizes)) as session:
        session.batch_bytes = rng.choice([5, 64, 4096])
        reader = make_source(path).open(session, None)
        assert rows_of(reader) == expected
        for block in range(len(reader.blocks(0))):
            for index, row in enumerate(row for batch in reader.read(0, block, ALL) for row in batch.to_pylist()):
                assert reader.locate(0, block, index) == f"{path}, line {row['line']}"


def test_json_values_stay_what_they_were(tmp_path):
    rows = [
        {"text": "2020-01-01", "meta": {"days": ["2020-01-01 10:00:00"]}, "junk": [1, "a"][i % 2]} for i in range(4)
    ]
    path = write(tmp_path / "a.jsonl", rows)
    for columns in ["text"], ["meta", "text"]:
        assert read(path, columns=columns) == [{name: row[name] for name in columns} for row in rows]
    assert read(path) == rows
    with pytest.raises(LazyDataError, match=r"line 1: column 'junk'.*columns="):
        read(path, columns=["junk"])
    rows = [{"text": row["text"], "meta": row["meta"]} for row in rows]
    assert read(write(tmp_path / "b.jsonl", rows)) == rows


def test_json_keys_and_types_that_turn_up_late_are_kept(tmp_path):
    early, late = (
        {"n": 1, "meta": {"a": 1}, "pad": "x" * 99},
        {"n": 0.5, "meta": {"a": 1, "b": "c"}, "day": "2020-01-01"},
    )
    path = write(tmp_path / "a.jsonl", [early] * 2000 + [late])
    for column in late:
        assert read(path, columns=[column], batch_bytes=9000)[-1] == {column: late[column]}


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("columns", [None, ["text"]])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"text": "\xff"}', "not valid UTF-8"),
        (b'{"text": 5}', "column 'text' holds 5"),
        (b'{"text": "\\ud800"}', "half of a surrogate pair"),
        (b"[1]", "not a JSON object"),
        (b"null", "not a JSON object"),
    ],
)
def test_a_broken_line_is_named(tmp_path, name, columns, line, cause):
    good = b'{"text": "some words of text"}\n\n' * 3000
    with pa.output_stream(tmp_path / name) as stream:
        stream.write(good + line + b"\n" + good)
    with pytest.raises(LazyDataError, match=f"{name}, line 6001: .*{cause}"):
        read(tmp_path / name, columns=columns, batch_bytes=20_000, sizes=BlockSizes(stream_bytes=70_000))


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.gz", "a.jsonl.zst"])
def test_a_cut_file_is_an_error(tmp_path, name):
    path = write(tmp_path / name)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(LazyDataError, match=f"{name}.*cut short"):
        read(path)


def test_empty_files_have_no_rows_and_gzip_may_have_several_members(tmp_path):
    (tmp_path / "a.jsonl").touch()
    pq.write_table(pa.table({"text": pa.array([], pa.string())}), tmp_path / "b.parquet")
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a"}\n') + gzip.compress(b'{"text": "b"}\n'))
    assert read(tmp_path, columns=["text"]) == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize("bad", [b"\xff", b"\xe0\xa6", b"\xed\xa0\x80", b"\xc0\x80"])
def test_invalid_utf8_in_parquet_is_named(tmp_path, bad):
    texts = pa.array([b"fine"] * 7 + [bad, b"\x95" if bad == b"\xe0\xa6" else b""]).view(pa.string())
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=5)
    with pytest.raises(LazyDataError, match=r"a\.parquet, row 7: column 'text' is not valid UTF-8"):
        read(tmp_path)


def test_the_utf8_check_agrees_with_python():
    rng = random.Random(0)
    edges = bytes.fromhex("00 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ed ef f0 f1 f4 f5 ff")
    verdicts = set()
    for _ in range(5000):
        data = bytearray("".join(rng.choices("aéক\ud7ff😀\U0010ffff", k=rng.choice([0, 1, 2, 40]))).encode())
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.randrange(2)] = rng.choices(edges)
        cut = rng.choice([0, rng.randrange(len(data) + 1)])
        texts = [bytes(data[:cut]), bytes(data[cut:])]
        expected = all(text.decode(errors="ignore").encode() == text for text in texts)
        assert is_utf8(pa.array([b"\xff", None, *texts], pa.large_binary()).view(pa.large_string())[1:]) == expected
        verdicts.add(expected)
    assert verdicts == {True, False}


def test_every_kind_of_string_comes_as_large_string(tmp_path):
    texts = pa.array(["a", None, "b"])
    table = pa.table({"a.b": texts.dictionary_encode(), "v": texts.cast(pa.string_view()), "a": [{"b": 1}] * 3})
    pq.write_table(table, tmp_path / "a.parquet")
    with closing(Session()) as session:
        (batch,) = make_source(tmp_path).open(session, ["v", "a.b"]).read(0, 0, ALL)
    assert batch.columns == [texts.cast(pa.large_string())] * 2


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_columns_pick_rename_and_narrow(tmp_path, name):
    path = write(tmp_path / name)
    assert read(path, columns={"text": "body", "id": "n"}, only=["n"]) == [{"n": row["id"]} for row in ROWS]
    assert read(path, only=[]) == [{}] * len(ROWS)
    with pytest.raises(LazyDataError, match=rf"{name}.* no column 'content'.*\['id', 'text'\]"):
        read(path, only=["content"])
    with pytest.raises(LazyDataError, match=rf"{name}.* no column 'text'.*\['body'\]"):
        read(path, columns={"text": "body"}, only=["text"])


def test_folders_globs_and_lists(tmp_path):
    folder = tmp_path / "set [1]"
    first, second = write(folder / "a.parquet", ROWS[:9]), write(folder / "b" / "c.jsonl", ROWS[9:])
    for stray in "_SUCCESS", ".a.parquet", "README.md", "dataset_info.json", "_temporary/x.parquet":
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_text("no data")
    assert read(folder) == read([second, first]) == read([folder / "*", f"{folder}/**/*.jsonl"]) == ROWS
    assert read(f"file://{first}") == read(shutil.copy(first, tmp_path / "blob"), format="parquet") == ROWS[:9]


def test_split_chooses_among_the_files_of_a_folder(tmp_path):
    write(tmp_path / "train-0.parquet", ROWS[:9])
    write(tmp_path / "dev.parquet", ROWS[9:])
    assert (read(tmp_path), read(tmp_path, split="validation")) == (ROWS[:9], ROWS[9:])
    with pytest.raises(LazyDataError, match="split 'test'"):
        read(tmp_path, split="test")


def test_other_urls_go_through_fsspec(tmp_path):
    memory = fsspec.filesystem("memory")
    for name, rows in ("a.parquet", ROWS[:9]), ("b.jsonl.gz", ROWS[9:]):
        memory.put_file(write(tmp_path / name, rows), f"/{tmp_path.name}/{name}")
    root = f"memory://{tmp_path.name}"
    assert read(root) == read(f"{root}/*") == read([f"{root}/a.parquet", f"{root}/b.jsonl.gz"]) == ROWS
    assert make_source(root).describe() == make_source(tmp_path).describe()
    archive = shutil.make_archive(tmp_path.with_suffix(".all"), "zip", tmp_path)
    assert read(f"zip://*.parquet::{archive}") == ROWS[:9]


def test_the_description_follows_the_data_and_not_its_place(tmp_path):
    here, there = (make_source(write(tmp_path / folder / "a.parquet").parent) for folder in "xy")
    assert json.loads(json.dumps(here.describe())) == there.describe() == pickle.loads(pickle.dumps(here)).describe()
    assert make_source(tmp_path / "x", columns=["id"]).describe() != here.describe()
    assert make_source(write(tmp_path / "z" / "a.parquet", ROWS[1:])).describe() != here.describe()


@pytest.mark.parametrize(
    ("what", "options", "message"),
    [
        ("data/missing.parquet", {}, "missing.parquet does not exist"),
        ("squad", {}, "owner/name"),
        ("*.parquet", {}, "no file matches"),
        (".", {}, "no data files"),
        ("notes.xyz", {}, "format="),
        ("nowhere://a.parquet", {}, "scheme"),
        ([], {}, "empty"),
        ([{"text": "a"}], {}, "a dict is not a source"),
        ("a.parquet", {"format": "xls"}, "'xls' is not known"),
        ("a.parquet", {"colums": ["a"]}, "colums= is not an option"),
        ("a.parquet", {"columns": []}, "columns=.* not usable"),
        ("a.parquet", {"columns": {"a": "x", "b": "x"}}, "same name"),
        ("a.parquet", {"revision": "main"}, "not a Hub dataset"),
        ("a.parquet", {"split": None}, "split=None"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, monkeypatch, what, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.xyz").touch()
    with pytest.raises(LazyDataError, match=message):
        read(what, **options)


def test_closing_ends_reads_and_closes_files(tmp_path):
    session = Session()
    session.batch_bytes = 1000
    reader = make_source([write(tmp_path / "a.parquet"), write(tmp_path / "b.jsonl")]).open(session, None)
    reads = [reader.read(file, 0, ALL) for file in (0, 1)]
    assert all(len(next(batches)) for batches in reads)
    session.close()
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]
    with pytest.raises(Closed):
        next(reads[0])


def test_local_files_import_no_heavy_library(tmp_path):
    write(tmp_path / "a.parquet"), write(tmp_path / "b.jsonl")
    script = f"""
import sys
from lazydata.sources.base.session import Session
from lazydata.sources.source import make_source
reader = make_source({str(tmp_path)!r}).open(Session(), ["text"])
assert all(list(reader.read(file, 0, slice(0, None, 2))) for file in (0, 1))
print(*{{"datasets", "pandas", "huggingface_hub", "torch"}} & set(sys.modules), end="")
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout == b""


def test_parquet_of_other_writers(data):
    for path in sorted((data / "parquet").glob("*.parquet")):
        assert read(path) == pq.read_table(path).to_pylist(), path.name
    with (data / "parquet" / "delta_byte_array_expect.csv").open() as stream:
        expected = [{name: value or None for name, value in row.items()} for row in csv.DictReader(stream)]
    assert read(data / "parquet" / "delta_byte_array.parquet") == expected
