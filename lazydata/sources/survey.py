"""A quick look at a source: its size, its first rows, and how well it divides among lanes."""

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import pyarrow as pa

from lazydata.base.rows import BlockSizes, Source
from lazydata.sources.base.files import Range
from lazydata.sources.base.session import Session
from lazydata.sources.file_reader import FileReader
from lazydata.sources.file_source import FileSource
from lazydata.sources.transport.handle import Handle

_FILES_OPENED = 8


class Survey(NamedTuple):
    files: int
    stored_bytes: int
    rows: int
    counted: bool
    """Whether `rows` is exact. Otherwise it is scaled up from some files, or from the start of one, by their bytes."""
    blocks: int
    """The most in any file that was opened."""
    head: pa.RecordBatch | None


class _Watched(Handle):
    """A handle that remembers the stream that it opened last, whose position tells how far a decoder has got."""

    stream: pa.NativeFile

    def open(self, ranges: Sequence[Range] = ()) -> pa.NativeFile:  # type: ignore[override]
        self.stream = super().open(ranges)
        return self.stream


def survey(
    source: Source, columns: Sequence[str] | None, budget: int, block_sizes: BlockSizes = BlockSizes()
) -> Survey:
    """Measure a source by a few files, evenly spread.

    Where metadata gives no count, about `budget` bytes of rows are decoded.
    """
    if not isinstance(source, FileSource):
        return _survey_object(source, columns, budget)
    files = source.files
    total = sum(file.size for file in files)
    with closing(Session(block_sizes=block_sizes._replace(small_file_bytes=0))) as session:
        reader = source.open(session, columns)
        picks = range(0, len(files), -(-len(files) // _FILES_OPENED))
        for file in picks:
            reader.prefetch(file)
        rows = covered = most_blocks = 0
        head = None
        for file in picks:
            sizes = reader.blocks(file)
            most_blocks = max(most_blocks, len(sizes))
            if head is None and (filled := [block for block, rows in enumerate(sizes) if rows != 0]):
                head = next(reader.read(file, filled[0], slice(0, None)), None)
            if None not in sizes:
                rows += sum(filter(None, sizes))
                covered += files[file].size
            elif budget > 0:
                start_rows, start_bytes, decoded = _read_start(source, reader, session, file, budget)
                rows += start_rows
                covered += start_bytes
                budget -= decoded
    counted = covered == total
    return Survey(len(files), total, rows if counted else rows * total // max(covered, 1), counted, most_blocks, head)


def _survey_object(source: Source, columns: Sequence[str] | None, budget: int) -> Survey:
    """Measure a `datasets` object. An iterable tells no size, so its rows are counted only within the budget."""
    with closing(Session()) as session:
        reader = source.open(session, columns)
        rows = 0
        head = None
        for batch in reader.read(0, 0, slice(0, None)) if reader.blocks(0) else ():
            head = head or batch
            rows += len(batch)
            if (budget := budget - batch.nbytes) < 0:
                break
        known = source.count()
        return Survey(
            0, 0, rows if known is None else known, known is not None or budget >= 0, len(reader.blocks(0)), head
        )


def _read_start(source: FileSource, reader: FileReader, session: Session, file: int, budget: int) -> tuple[int, ...]:
    """Return the rows at the start of a file, the stored bytes that they take, and their bytes once decoded."""
    size, blocks = source.files[file].size, len(reader.blocks(file))
    rows = decoded = 0
    for block in range(blocks):
        for batch in reader.read(file, block, slice(0, None)):
            rows += len(batch)
            decoded += batch.nbytes
            if blocks == 1 and decoded > budget:
                return rows, _stored_bytes(source, reader, session, file, rows), decoded
        if decoded > budget:
            # Blocks are equal ranges of bytes with a short last one, or else record batches of about one size.
            ranges = session.block_sizes.stream_bytes, session.block_sizes.tfrecord_bytes
            block_bytes = next(
                (range_bytes for range_bytes in ranges if blocks == -(-size // range_bytes)), size / blocks
            )
            return rows, min(size, round((block + 1) * block_bytes)), decoded
    return rows, size, decoded


def _stored_bytes(source: FileSource, reader: FileReader, session: Session, file: int, rows: int) -> int:
    """Return how much of a file that cannot seek is read for its first `rows` rows."""
    handle = _Watched(source.files[file], session, source.policy)
    with reader.naming(file):
        for batch in source.open_file(handle, reader.columns).decode(0):
            if (rows := rows - len(batch)) <= 0 and not handle.stream.closed:
                return min(handle.stream.tell(), handle.file.size - 1)
    return handle.file.size - 1
