"""Divides a file of lines into blocks and reads them, for every format that has one row to a line."""

import codecs
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from lazydata.base.jit import kernel
from lazydata.base.machine import count_bits, find64, pointers
from lazydata.sources.base.files import Range
from lazydata.sources.base.session import KB, MB
from lazydata.sources.base.utf8 import is_utf8
from lazydata.sources.formats.block_file import ByteBlocks
from lazydata.sources.formats.damage import Damage
from lazydata.sources.formats.limits import MAX_DOCUMENT_BYTES, TOO_LARGE
from lazydata.sources.transport.handle import Handle

OVERRUN_BYTES = 16 * KB
# Counting the lines before a block means reading them, which is too dear far into a remote or compressed file.
_MAX_COUNT_BYTES = 32 * MB
_FEW_BYTES = 4 * KB  # These are not worth loading a kernel for.
_NEWLINE = ord("\n")
NOT_UTF8 = "not valid UTF-8; pass the file's encoding, such as encoding='cp1252' or encoding='utf-16'"


class Lines(ByteBlocks):
    nbytes = 0
    """The memory that this object holds."""
    _line_break = b"\n"

    def __init__(self, handle: Handle, block_bytes: int | None = None) -> None:
        super().__init__(handle, block_bytes or handle.session.block_sizes.stream_bytes)
        self._breaks = {0: 0}  # The number of line breaks before some bytes.

    def byte_ranges(self, block: int) -> list[Range]:
        if not self._handle.seekable:
            return [(0, self._handle.file.size)]
        return [(max(0, self.start(block) - 1), self.start(block + 1) + OVERRUN_BYTES)]

    def chunks(self, block: int, chunk_bytes: int, *, read_ahead: bool = True) -> Iterator[bytes]:
        """Yield a block in chunks of whole lines, without a byte order mark."""
        chunks = self._chunks(block, chunk_bytes, self.byte_ranges(block) if read_ahead else [])
        if block == 0:
            yield next(chunks, b"").removeprefix(codecs.BOM_UTF8)
        yield from chunks

    def locate(self, block: int, line: int) -> str:
        """Name line `line` (from 0) of a block as an editor would number it."""
        start = self.start(block)
        if (self._handle.remote or self._handle.policy.on_error == "skip") and start > _MAX_COUNT_BYTES:
            return f"line {line + 1} of those that begin at or after byte {start}"
        before = self._breaks_before(start - 1) + 1 if block else 0
        return f"line {before + line + 1}"

    def locate_byte(self, position: int) -> str:
        """Name the line that holds a byte."""
        if position > _MAX_COUNT_BYTES and (self._handle.remote or not self._handle.seekable):
            return f"byte {position}" + ("" if self._handle.seekable else " of the decoded text")
        return f"line {self._breaks_before(position) + 1}"

    def _breaks_before(self, stop: int) -> int:
        """Return the number of line breaks before byte `stop`, reading on from the nearest known count."""
        position = max(known for known in list(self._breaks) if known <= stop)
        count = self._breaks[position]
        with self._handle.inflate([(position, stop)]) as stream:
            if position:
                stream.seek(position)
            while position < stop and (data := stream.read(min(MB, stop - position))):
                self._handle.session.check()
                position, count = position + len(data), count + data.count(self._line_break)
                if self._handle.seekable:
                    self._breaks[position] = count
        return count

    def _check_size(self, parts: list[bytes | memoryview], stop: int) -> None:
        """Refuse a line that is too large. `parts` is its beginning, up to byte `stop`."""
        if (size := sum(map(len, parts))) > MAX_DOCUMENT_BYTES:
            parts.clear()  # The error's traceback would hold them until the next garbage collection.
            raise Damage.at(self._handle, self.locate_byte(stop - size), TOO_LARGE)

    def _chunks(self, block: int, chunk_bytes: int, ranges: list[Range]) -> Iterator[bytes]:
        """Yield the lines that begin in a block, in chunks. The last line may run on past the block's end."""
        position = max(0, self.start(block) - 1)
        stop = self.stop(block)
        in_foreign_line = block > 0
        unfinished_line: list[bytes | memoryview] = []
        with self._handle.inflate(ranges) as stream:
            if position:
                stream.seek(position)
            while position < stop and (data := stream.read(min(chunk_bytes, stop - position))):
                self._handle.session.check()
                position += len(data)
                if in_foreign_line:
                    _, newline, data = data.partition(b"\n")
                    in_foreign_line = not newline
                if end := data.rfind(b"\n") + 1:
                    finished = [b"".join([*unfinished_line, memoryview(data)[:end]])]
                    unfinished_line, data = [], data[end:]
                    yield finished.pop()  # A paused decoder would keep the text.
                if data:
                    unfinished_line.append(data)
                    self._check_size(unfinished_line, position)
            while unfinished_line and (data := stream.read(OVERRUN_BYTES + max(0, position - stop) // 8)):
                rest, newline, _ = data.partition(b"\n")
                unfinished_line.append(rest + newline)
                position += len(unfinished_line[-1])
                self._check_size(unfinished_line, position)
                if newline:
                    break
        if unfinished_line:
            yield b"".join(unfinished_line)


def line_count(chunk: bytes) -> int:
    """Return the number of line breaks, found faster than by `bytes.count`."""
    if len(chunk) < _FEW_BYTES:
        return chunk.count(b"\n")
    return _count_line_breaks(np.frombuffer(chunk, np.uint8))


@kernel
def _count_line_breaks(data: np.ndarray) -> int:
    (text,) = pointers((data,))
    count = at = 0
    while at + 64 <= len(data):
        count, at = count + count_bits(find64(text, at, _NEWLINE)), at + 64
    while at < len(data):
        count, at = count + (text[at] == _NEWLINE), at + 1
    return count


def ill_formed(texts: pa.Array) -> list[int]:
    """Return the rows of a `large_string` array that are not UTF-8, found by halving."""
    if is_utf8(texts):
        return []
    half = len(texts) // 2
    return [*ill_formed(texts[:half]), *(half + row for row in ill_formed(texts[half:]))] if half else [0]
