"""One of many small files, for which opening it costs more than decoding its rows."""

import codecs
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import PurePath

import numpy as np
import pyarrow as pa

from lazydata.base.rows import BlockSizes, Extents, Together
from lazydata.sources.base.files import File, Range, is_url
from lazydata.sources.formats.block_file import COMPRESSION_RATIO, BlockFile
from lazydata.sources.formats.damage import may_be_stand_in
from lazydata.sources.transport.handle import Handle

_MOST_PLAIN_BYTES = 256 << 10  # A file that decompresses to this much was only taken for small.


class SmallFile(BlockFile):
    """All the blocks of a file as one."""

    blocks = (None,)

    def __init__(self, handle: Handle, stored: BlockFile) -> None:
        self._handle = handle
        self._stored = stored
        self.nbytes = stored.nbytes
        self._blocks = range(len(stored.blocks))

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        return chain.from_iterable(map(self._stored.decode, self._blocks))

    def stored_blocks(self, block: int) -> list[tuple[BlockFile, int]]:
        return [(self._stored, stored_block) for stored_block in self._blocks]

    def decode_alike(self, contents: list[bytes]) -> Together | None:
        # A zero byte betrays UTF-16.
        if self._handle.encoding or any(b"\0" in content[:2] or may_be_stand_in(content) for content in contents):
            return None
        return self._stored.decode_alike([content.removeprefix(codecs.BOM_UTF8) for content in contents])

    def decoder_bytes(self, block: int) -> int:
        return max(map(self._stored.decoder_bytes, self._blocks), default=0)

    def byte_ranges(self, block: int) -> Iterable[Range]:
        return chain.from_iterable(map(self._stored.byte_ranges, self._blocks))

    def locate(self, block: int, row: int) -> str:
        """Return the place of a row. `block` is above 0 in an epoch that began before the source had many files."""
        for stored_block in self._blocks[block:-1]:
            if row < (rows := self._stored.blocks[stored_block] or sum(map(len, self._stored.decode(stored_block)))):
                return self._stored.locate(stored_block, row)
            row -= rows
        return self._stored.locate(self._blocks[-1], row)


def small_extents(files: Sequence[File], sizes: BlockSizes) -> Extents | None:
    """Return extents with an entry for each file, whose `plain` is 0 unless it is small; None if no file can be."""
    if not sizes.small_file_bytes or len(files) < sizes.many_files:
        return None
    stored = np.array([file.size for file in files], np.int64)
    plain = np.maximum(stored * [COMPRESSION_RATIO if file.compression else 1 for file in files], 1)
    plain[plain >= sizes.small_file_bytes] = 0
    return Extents(stored, plain, plain)


def contents_of(files: Sequence[File]) -> list[bytes] | None:
    """Return the plain bytes of each file, or None unless the files are all local and stored in one way."""
    codec, ending = files[0].compression, "".join(PurePath(files[0].name).suffixes[-1 - bool(files[0].compression) :])
    if (
        not ending
        or codec in ("xz", "zip")
        or any(
            is_url(other.location) or other.compression != codec or not other.name.endswith(ending) for other in files
        )
    ):
        return None
    contents = []
    for file in files:
        with io.FileIO(file.location) as stored:
            content = stored.read(file.size)
        file.check_unchanged()
        if len(content) < file.size:
            return None
        if codec:
            content = pa.CompressedInputStream(pa.BufferReader(content), codec).read(_MOST_PLAIN_BYTES)
            if len(content) == _MOST_PLAIN_BYTES:
                return None
        contents.append(content)
    return contents
