"""Gzip gives what Arrow's own decoder gives, whether the file is sound or not."""

import gzip
import io
import random
import struct
import zlib
from contextlib import closing

import pyarrow as pa
import pytest

import lazydata as ld
from lazydata.order.versions import ORDERS
from lazydata.sources.base.files import File
from lazydata.sources.base.policy import Policy
from lazydata.sources.base.session import KB, MB, Session
from lazydata.sources.transport.gzip_stream import GzipStream
from lazydata.sources.transport.handle import Handle

TEXT = random.Random(0).randbytes(300 * KB).hex().encode()
PACKED, SHORT = gzip.compress(TEXT, 1), gzip.compress(b"short")


def with_full_header(text, name_bytes):
    """Return a member whose header has an extra field, a name, a comment and a checksum."""
    header = b"\x1f\x8b\x08\x1e" + bytes(6) + b"\x04\x00ab\x00\x00" + b"n" * name_bytes + b"\0comment\0"
    return header + struct.pack("<H", zlib.crc32(header) & 0xFFFF) + gzip.compress(text)[10:]


def outcome(stream, size):
    """Return the parts that a stream gives, or else its error."""
    try:
        with stream:
            return list(iter(lambda: stream.read(size), b""))
    except OSError as error:
        return type(error), str(error)


def assert_same_as_arrow(stored, size):
    expected = outcome(pa.CompressedInputStream(pa.BufferReader(stored), "gzip"), size)
    assert outcome(GzipStream(pa.BufferReader(stored), len(stored)), size) == expected


FILES = {
    "empty file": b"",
    "empty members": gzip.compress(b"") + PACKED + gzip.compress(b""),
    "members": PACKED + SHORT + PACKED,
    "tiny members": SHORT * 500 + PACKED,
    "zlib": zlib.compress(TEXT),
    "zlib after gzip": PACKED + zlib.compress(TEXT) + SHORT,
    "long header": SHORT + with_full_header(TEXT, 100 * KB),
    "full headers": with_full_header(TEXT, 3) * 2,
    "highly compressed": gzip.compress(bytes(5 * MB)),
    "zeros between": PACKED + bytes(8) + SHORT,
    "text after": PACKED + b"text",
    "reserved flag": SHORT[:3] + b"\x80" + SHORT[4:],
    "wrong checksum": PACKED[:-8] + bytes(4) + PACKED[-4:],
    "wrong size": PACKED[:-4] + bytes(4),
    "not compressed": TEXT,
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("size", [1000, 64 * KB, MB])
def test_odd_files_give_the_same_bytes_or_error_as_arrow(name, size):
    assert_same_as_arrow(FILES[name], size)


def test_a_file_that_is_cut_anywhere_is_read_as_arrow_reads_it():
    stored = with_full_header(TEXT[:100], 3) + SHORT
    for length in range(len(stored)):
        assert_same_as_arrow(stored[:length], 64)


def test_randomly_damaged_files_are_read_as_arrow_reads_them():
    rng = random.Random(1)
    for _ in range(150):
        stored = bytearray(rng.choice([SHORT * 3, SHORT + PACKED]))
        at = rng.randrange(len(stored))
        stored[at : rng.choice([at, at + 1, at + 20, None])] = rng.randbytes(rng.randrange(2))
        assert_same_as_arrow(bytes(stored), rng.choice([5000, MB]))


@pytest.mark.parametrize("zeros", [1, 512, MB])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_zeros_at_the_end_lose_no_row(tmp_path, zeros, on_error):
    texts = [f"row {number}" for number in range(50_000)]
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress("\n".join(texts).encode()) + bytes(zeros))
    assert [row["text"] for row in ld.source(path, on_error=on_error)] == texts


def test_a_file_that_has_shrunk_is_an_error():
    with pytest.raises(OSError, match="Truncated"):
        GzipStream(pa.BufferReader(PACKED[:1000]), len(PACKED)).read()


def test_the_checksum_is_tested_though_a_format_stops_before_the_end(tmp_path):
    table = pa.table({"text": [TEXT.decode()]})
    with pa.ipc.new_file(plain := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    stored = gzip.compress(plain.getvalue())
    (path := tmp_path / "a.arrow.gz").write_bytes(stored[:-8] + bytes(4) + stored[-4:])
    with pytest.raises(ld.LazyDataError, match="incorrect data check"):
        list(ld.source(path))


def test_skipping_keeps_the_decoder_by_which_stored_runs_counted_rows(tmp_path):
    (path := tmp_path / "a.txt.gz").write_bytes(PACKED)
    file = File(str(path), len(PACKED), path.name)
    with (
        closing(Session(block_sizes=ORDERS[2].block_sizes)) as session,
        Handle(file, session, Policy(on_error="skip")).inflate() as stream,
    ):
        assert isinstance(stream, pa.CompressedInputStream)
