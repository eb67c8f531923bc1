"""Arrow IPC: files (Feather 2) and streams, which `datasets` saves."""

import struct
from collections.abc import Iterator, Sequence

import pyarrow as pa

from lazydata.base.rows import Extents
from lazydata.base.values.column_facts import class_names_in, number_of, stamped
from lazydata.sources.base.files import Range
from lazydata.sources.base.session import KB, MB
from lazydata.sources.formats.block_file import BlockFile
from lazydata.sources.formats.columns import require
from lazydata.sources.transport.handle import Handle

_FILE_MAGIC = b"ARROW1\0\0"
_CONTINUATION = b"\xff" * 4
_MAX_HEADER_BYTES = 16 * MB


class ArrowFile(BlockFile):
    """A block is a record batch of a file, or several of those of a stream. A stream with dictionaries is one block."""

    def __init__(self, handle: Handle, columns: Sequence[str] | None) -> None:
        self._handle = handle
        self._columns = None if columns is None else list(dict.fromkeys(columns))
        self._ranges: list[Range] = []
        self.blocks = [None]
        with handle.inflate() as stream:
            self._has_magic = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
        self._has_footer = self._has_magic and handle.seekable
        with handle.inflate() as stream:
            if self._has_footer:
                footer = self._open_file(stream)
                self._schema, self.blocks = footer.schema, [None] * footer.num_record_batches
            else:
                self._schema = self._open_stream(stream).schema
                if handle.seekable and "dictionary<" not in str(self._schema.types):
                    self._index_stream(stream)
        require(columns, self._schema.names)
        self._facts = number_of(class_names_in(self._schema.metadata))
        self.nbytes = 4 * KB + 200 * len(self.blocks)

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        for batch in self._stored_batches(block):
            batch = stamped(batch if self._columns is None else batch.select(self._columns), self._facts)
            # Arrow takes a file's offsets on trust.
            batch.validate(full=True)
            rows = max(1, len(batch) * self._handle.batch_bytes // max(batch.nbytes, 1))
            for start in range(0, len(batch), rows):
                yield batch.slice(start, rows)

    def extents(self) -> Extents:
        """Return the sizes of the blocks, allowing for a record batch being read whole."""
        extents = super().extents()
        return extents._replace(held=extents.plain) if self._has_footer or self._ranges else extents

    def decoder_bytes(self, block: int) -> int:
        return MB + min(self._handle.file.size // len(self.blocks), 64 * MB)

    def locate(self, block: int, row: int) -> str:
        return f"row {row} of record batch {block}" if self._has_footer else super().locate(block, row)

    def byte_ranges(self, block: int) -> list[Range]:
        return [] if self._has_footer else self._ranges[block : block + 1] or [(0, self._handle.file.size)]

    def _open_file(self, stream: pa.NativeFile) -> pa.ipc.RecordBatchFileReader:
        return pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(use_threads=False))

    def _open_stream(self, stream: pa.NativeFile) -> pa.ipc.RecordBatchStreamReader:
        stream.read(len(_FILE_MAGIC) if self._has_magic else 0)
        return pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))

    def _stored_batches(self, block: int) -> Iterator[pa.RecordBatch]:
        with self._handle.inflate(self.byte_ranges(block)) as stream:
            if self._has_footer:
                yield self._open_file(stream).get_batch(block)
            elif not self._ranges:
                yield from self._open_stream(stream)
            else:
                start, stop = self._ranges[block]
                stream.seek(start)
                while stream.tell() < stop:
                    yield pa.ipc.read_record_batch(pa.ipc.read_message(stream), self._schema)

    def _index_stream(self, stream: pa.NativeFile) -> None:
        """Divide a stream into blocks.

        This hops from header to header, since Arrow cannot pass over a message without reading its body.
        """
        counts: list[int] = []
        start = stream.tell()
        while start < self._handle.file.size:
            stream.seek(start)
            try:
                prefix = stream.read(4)
                (length,) = struct.unpack("<I", stream.read(4) if prefix == _CONTINUATION else prefix)
                if not length:
                    break
                body_bytes, rows = _body_bytes_and_rows(stream.read(min(length, _MAX_HEADER_BYTES)))
            except struct.error:
                body_bytes = rows = -1
            stop = stream.tell() + body_bytes
            if min(body_bytes, rows) < 0 or stop > self._handle.file.size:
                raise pa.ArrowInvalid(f"the record batch that begins with row {sum(counts)} is incomplete")
            if self._ranges and start - self._ranges[-1][0] < self._handle.session.block_sizes.stream_bytes:
                start, rows = self._ranges.pop()[0], counts.pop() + rows
            self._ranges.append((start, stop))
            counts.append(rows)
            start = stop
        self.blocks = counts


def _body_bytes_and_rows(message: bytes) -> tuple[int, int]:
    """Return `bodyLength` and `header.length` of a flatbuffer `Message` that describes a record batch."""

    def number(code: str, position: int | None) -> int:
        return 0 if position is None else int(struct.unpack_from(code, message, position)[0])

    def field(table: int, index: int) -> int | None:
        slots = table - number("<i", table)
        offset = number("<H", slots + 4 + 2 * index) if 4 + 2 * index < number("<H", slots) else 0
        return table + offset if offset else None

    root = number("<I", 0)
    header = field(root, 2)
    if header is None:
        return -1, -1
    return number("<q", field(root, 3)), number("<q", field(header + number("<I", header), 0))
