"""Divides a TFRecord file into blocks and reads their records.

The format has no index, so the start of a block is found by search. A payload may hold bytes that look like records:
a place is trusted only if the chain of headers from it is unbroken for a block's length, which no look-alike inside a
smaller record is. Failing that, the chain is followed from an earlier block. Each block also checks that the search
agrees with where its own last record ends.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lazydata.base.buffers import Offsets
from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import Range, shown
from lazydata.sources.base.session import KB, MB
from lazydata.sources.formats.block_file import ByteBlocks
from lazydata.sources.formats.damage import Damage, skip
from lazydata.sources.formats.tfrecord.framing import (
    FOOTER_BYTES,
    HEADER_BYTES,
    MAX_RECORD_BYTES,
    Bytes,
    find_header,
    first_damaged,
    is_header,
    record_bounds,
)
from lazydata.sources.transport.handle import Handle

_SEARCH_BYTES = 64 * KB
_REPLACE = "replace the file, or if its name hides its format or compression, correct the name"


@dataclass(frozen=True)
class RecordChunk:
    """Whole records: number `i` is `data[bounds[i]:bounds[i + 1]]`, and `data` begins at `position` in the file."""

    position: int
    data: Bytes
    bounds: Offsets

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def start_of(self, record: int) -> int:
        return self.position + int(self.bounds[record])

    def part(self, start: int, stop: int) -> "RecordChunk":
        bounds = self.bounds[start : stop + 1]
        return RecordChunk(self.start_of(start), self.data[bounds[0] : bounds[-1]], bounds - bounds[0])


class RecordBlocks(ByteBlocks):
    def __init__(self, handle: Handle) -> None:
        super().__init__(handle, handle.session.block_sizes.tfrecord_bytes)
        self._size = float("inf") if handle.file.compression else handle.file.size
        self._starts = {0: 0}  # The first record at or after the first byte of a block.

    def byte_ranges(self, block: int) -> list[Range]:
        if self.block_count == 1:
            return [(0, self._handle.file.size)]
        return [(self.start(block), self.start(block + 1) + 2 * _SEARCH_BYTES)]

    def chunks(self, block: int, chunk_bytes: int, *, read_ahead: bool = True) -> Iterator[RecordChunk]:
        """Yield the records of a block, with their checksums verified."""
        ranges = self.byte_ranges(block) if read_ahead else []
        stop = min(self.stop(block), self._size)
        for chunk in self._follow(self._first_record(block), stop, chunk_bytes, ranges):
            sound, rest = [], chunk
            while (damaged := first_damaged(rest.data, rest.bounds)) >= 0:
                fault = self.fault(rest.start_of(damaged), f"the record does not match its checksum; {_REPLACE}")
                skip(self._handle, fault, "rows")
                sound.append(rest.part(0, damaged))
                rest = rest.part(damaged + 1, len(rest))
            if chunk.start_of(-1) >= stop:
                self._confirm_starts_after(block, chunk, ranges)
            yield from filter(len, [*sound, rest])

    def place(self, position: int) -> str:
        return f"byte {position}" + (" after decompression" if self._handle.file.compression else "")

    def fault(self, position: int, message: str) -> Damage:
        return Damage.at(self._handle, self.place(position), message)

    def _first_record(self, block: int) -> int:
        """Return the position of the first record that begins at or after the first byte of a block."""
        known = block
        while known not in self._starts:
            candidate = self._search(known, self.byte_ranges(known))
            if candidate is not None and self._is_unbroken(candidate, self.byte_ranges(known)):
                self._starts[known] = candidate
            else:
                known -= 1
        for earlier in range(known, block):
            position = self._starts[earlier]
            for chunk in self._follow(position, self.start(earlier + 1), MB, self.byte_ranges(earlier)):
                position = chunk.start_of(-1)
            self._starts[earlier + 1] = position
        return self._starts[block]

    def _search(self, block: int, ranges: list[Range]) -> int | None:
        """Return the first place in a block that looks like a header."""
        with self._handle.open(ranges) as stored:
            for position in range(self.start(block), min(self.start(block + 1), stored.size()), _SEARCH_BYTES):
                stored.seek(position)
                offset = find_header(np.frombuffer(stored.read(_SEARCH_BYTES + HEADER_BYTES - 1), np.uint8))
                if offset >= 0:
                    return position + offset
        return None

    def _is_unbroken(self, position: int, ranges: list[Range]) -> bool:
        """Return whether sound headers follow one another from `position` for the length of a block."""
        try:
            for chunk in self._follow(position, position + self.block_bytes, 4 * _SEARCH_BYTES, ranges):
                # In records of equal size, stray headers can form a chain of their own.
                if chunk.position == position and first_damaged(chunk.data, chunk.bounds[:2]) == 0:
                    return False
        except Damage:
            return False
        return True

    def _confirm_starts_after(self, block: int, last: RecordChunk, ranges: list[Range]) -> None:
        """Refuse the last record of a block if a later block would take a part of it for a record."""
        end = last.start_of(-1)
        for later in range(block + 1, min(end // self.block_bytes + 1, self.block_count)):
            candidate = self._search(later, ranges)
            if candidate is not None and candidate < end and self._is_unbroken(candidate, ranges):
                raise LazyDataError(
                    f"{shown(self._handle.file.location)}, {self.place(last.start_of(-2))}: the record holds megabytes "
                    f"of other records from byte {candidate} on, so the file cannot be divided into blocks; "
                    "compress it with gzip, and it is read as one"
                )
            self._starts[later] = end

    def _follow(self, position: int, stop: float, chunk_bytes: int, ranges: list[Range]) -> Iterator[RecordChunk]:
        """Yield the records that begin from `position` to `stop`. The header after the last one is checked too."""
        with self._handle.inflate(ranges) as stream:
            if position:
                stream.seek(position)
            data = b""
            while True:
                wanted = HEADER_BYTES
                if len(data) >= HEADER_BYTES:
                    wanted += self._declared_length(position, data) + FOOTER_BYTES
                    if position >= stop:
                        return
                parts, held = [data], len(data)
                goal = max(wanted, int(min(chunk_bytes, stop - position + HEADER_BYTES)))
                # Memory is taken as bytes arrive, and not on a header's word.
                while held < goal and (part := stream.read(min(goal - held, MB))):
                    self._handle.session.check()
                    parts.append(part)
                    held += len(part)
                if not held:
                    return
                if held < wanted:
                    raise self.fault(position, f"the file ends inside this record; {_REPLACE}")
                data = b"".join(parts)
                parts.clear()
                view = np.frombuffer(data, np.uint8)
                chunk = RecordChunk(position, view, record_bounds(view, int(min(held, stop - position))))
                if len(chunk):
                    yield chunk
                position, data = chunk.start_of(-1), data[chunk.bounds[-1] :]

    def _declared_length(self, position: int, header: bytes) -> int:
        if not is_header(np.frombuffer(header, np.uint8), 0):
            raise self.fault(position, f"the record's length does not match its checksum; {_REPLACE}")
        length = int.from_bytes(header[:8], "little")
        if length > MAX_RECORD_BYTES:
            limit = f"{MAX_RECORD_BYTES // MB} MB"
            raise self.fault(position, f"the record declares {length} bytes, over the limit of {limit}; split it up")
        if position + HEADER_BYTES + length + FOOTER_BYTES > self._size:
            raise self.fault(position, f"the file ends inside this record; {_REPLACE}")
        return length
