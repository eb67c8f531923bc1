"""Tar archives give the rows of the data files in them, and nothing else."""

import bz2
import gzip
import io
import lzma
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lazydata as ld
from corpus import stored, take

CODECS = {"tar": bytes, "tar.gz": gzip.compress, "tgz": gzip.compress, "tar.xz": lzma.compress}
CODECS |= {"tar.bz2": bz2.compress, "tar.zst": lambda data: pa.compress(data, "zstd", asbytes=True)}


def packed(members):
    """A member without content is a folder."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.type, header.size = tarfile.DIRTYPE if content is None else tarfile.REGTYPE, len(content or b"")
            archive.addfile(header, io.BytesIO(content or b""))
    return buffer.getvalue()


def texts(what, **options):
    return [row["text"] for row in ld.source(what, **options)]


@pytest.mark.parametrize("ending", CODECS)
def test_only_the_data_files_are_read(tmp_path, ending):
    members = {"./books": None, "./books/._a.txt": b"\0\5\26\7", "./books/a.txt": b"one\ntwo", "./README": b"About"}
    members |= {"./books/README.md": b"About", f"./books/{'long' * 40}.txt": b"three\n", "__MACOSX/b.txt": b"\0"}
    (path := tmp_path / f"books.{ending}").write_bytes(CODECS[ending](packed(members)))
    assert texts(path) == texts(path, format="text") == texts(tmp_path) == ["one", "two", "three"]
    assert texts(path, unit="file") == ["one\ntwo", "three"]


@pytest.mark.parametrize("memory_bytes", [0, 1 << 20])
def test_members_may_have_any_format_and_size(tmp_path, monkeypatch, memory_bytes):
    monkeypatch.setattr("lazydata.sources.transport.tar._MEMORY_BYTES", memory_bytes)
    pq.write_table(pa.table({"text": ["a", "b"]}), table := io.BytesIO(), row_group_size=1)
    members = {"a.parquet": table.getvalue(), "b.jsonl.gz": gzip.compress(b'{"text": "c"}'), "c.json": b'["d"]'}
    (path := tmp_path / "shard.tgz").write_bytes(gzip.compress(packed(members) + packed({"d.jsonl": b'"e"'})))
    assert texts(path) == list("abcde")


def test_members_are_split_by_their_names(tmp_path):
    members = {f"set/{name}.txt": name.encode() for name in ("test", "train", "devset")}
    (path := tmp_path / "set.tar").write_bytes(packed(members))
    assert (texts(path), texts(path, split="test"), texts(path, split="dev")) == (["train"], ["test"], ["devset"])
    assert len(texts(path, split="all")) == 3
    with pytest.raises(ld.LazyDataError, match="another stream"):
        ld.source(path, split="test").batches(1).load_state_dict(ld.source(path).batches(1).state_dict())
    path.write_bytes(packed({"a.txt": b"a"}))
    with pytest.raises(ld.LazyDataError, match="no split 'test'"):
        texts(path, split="test")
    assert texts(path.rename(tmp_path / "test.tar"), split="test") == ["a"]


def test_ranks_share_an_archive_and_resume_in_it(tmp_path):
    members = {f"{member}.txt": f"{member}a\n{member}b\n".encode() for member in range(20)}
    (path := tmp_path / "a.tgz").write_bytes(gzip.compress(packed(members)))
    given = []
    for rank in range(2):
        first, second = (ld.source(path).batches(2, epochs=1, rank=rank, world_size=2, tail="uneven") for _ in "ab")
        given += take(first, 3)
        second.load_state_dict(stored(first.state_dict()))
        given += second
    assert sorted(text for batch in given for text in batch["text"]) == sorted(texts(path))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[:1024],
        lambda data: data[:1100],
        lambda data: data[:1537],
        lambda data: data[:1024] + b"x" * 200 + data[1224:],
    ],
)
def test_a_cut_or_damaged_archive_is_an_error(tmp_path, spoil):
    (path := tmp_path / "a.tar").write_bytes(spoil(packed({"a.txt": b"one", "b.txt": b"two"})))
    with pytest.raises(ld.LazyDataError, match="no sound tar archive"):
        texts(path)


def test_an_error_names_the_member(tmp_path):
    (path := tmp_path / "a.tar").write_bytes(packed({"a.txt": b"one", "b.txt": b"two\n\xff\nthree"}))
    with pytest.raises(ld.LazyDataError, match=r"a\.tar, member b\.txt, line 2"):
        texts(path)
    assert texts(path, on_error="skip") == ["one", "two", "three"]
    with pytest.raises(ld.LazyDataError, match=r"a\.tar, member 'b\.txt', line 1"):
        list(ld.source(path, on_error="skip").filter(lambda row: 1 / (row["text"] != "two") > 0))


def test_an_archive_under_another_name_is_refused(tmp_path):
    (path := tmp_path / "books.txt.gz").write_bytes(gzip.compress(packed({"a.txt": b"one"})))
    with pytest.raises(ld.LazyDataError, match="is a tar archive"):
        texts(path)
