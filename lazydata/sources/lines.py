"""Divides a file of lines into blocks and reads them, for every format that has one row to a line."""

import codecs
from collections.abc import Iterator

from lazydata.sources.files import Handle, Range
from lazydata.sources.session import KB, MB

BLOCK_BYTES = 4 * MB  # Part of the order version.
_OVERRUN_BYTES = 16 * KB
# Counting the lines before a block means fetching them, which is too dear far into a remote file.
_MAX_REMOTE_COUNT_BYTES = 32 * MB


class Lines:
    """A block holds the lines that begin in its range of bytes. A compressed file is one block."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self.block_count = 1 if handle.file.compression else max(1, -(-handle.file.size // BLOCK_BYTES))

    def plan(self, block: int) -> list[Range]:
        if self._handle.file.compression:
            return [(0, self._handle.file.size)]
        return [(max(0, block * BLOCK_BYTES - 1), (block + 1) * BLOCK_BYTES + _OVERRUN_BYTES)]

    def chunks(self, block: int, chunk_bytes: int, *, read_ahead: bool = True) -> Iterator[bytes]:
        """A block in runs of whole lines, without a byte order mark."""
        chunks = self._chunks(block, chunk_bytes, self.plan(block) if read_ahead else [])
        if block == 0:
            yield next(chunks, b"").removeprefix(codecs.BOM_UTF8)
        yield from chunks

    def locate(self, block: int, line: int) -> str:
        """Names line `line` (from 0) of a block as an editor would number it."""
        start = block * BLOCK_BYTES
        if self._handle.remote and start > _MAX_REMOTE_COUNT_BYTES:
            return f"line {line + 1} of those that begin at or after byte {start}"
        before = sum(chunk.count(b"\n") for earlier in range(block) for chunk in self.chunks(earlier, MB))
        return f"line {before + line + 1}"

    def _chunks(self, block: int, chunk_bytes: int, plan: list[Range]) -> Iterator[bytes]:
        position = max(0, block * BLOCK_BYTES - 1)
        stop = (block + 1) * BLOCK_BYTES if block + 1 < self.block_count else float("inf")
        in_foreign_line = block > 0
        partial: list[bytes | memoryview] = []
        with self._handle.inflate(plan) as stream:
            if position:
                stream.seek(position)
            while position < stop and (data := stream.read(min(chunk_bytes, stop - position))):
                self._handle.session.check()
                position += len(data)
                if in_foreign_line:
                    _, newline, data = data.partition(b"\n")
                    in_foreign_line = not newline
                if end := data.rfind(b"\n") + 1:
                    yield b"".join([*partial, memoryview(data)[:end]])
                    partial.clear()
                if end < len(data):
                    partial.append(data[end:])
            while partial and (data := stream.read(_OVERRUN_BYTES)):
                rest, newline, _ = data.partition(b"\n")
                partial.append(rest + newline)
                if newline:
                    break
        if partial:
            yield b"".join(partial)
