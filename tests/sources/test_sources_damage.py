import gzip
import json
import logging
import random
import struct
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lazydata as ld
from lazydata.base.buffers import utf8
from lazydata.base.errors import LazyDataError
from lazydata.base.rows import BlockSizes
from lazydata.sources.base.session import Session
from lazydata.sources.formats.tfrecord.framing import frame
from lazydata.sources.formats.tfrecord.writer import write_tfrecord
from lazydata.sources.source import make_source
from lazydata.sources.transport.download import Downloader
from reading import force_block_sizes
from seqio_cache import write_numbers

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
HTML = b"\n<!DOCTYPE html>\n<html><body>Please sign in</body></html>\n"
BAD_LINES = [
    b'{"id": 1, "text": "cut',
    b"[1, 2]",
    b'{"id": 1, "text": "\xff"}',
    b'{"id": 1, "text": 7}',
    b'{"id": 1, "text": "\\ud800"}',
    b'{"id": ' + b"[" * 500 + b"]" * 500 + b"}",
    b"\0" * 40,
]


def table(count, width=100):
    noise = random.Random(0)
    return pa.table({"id": range(count), "text": [noise.randbytes(width // 2).hex() for _ in range(count)]})


def jsonl(count, bad=()):
    rows = [json.dumps(row).encode() for row in table(count).to_pylist()]
    for turn, number in enumerate(bad):
        rows[number] = BAD_LINES[turn % len(BAD_LINES)]
    return b"\n".join(rows) + b"\n"


def put(path, content):
    path.write_bytes(content)
    return path


def skipping(path, *, max_errors=100, **loader_options):
    source = ld.source(path, on_error="skip", max_errors=max_errors)
    with closing(source.batches(64, epochs=1, **loader_options)) as loader:
        return [int(number) for batch in loader for number in batch["id"]], loader.stats()["dropped"]


def read(path, batch_bytes=1 << 20, sizes=BlockSizes(), **options):
    with closing(Session(block_sizes=sizes)) as session:
        session.batch_bytes = batch_bytes
        reader = make_source(path, **options).open(session, None)
        blocks = [(file, block) for file in range(reader.file_count) for block in range(len(reader.blocks(file)))]
        rows = [row for block in blocks for batch in reader.read(*block, slice(0, None)) for row in batch.to_pylist()]
        return rows, dict(session.damage)


@pytest.mark.parametrize("line", BAD_LINES)
def test_a_bad_line_is_named(tmp_path, line):
    with pytest.raises(LazyDataError, match=r"a\.jsonl, line 1001: "):
        read(put(tmp_path / "a.jsonl", jsonl(1000) + line + b"\n"))


@pytest.mark.parametrize("lanes", [1, 3, 8])
def test_bad_lines_are_skipped_counted_and_logged_once(tmp_path, monkeypatch, caplog, lanes):
    force_block_sizes(monkeypatch, BlockSizes(stream_bytes=100_000))
    bad = [0, 5, 6, 700, 701, 1500, 2000, 2998, 2999]
    with caplog.at_level(logging.WARNING, "lazydata"):
        ids, dropped = skipping(put(tmp_path / "a.jsonl", jsonl(3000, bad)), lanes=lanes)
    assert sorted(ids) == [number for number in range(3000) if number not in bad]
    assert dropped == {"damaged_rows": len(bad)}
    named = [message.split("a.jsonl, line ")[1].split(":")[0] for message in caplog.messages if "skipping" in message]
    assert sorted(map(int, named)) == [number + 1 for number in bad]


@pytest.mark.parametrize("lanes", [1, 4])
def test_adding_skip_resumes_a_state_saved_before_the_error(tmp_path, lanes):
    path = put(tmp_path / "a.jsonl", jsonl(30_000, [20_000, 25_000]))
    seen = []
    with closing(ld.source(path).batches(64, epochs=1, lanes=lanes)) as loader:
        with pytest.raises(LazyDataError, match="line 20001"):
            for batch in loader:
                seen += map(int, batch["id"])
        state = loader.state_dict()
    assert seen
    with closing(ld.source(path, on_error="skip").batches(64, epochs=1, lanes=lanes)) as loader:
        loader.load_state_dict(state)
        seen += [int(number) for batch in loader for number in batch["id"]]
    assert seen == skipping(path, lanes=lanes)[0]


@pytest.mark.parametrize("lanes", [1, 4])
def test_the_budget_is_exact(tmp_path, lanes):
    path = put(tmp_path / "a.jsonl", jsonl(9000, [10, 4000, 8000]))
    assert len(skipping(path, max_errors=3, lanes=lanes)[0]) == 8997
    with pytest.raises(LazyDataError, match=r"line 8001.*max_errors=2"):
        skipping(path, max_errors=2, lanes=lanes)


def test_the_budget_of_files_counts_those_that_other_processes_read(tmp_path):
    for number in range(5):
        put(tmp_path / f"{number}.jsonl", LFS if number % 2 == 0 else jsonl(3))
    assert skipping(tmp_path, max_errors=3) == ([0, 1, 2] * 2, {"damaged_files": 3})
    with closing(Session()) as session, pytest.raises(LazyDataError, match=r"4\.jsonl.*max_errors=2"):
        make_source(tmp_path, on_error="skip", max_errors=2).open(session, None).blocks(4)


@pytest.mark.parametrize(("content", "cause"), [(LFS, "Git LFS pointer"), (HTML, "HTML page")])
@pytest.mark.parametrize(
    "ending", [".parquet", ".jsonl", ".json.gz", ".tfrecord", "_ids.npy", ".txt", ".csv", ".arrow"]
)
def test_stand_ins_are_named_and_skipped_in_every_format(tmp_path, ending, content, cause):
    path = put(tmp_path / f"a{ending}", content)
    with pytest.raises(LazyDataError, match=f"a{ending}: .*{cause}"):
        read(path)
    assert read(path, on_error="skip") == ([], {"damaged_files": 1})


def test_a_cut_compressed_file_gives_the_same_rows_at_any_batch_size(tmp_path):
    whole = gzip.compress(jsonl(10_000), 1)
    path = put(tmp_path / "a.jsonl.gz", whole[: len(whole) * 2 // 3])
    with pytest.raises(LazyDataError, match=r"a\.jsonl\.gz.*cut short"):
        read(path)
    rows, damage = read(path, on_error="skip")
    assert len(rows) > 4000 and rows == table(len(rows)).to_pylist() and damage == {"damaged_blocks": 1}
    assert read(path, 33_000, on_error="skip") == (rows, damage)


@pytest.mark.parametrize("lanes", [1, 3, 8])
def test_a_failed_parquet_checksum_costs_the_rest_of_its_row_group(tmp_path, lanes):
    path = tmp_path / "a.parquet"
    pq.write_table(table(4000), path, row_group_size=1000, write_page_checksum=True, use_dictionary=False)
    content = bytearray(path.read_bytes())
    content[pq.read_metadata(path).row_group(2).column(1).data_page_offset + 5000] ^= 1
    put(path, content)
    with pytest.raises(LazyDataError, match=r"a\.parquet, row 2000 or later.*checksum"):
        read(path)
    ids, dropped = skipping(path, lanes=lanes)
    assert (sorted(ids), dropped) == ([*range(2000), *range(3000, 4000)], {"damaged_blocks": 1, "damaged_rows": 1000})


@pytest.mark.parametrize("lanes", [1, 3])
def test_parquet_text_that_is_not_utf8_and_a_cut_file_are_skipped(tmp_path, lanes):
    text = pa.array([b"\xff" if number in (3, 50) else b"ok" for number in range(90)]).view(pa.string())
    pq.write_table(pa.table({"id": range(90), "text": text}), tmp_path / "a.parquet")
    put(tmp_path / "b.parquet", (tmp_path / "a.parquet").read_bytes()[:-20])
    ids, dropped = skipping(tmp_path, lanes=lanes)
    assert sorted(ids) == [number for number in range(90) if number not in (3, 50)]
    assert dropped == {"damaged_rows": 2, "damaged_files": 1}


def test_tfrecords_are_skipped_one_by_one_up_to_a_cut(tmp_path):
    path = tmp_path / "a.tfrecord"
    write_tfrecord(path, table(3000).to_batches())
    content, starts = bytearray(path.read_bytes()), [0]
    while starts[-1] < len(content):
        starts.append(starts[-1] + 16 + struct.unpack_from("<Q", content, starts[-1])[0])
    for record in 0, 1500, 1501:
        content[starts[record] + 20] ^= 1
    junk = pa.array([b"\xff\xff"], pa.large_binary())
    no_example = frame(*utf8(junk.view(pa.large_string()))).tobytes()
    put(path, content[: starts[7]] + no_example + content[starts[7] : -9])
    rows, damage = read(path, on_error="skip")
    assert [row["id"][0] for row in rows] == [number for number in range(2999) if number not in (0, 1500, 1501)]
    assert damage == {"damaged_rows": 4, "damaged_blocks": 1}


def test_missing_columns_and_files_are_never_skipped(tmp_path):
    path = put(tmp_path / "a.jsonl", jsonl(3))
    with pytest.raises(LazyDataError, match="no column 'body'"):
        read(path, on_error="skip", columns=["body"])
    with closing(Session()) as session:
        reader = make_source(path, on_error="skip").open(session, None)
        path.unlink()
        with pytest.raises(LazyDataError, match="check that it exists"):
            reader.blocks(0)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.gz", "a.tfrecord"])
def test_a_failed_fetch_is_never_skipped(tmp_path, monkeypatch, name):
    import fsspec

    path, rows = tmp_path / name, table(8000)
    if name == "a.parquet":
        pq.write_table(rows, path, row_group_size=2000)
    elif name == "a.tfrecord":
        write_tfrecord(path, rows.to_batches())
    else:
        put(path, gzip.compress(jsonl(8000), 1))
    url = f"memory:/{path}"
    fsspec.filesystem("memory").pipe_file(url, path.read_bytes())
    fetch = Downloader.fetch
    for allowed in range(3):
        calls = iter(range(allowed))

        def failing(downloader, wanted, calls=calls):
            if next(calls, None) is None:
                raise LazyDataError("the network is down")
            return fetch(downloader, wanted)

        monkeypatch.setattr(Downloader, "fetch", failing)
        with pytest.raises(LazyDataError, match=r"^the network is down"):
            read(url, on_error="skip")
    fsspec.filesystem("memory").rm(url)


def test_a_seqio_shard_cut_between_records_is_refused_or_counted(tmp_path):
    write_numbers(tmp_path, count=6, shards=2)
    assert len(read(tmp_path)[0]) == 6
    shard = tmp_path / "train.tfrecord-00001-of-00002"
    put(shard, shard.read_bytes()[: shard.stat().st_size // 3])
    with pytest.raises(LazyDataError, match="has 4 records, but its stats file declares 6"):
        read(tmp_path)
    assert len(read(tmp_path, sizes=BlockSizes(is_lenient=True))[0]) == 4
    assert read(tmp_path, on_error="skip")[1] == {"damaged_rows": 2}
    put(shard, shard.read_bytes()[:-1] + b"?")  # A record that is skipped is not counted again as missing.
    assert read(tmp_path, on_error="skip")[1] == {"damaged_rows": 3}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("strays", [[10], [10, 60]])
def test_json_items_that_a_quote_runs_together_are_each_counted(tmp_path, indent, strays):
    rows = [{"id": number, "text": "5 inch@" if number in strays else "a"} for number in range(100)]
    path = put(tmp_path / "a.json", json.dumps(rows, indent=indent).replace("@", '"').encode())
    given, damage = read(path, on_error="skip")
    assert given[:10] == rows[:10] and damage == {"damaged_rows": 100 - len(given)}


def test_json_lines_that_run_together_are_each_counted(tmp_path):
    path = put(tmp_path / "a.jsonl", b'{"id": 0}\n{"id": 1, "text": "cu{"id": 2}\n{"id": 3}\n')
    assert read(path, on_error="skip") == ([{"id": 0}, {"id": 3}], {"damaged_rows": 2})


@pytest.mark.parametrize("line", [b'{"id": 1, "by": {"id": 2}, "text": 7}', b'{"id": 1, "by": {"id": 2}, "text": "cu'])
def test_a_bad_line_counts_once_though_its_first_key_recurs(tmp_path, line):
    path = put(tmp_path / "a.jsonl", b'{"id": 0, "text": "a"}\n' * 2 + line)
    assert read(path, on_error="skip")[1] == {"damaged_rows": 1}


def test_what_follows_a_json_array_is_not_counted_as_one_row(tmp_path):
    path = put(tmp_path / "a.json", b'[{"id": 0}] [{"id": 1}, {"id": 2}]')
    assert read(path, on_error="skip") == ([{"id": 0}], {"damaged_blocks": 1})


def test_bad_rows_of_a_csv_file_whose_lines_end_with_cr_are_each_counted(tmp_path):
    path = put(tmp_path / "a.csv", b"id,text\r0,a\r1,b,c\r2,d\r3,e,f\r4,g\r")
    assert read(path, on_error="skip")[1] == {"damaged_rows": 2}
    with pytest.raises(LazyDataError, match="line 3: "):
        read(path)
