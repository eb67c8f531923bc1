import bz2
import csv
import gzip
import io
import json
import lzma
import random
from contextlib import closing

import fsspec
import pyarrow as pa
import pytest

from lazydata.base.errors import LazyDataError
from lazydata.base.rows import BlockSizes
from lazydata.sources.base.session import Session
from lazydata.sources.formats import lines, plain_text
from lazydata.sources.formats.csv import scan as delimited_scan
from lazydata.sources.formats.json import items as json_items
from lazydata.sources.source import make_source
from reading import read

ROWS = [{"id": str(i), "text": f'বাক্য {i}, "quoted"\n[{{\\' * (i % 5)} for i in range(300)]
TABLE = pa.Table.from_pylist(ROWS)


def as_csv(rows, **dialect):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue().encode()


def as_arrow(table=TABLE, writer=pa.ipc.new_stream, **options):
    out = io.BytesIO()
    with writer(out, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as stream:
        stream.write_table(table, max_chunksize=7)
    return out.getvalue()


def saved(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def blocks_backwards(path, sizes, **options):
    """Each block by a reader of its own, which knows nothing of the blocks before."""
    source = make_source(path, **options)
    with closing(Session(block_sizes=sizes)) as session:
        count = len(source.open(session, None).blocks(0))
        assert count > 5
        batches = [list(source.open(session, None).read(0, block, slice(0, None))) for block in range(count)[::-1]]
    return [row for block in batches[::-1] for batch in block for row in batch.to_pylist()]


CONTENTS = {
    "a.csv": as_csv(ROWS),
    "a.tsv": as_csv(ROWS, delimiter="\t"),
    "a.json": json.dumps(ROWS, indent=2).encode(),
    "a.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS).encode(),
    "a.arrow": as_arrow(),
    "a.feather": as_arrow(writer=pa.ipc.new_file, compression="zstd"),
}
CODECS = {
    "": bytes,
    ".gz": gzip.compress,
    ".BZ2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize("ending", CODECS)
def test_every_format_reads_through_every_codec_in_several_members(tmp_path, name, ending):
    content = CODECS[ending](CONTENTS[name][:1001]) + CODECS[ending](CONTENTS[name][1001:])
    path = saved(tmp_path, name + ending, content)
    assert read(path, batch_bytes=997) == ROWS
    assert read(path, columns={"text": "body"}) == [{"body": row["text"]} for row in ROWS]
    url = f"memory://{tmp_path.name}/{path.name}"
    fsspec.filesystem("memory").pipe(url, content)
    assert read(url) == ROWS


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.xz", "a.json.BZ2", "a.json", "a.arrow", "a.feather"])
def test_a_cut_file_is_named(tmp_path, name):
    stem, ending = name.split(".")[1], "".join("." + part for part in name.split(".")[2:])
    path = saved(tmp_path, name, CODECS[ending](CONTENTS[f"a.{stem}"])[:-30])
    with pytest.raises(LazyDataError, match=name):
        read(path)


@pytest.mark.parametrize("seed", range(12))
def test_csv_blocks_agree_with_the_csv_module(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(delimited_scan, "_LOOK_BACK_BYTES", 3)
    pieces = rng.choice([['"', "\n", ",", "\r\n", "a", "1,b\n"], ["1,looks like a row\n" * 4], ["é", "b"]])
    rows = [{"id": str(i), "text": "".join(rng.choices(pieces, k=rng.randrange(6)))} for i in range(40)]
    path = saved(tmp_path, "a.csv", as_csv(rows, lineterminator=rng.choice(["\n", "\r\n"])))
    sizes = BlockSizes(stream_bytes=path.stat().st_size // rng.randint(8, 24))
    assert read(path, sizes=sizes) == blocks_backwards(path, sizes) == rows


@pytest.mark.parametrize("seed", range(8))
def test_text_blocks_give_each_line_and_paragraph_once(tmp_path, seed):
    rng = random.Random(seed)
    sizes = BlockSizes(stream_bytes=rng.choice([23, 41, 64]))
    paragraphs = ["\n".join(f" বাক্য {i}.{j}" for j in range(rng.randint(1, 6))) for i in range(20)]
    text = "".join(rng.choice(["\n\n", "\n \t\n", "\n\n\n\n"]) + paragraph for paragraph in paragraphs)
    path = saved(tmp_path, "a.txt", text.lstrip("\n").replace("\n", rng.choice(["\n", "\r\n"])))
    assert [row["text"] for row in blocks_backwards(path, sizes)] == "\n".join(paragraphs).split("\n")
    assert [row["text"] for row in blocks_backwards(path, sizes, unit="paragraph")] == paragraphs
    assert [row["text"] for row in read(path, unit="paragraph", batch_bytes=3, sizes=sizes)] == paragraphs
    assert read(path, unit="file", sizes=sizes) == [{"text": text[text.index(" বাক্য") :]}]


def test_arrow_streams_are_cut_into_counted_blocks(tmp_path):
    sizes = BlockSizes(stream_bytes=2000)
    for options in {}, {"compression": "lz4"}, {"use_legacy_format": True}:
        path = saved(tmp_path, "a.arrow", as_arrow(**options))
        assert blocks_backwards(path, sizes) == ROWS
        with closing(Session(block_sizes=sizes)) as session:
            assert sum(make_source(path).open(session, None).blocks(0)) == make_source(path).count() == len(ROWS)
    coded = TABLE.set_column(1, "text", TABLE["text"].dictionary_encode())
    assert read(saved(tmp_path, "a.arrow", as_arrow(coded)), sizes=sizes) == ROWS


def test_save_to_disk_folders_give_their_listed_shards(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"train": datasets.Dataset.from_list(ROWS), "extra": datasets.Dataset.from_list(ROWS[:3])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path, num_shards={"train": 3, "extra": 1})
    saved(tmp_path / "train", "cache-0a1b.arrow", as_arrow())
    assert read(tmp_path) == read(tmp_path / "train") == ROWS
    assert read(tmp_path, split="extra") == ROWS[:3]
    with pytest.raises(LazyDataError, match=r"no split 'test'.*\['extra', 'train'\]"):
        read(tmp_path, split="test")
    (tmp_path / "train" / "data-00001-of-00003.arrow").unlink()
    with pytest.raises(LazyDataError, match=r"lacks its shard.*00001"):
        read(tmp_path)


def test_json_rows_under_a_key(tmp_path):
    document = {"note": "rows", "row": [1], "meta": {"rows": [2]}, "rows": ROWS, "rows2": [{"id": "no"}]}
    path = saved(tmp_path, "a.json", json.dumps(document, indent=1))
    assert read(path, field="rows", batch_bytes=5) == ROWS
    with pytest.raises(LazyDataError, match="pass field='rows'"):
        read(path, columns=["text"])
    with pytest.raises(LazyDataError, match="no list under the top-level key 'data'"):
        read(path, field="data")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'text,n\n"a\nb",1\nx,y,z\nc,2\n', "line 4: the row has 3 fields but the header has 2"),
        ("a.csv", b'text,n\n"a\nb",1\n"x" y,1\nc,2\n', "line 4: text follows a closing quote.*quoted=False"),
        ("a.csv", b'text,n\n"a\nb",1\nc,2\n"x,1\n', "line 5: a quote is never closed"),
        ("a.csv", b'text,n\n"a\nb",1\n\xe9,1\nc,2\n', "line 4: .*encoding="),
        ("a.txt", b"a\nb\n\n\xe9\n\nc", "line 4: .*encoding="),
        ("a.json", b'[{"text": "a\\nb"}, {"text": x}, {"text": "c"}]', "item 1: .*not valid JSON"),
        ("a.json", b'[{"text": "a\\nb"}, {"text": "c"}, {"text": "d', "item 2: .*cut short"),
        ("a.json", b'[{"text": "a\\nb"}, {"text": "c"}] [{"text": "d"}]', "item 2: text follows the end"),
    ],
)
def test_a_bad_row_is_named_or_skipped(tmp_path, name, content, message):
    path = saved(tmp_path, name, content)
    with pytest.raises(LazyDataError, match=f"{name}, {message}"):
        read(path, unit="paragraph")
    assert [row["text"] for row in read(path, unit="paragraph", on_error="skip")] == ["a\nb", "c"]


@pytest.mark.parametrize(
    ("module", "name", "content", "unit"),
    [
        (lines, "a.txt", "a\n" + "x" * 90_000 + "\nc", "line"),
        (plain_text, "a.txt", "a\n\n" + "x\n" * 1_500_000 + "\nc", "paragraph"),
        (json_items, "a.json", json.dumps([{"text": text} for text in ("a", "x" * 3_000_000, "c")]), "line"),
        (delimited_scan, "a.csv", 'text\na\n"' + "x\n" * 45_000 + '"\nc', "line"),
    ],
    ids=["line", "paragraph", "item", "row"],
)
def test_an_oversized_document_is_refused(tmp_path, monkeypatch, module, name, content, unit):
    monkeypatch.setattr(module, "MAX_DOCUMENT_BYTES", 20_000)
    path = saved(tmp_path, name, content)
    with pytest.raises(LazyDataError, match=r"(line [23]|item 1): the document is over the limit"):
        read(path, unit=unit, batch_bytes=1000)
    if module in (plain_text, json_items):
        assert read(path, unit=unit, batch_bytes=1000, on_error="skip") == [{"text": "a"}, {"text": "c"}]


@pytest.mark.parametrize(
    "option",
    [
        {"encoding": "utf-9"},
        {"encoding": "hex"},
        {"delimiter": "::"},
        {"delimiter": '"'},
        {"unit": "word"},
        {"header": "text"},
        {"skip_lines": -1},
        {"quoted": "no"},
        {"field": 1},
    ],
)
def test_bad_options_are_refused_before_reading(option):
    with pytest.raises(LazyDataError, match=f"{next(iter(option))}=.* is not usable"):
        make_source("missing.csv", **option)
