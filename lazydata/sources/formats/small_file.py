"""One of many small files, for which opening it costs more than decoding its rows."""

import codecs
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from lazydata.base.rows import BlockSizes, Extents, Together
from lazydata.sources.base.files import File, Range, is_url
from lazydata.sources.formats.block_file import COMPRESSION_RATIO, BlockFile
from lazydata.sources.formats.damage import may_be_stand_in
from lazydata.sources.transport.handle import Handle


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
    """Return the bytes of each file, or None unless the files are all local, uncompressed and of one format."""
    ending = os.path.splitext(files[0].name)[1]
    if (
        not ending
        or files[0].compression
        or any(is_url(other.location) or not other.name.endswith(ending) for other in files)
    ):
        return None
    contents = []
    for file in files:
        with io.FileIO(file.location) as stored:
            contents.append(stored.read(file.size))
        file.check_unchanged()
    return contents if all(len(content) == file.size for content, file in zip(contents, files, strict=True)) else None
