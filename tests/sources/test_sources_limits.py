"""Each read runs in a process of its own, which may grow by only so much memory."""

import gzip
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest

from lazydata.base.errors import LazyDataError
from lazydata.sources.formats.limits import MAX_NESTING, is_too_deep
from lazydata.sources.source import make_source, read_in_order

MB = 1 << 20
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's RLIMIT_DATA")

CAPPED = """
import gc, json, os, resource, sys
import psutil, pyarrow as pa, pyarrow.compute as pc
from lazydata.base.errors import LazyDataError
from lazydata.sources.formats.limits import is_too_deep
from lazydata.sources.base.session import Session
from lazydata.sources.source import make_source
from lazydata.sources.base.utf8 import is_utf8

is_too_deep(b"[" * 999), is_utf8(pa.array(["a"], pa.large_string()))
gc.disable()  # A refused document's memory must not wait for the collector.
cap = psutil.Process().memory_info().data + (int(sys.argv[1]) << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for path in sys.argv[3:]:
    session = Session()
    try:
        reader = make_source(path, on_error=sys.argv[2]).open(session, None)
        batches = (batch for block in range(len(reader.blocks(0))) for batch in reader.read(0, block, slice(0, None)))
        print(sum(batch.nbytes for batch in batches))
    except LazyDataError as error:
        print(error)
    session.close()
"""


def capped(megabytes, paths, monkeypatch, on_error="raise"):
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "system")  # The others reserve address space by the gigabyte.
    command = [sys.executable, "-c", CAPPED, str(megabytes), on_error, *paths]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip((path.name for path in paths), done.stdout.splitlines(), strict=True))


@pytest.mark.slow
def test_bombs_endless_lines_and_deep_nesting_are_refused_within_a_memory_cap(tmp_path, monkeypatch):
    four_gigabytes = gzip.compress(b"a" * (16 * MB)) * 256
    for name, head in {"a.jsonl": b'{"text": "', "a.json": b'[{"text": "', "a.txt": b"", "a.csv": b'text\n"'}.items():
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(head) + four_gigabytes)
    with open(tmp_path / "endless.jsonl", "wb") as sparse:
        sparse.truncate(4096 * MB)
    nested = b'{"a": ' + b"[" * MB + b"]" * MB + b"}"
    (tmp_path / "deep.jsonl").write_bytes(nested)
    (tmp_path / "deep.json").write_bytes(b"[" + nested + b"]")
    repeated = pa.DictionaryArray.from_arrays([0] * 1000, ["a" * MB])
    pq.write_table(pa.table({"text": repeated}), tmp_path / "repeats.parquet", store_schema=False)
    outcomes = capped(800, sorted(tmp_path.iterdir()), monkeypatch)
    assert int(outcomes.pop("repeats.parquet")) >= 1000 * MB
    for name, outcome in outcomes.items():
        assert name in outcome
        assert ("100 levels" if "deep" in name else "256 MB") in outcome


@pytest.mark.slow
def test_a_50_mb_document_is_read_within_a_memory_cap(tmp_path, monkeypatch):
    from lazydata.sources.formats.tfrecord.writer import write_tfrecord

    text = "word " * (10 * MB)
    table = pa.table({"text": [text]})
    pq.write_table(table, tmp_path / "a.parquet")
    write_tfrecord(tmp_path / "a.tfrecord", table.to_batches())
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    row = json.dumps({"text": text})
    for name, content in {"a.jsonl": row, "a.json": f"[{row}]", "a.txt": text, "a.csv": f"text\n{text}"}.items():
        (tmp_path / name).write_text(content + "\n")
    for name, outcome in capped(800, sorted(tmp_path.iterdir()), monkeypatch).items():
        assert outcome.isdigit() and 0 <= int(outcome) - len(text) < 100, (name, outcome)


def test_nesting_counts_brackets_outside_strings_only():
    def nested(levels, inner):
        return b"[" * levels + json.dumps(inner).encode() + b"]" * levels

    assert not is_too_deep(nested(MAX_NESTING, '\\"' + "[{" * 500))
    assert is_too_deep(nested(MAX_NESTING + 1, "]}" * 500))
    assert is_too_deep(b'["\\\\", ' + nested(MAX_NESTING, 1) + b"]")
    assert is_too_deep(b'{"a":\n' * (MAX_NESTING + 1))
    assert not is_too_deep(b'{"a": [1]}\n' * 1000)


def test_a_codec_that_runs_out_of_memory_is_neither_blamed_on_the_file_nor_skipped(tmp_path, monkeypatch):
    text = b'{"text": "a"}\n'
    # A zstd frame that declares a window of 128 MB, and has one raw block.
    (path := tmp_path / "a.jsonl.zst").write_bytes(
        b"\x28\xb5\x2f\xfd\0" + bytes([17 << 3]) + (len(text) << 3 | 1).to_bytes(3, "little") + text
    )
    assert int(capped(800, [path], monkeypatch, "skip")[path.name]) > 0
    assert "memory ran out" in capped(64, [path], monkeypatch, "skip")[path.name]


def test_rows_that_the_json_parser_leaves_out_are_noticed(tmp_path, monkeypatch):
    (path := tmp_path / "a.jsonl").write_text('{"a": 1}\n\n{"a": 2}\n' * 500)
    assert sum(map(len, read_in_order(make_source(path)))) == 1000
    monkeypatch.setattr(pyarrow.json, "read_json", lambda *given, read=pyarrow.json.read_json: read(*given)[1:])
    with pytest.raises(LazyDataError, match="memory ran out"):
        list(read_in_order(make_source(path, on_error="skip")))
