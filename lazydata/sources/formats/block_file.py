"""What a format implements, and the parts that formats share."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.rows import Extents, Together
from lazydata.base.values.sizes import ITEM_BYTES
from lazydata.sources.base.files import Range
from lazydata.sources.base.session import KB, MB
from lazydata.sources.transport.handle import Handle

# How far into a file a column is looked for, whatever the size of its blocks.
HEAD_BYTES = 4 * MB
# These two are part of order 2.
COMPRESSION_RATIO, _DECODER_BYTES = 4, 5 * MB // 2


class BlockFile(ABC):
    """One file as a list of blocks, built as `Format(handle, columns, **options)` when the file is reached.

    It is cached and shared between threads, and holds no file open. It calls `columns.require` for its columns.
    """

    _handle: Handle
    blocks: Sequence[int | None]
    """The number of rows in each block, where known. It depends on the file and `session.block_sizes` alone."""
    nbytes = 4 * KB
    """About how much memory this object holds."""
    _expansion = 1
    """About how many times its bytes a row takes once it is decoded."""

    @abstractmethod
    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        """Return a block's rows in batches of about `handle.batch_bytes`, cut the same way each time."""

    def stored_blocks(self, block: int) -> list[tuple["BlockFile", int]]:
        """Return the stored blocks that make up `block`, each with its file. Damage in one spares the others."""
        return [(self, block)]

    def decode_alike(self, contents: list[bytes]) -> Together | None:
        """Return the rows of whole files of this format, or None unless they are sound and laid out like this one."""
        return None

    def extents(self) -> Extents:
        """Return about how large each block is. By default, blocks share the file's bytes by rows, or else equally."""
        rows = np.array([1 if rows is None else rows for rows in self.blocks], np.int64)
        return self._extents((rows * (self._handle.file.size / max(rows.sum(), 1))).astype(np.int64))

    def _extents(self, stored: NDArray[np.int64]) -> Extents:
        plain = stored * self._expansion * (COMPRESSION_RATIO if self._handle.file.compression else 1)
        plain = np.maximum(plain, [ITEM_BYTES * (rows or 0) for rows in self.blocks])
        return Extents(stored, plain, np.minimum(plain, _DECODER_BYTES))

    def decoder_bytes(self, block: int) -> int:
        """Return about how much memory a paused `decode` holds."""
        return MB + 3 * self._handle.batch_bytes + self._handle.buffer_bytes

    def byte_ranges(self, block: int) -> Iterable[Range]:
        """Return the stored bytes that `decode` will read, so that those of a remote file can be fetched ahead."""
        return ()

    def locate(self, block: int, row: int) -> str:
        """Return a place in the file, such as `line 12`. A format that does not count its rows must say this itself."""
        return f"row {sum(filter(None, self.blocks[:block])) + row}"


def stream_extents(size: int, codec_bytes: int) -> Extents:
    """Return the extents of a compressed file of `size` bytes as one block, without a look at its rows."""
    plain = size * COMPRESSION_RATIO
    return Extents(*np.array([[size], [plain], [min(plain, max(codec_bytes, _DECODER_BYTES))]], np.int64))


class ByteBlocks(ABC):
    """Equal ranges of bytes, each with the rows that begin in it. A file that cannot seek is one block."""

    def __init__(self, handle: Handle, block_bytes: int) -> None:
        self._handle = handle
        self.block_bytes = block_bytes
        self.block_count = max(1, -(-handle.file.size // block_bytes)) if handle.seekable else 1

    @property
    def head_blocks(self) -> range:
        return range(min(self.block_count, -(-HEAD_BYTES // self.block_bytes)))

    @abstractmethod
    def byte_ranges(self, block: int) -> list[Range]:
        """Return a block's range, with what its last row is likely to take beyond it."""

    def start(self, block: int) -> int:
        return block * self.block_bytes

    def stop(self, block: int) -> int:
        return self.start(block + 1) if block + 1 < self.block_count else sys.maxsize


class ByteBlockFile(BlockFile):
    """A file that has no index, so that only reading tells the rows of a block."""

    def __init__(self, handle: Handle, division: ByteBlocks) -> None:
        self._handle = handle
        self._division = division
        self.blocks = [None] * division.block_count

    def extents(self) -> Extents:
        starts = np.arange(len(self.blocks)) * self._division.block_bytes
        return self._extents(np.diff(starts, append=self._handle.file.size))

    def byte_ranges(self, block: int) -> list[Range]:
        return self._division.byte_ranges(block)


def locate_among(row: int, batches: Iterable[Sequence[int] | np.ndarray], name: Callable[[int], str]) -> str:
    """Return `name` of the position of a row, given the positions of a block's rows batch by batch."""
    for positions in batches:
        if row < len(positions):
            return name(int(positions[row]))
        row -= len(positions)
    return "its end"
