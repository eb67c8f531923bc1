"""A token file as blocks of documents, which its index or else the ids themselves tell apart."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets, list_array
from lazydata.base.errors import LazyDataError
from lazydata.base.rows import DocumentMarks, Extents
from lazydata.base.values.column_facts import TokenFileIds, number_of, stamped
from lazydata.base.values.sizes import ITEM_BYTES, NUMBER_BYTES
from lazydata.sources.base.files import Range, shown
from lazydata.sources.base.session import KB, MB
from lazydata.sources.formats.block_file import BlockFile
from lazydata.sources.formats.damage import Damage
from lazydata.sources.formats.limits import MAX_DOCUMENT_BYTES, TOO_LARGE
from lazydata.sources.formats.token_store import COLUMN
from lazydata.sources.formats.tokens.arrays import ReadRange, StoredArray
from lazydata.sources.formats.tokens.indexes import Index

PIECE_TOKENS = 1 << 16  # Part of order 3.
_LOOKED_UP_DOCUMENTS = 8192
_LOOK_AHEAD_TOKENS = 4096
_FIRST_MASK_BYTES = 64 * KB


class _TokenFile(BlockFile):
    """What both kinds of file share: the size of a block, and rows that are held to the loss mask."""

    def __init__(self, ids: StoredArray, mask: StoredArray | None, *, is_running: bool) -> None:
        self._handle, self._ids, self._mask = ids.handle, ids, mask
        self._facts = number_of({COLUMN: TokenFileIds(is_running)})
        # The number of blocks grows only with the root of the size, since a deal takes time for each. Part of order 3.
        large_block = math.isqrt(self._handle.file.size * KB) // ids.dtype.itemsize
        self._block_tokens = max(self._handle.session.block_sizes.store_tokens, large_block)
        self._batch_tokens = max(self._handle.batch_bytes // ids.dtype.itemsize, 1)
        if mask:  # Most masks that exclude anything do so early, and are then refused before training begins.
            self._refuse_masked(0, mask.read(0, min(mask.count, _FIRST_MASK_BYTES)))

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        with self._ids.reading(self.byte_ranges(block)) as read:
            for start, ids, bounds in self._documents(block, read):
                if self._mask:
                    self._refuse_masked(start, self._mask.read(start, start + len(ids)))
                yield stamped(pa.RecordBatch.from_arrays([list_array(ids, bounds)], [COLUMN]), self._facts)

    @abstractmethod
    def _documents(self, block: int, read: ReadRange) -> Iterator[tuple[int, np.ndarray, Offsets]]:
        """Yield batches of a block's rows: the number of ids before them in the file, their ids and their bounds."""

    def _extents_of(self, tokens: NDArray[np.int64], rows: NDArray[np.int64] | int) -> Extents:
        stored, plain = tokens * self._ids.dtype.itemsize, NUMBER_BYTES * tokens + ITEM_BYTES * rows
        row_bytes = stored // np.where(rows, rows, np.maximum(stored, 1))
        return Extents(stored, plain, np.minimum(plain, np.maximum(row_bytes, MB)))

    def _refuse_masked(self, start: int, is_trained: np.ndarray) -> None:
        if self._mask and not is_trained.all():
            raise LazyDataError(
                f"{shown(self._mask.handle.file.location)} excludes token {start + int(is_trained.argmin()):,} from "
                "the loss, and lazydata applies no stored loss mask. To train on every token, pass "
                "ignore_loss_mask=True; to train on answers only, give the text to ld.Chat"
            )


class IndexedTokenFile(_TokenFile):
    """Blocks have equally many documents, so that opening a file takes no pass over its index."""

    def __init__(self, ids: StoredArray, mask: StoredArray | None, index: Index) -> None:
        super().__init__(ids, mask, is_running=False)
        self._index = index
        self._block_rows = max(self._block_tokens * index.documents // max(ids.count, index.documents, 1), 1)
        full_blocks, last_rows = divmod(index.documents, self._block_rows)
        self.blocks = [self._block_rows] * full_blocks + [last_rows] * bool(last_rows)
        self.nbytes = 4 * KB + index.nbytes + 8 * len(self.blocks)

    def extents(self) -> Extents:
        rows = np.array(self.blocks, np.int64)
        return self._extents_of((rows * (self._ids.count / max(self._index.documents, 1))).astype(np.int64), rows)

    def byte_ranges(self, block: int) -> Iterator[Range]:
        lookups = self._lookups(block)
        with suppress(Damage):  # It is reported, or skipped, where the block is decoded.
            first_bounds = self._index.bounds(*lookups[0])
            last_bounds = self._index.bounds(*lookups[-1]) if len(lookups) > 1 else first_bounds
            yield self._ids.byte_range(first_bounds.item(0), last_bounds.item(-1))

    def locate(self, block: int, row: int) -> str:
        return f"document {block * self._block_rows + row}"

    def _lookups(self, block: int) -> list[tuple[int, int]]:
        """Return the documents of a block, in the ranges that are looked up in the index at once."""
        start = block * self._block_rows
        stop = min(start + self._block_rows, self._index.documents)
        return list(pairwise([*range(start, stop, _LOOKED_UP_DOCUMENTS), stop]))

    def _documents(self, block: int, read: ReadRange) -> Iterator[tuple[int, np.ndarray, Offsets]]:
        for first, last in self._lookups(block):
            bounds, row = self._index.bounds(first, last), 0
            while row < last - first:
                start = bounds.item(row)
                stop_row = max(int(bounds.searchsorted(start + self._batch_tokens, "right")) - 1, row + 1)
                if (bounds.item(stop_row) - start) * self._ids.dtype.itemsize > MAX_DOCUMENT_BYTES:
                    raise Damage.at(self._handle, f"document {first + row}", TOO_LARGE)
                yield start, read(start, bounds.item(stop_row)), bounds[row : stop_row + 1] - start
                row = stop_row


class RunningTokenFile(_TokenFile):
    """A file that is cut into rows at its `marks`, and at the start of each window of ids that has no such cut.

    Windows have `PIECE_TOKENS` ids, so a document up to that length is never cut. A block is whole windows, and has
    the rows that begin in them.
    """

    def __init__(self, ids: StoredArray, mask: StoredArray | None, marks: DocumentMarks) -> None:
        super().__init__(ids, mask, is_running=True)
        self._marks = marks
        self._block_tokens = max(self._block_tokens // PIECE_TOKENS, 1) * PIECE_TOKENS
        self._batch_tokens = max(self._batch_tokens // PIECE_TOKENS, 1) * PIECE_TOKENS
        self.blocks = [None] * -(-ids.count // self._block_tokens)
        self.nbytes = 4 * KB + 8 * len(self.blocks)

    def extents(self) -> Extents:
        return self._extents_of(np.diff(np.arange(len(self.blocks)) * self._block_tokens, append=self._ids.count), 0)

    def byte_ranges(self, block: int) -> list[Range]:
        start, stop = self._span(block)
        return [self._ids.byte_range(max(start - 1, 0), min(stop + _LOOK_AHEAD_TOKENS, self._ids.count))]

    def locate(self, block: int, row: int) -> str:
        with self._ids.reading(self.byte_ranges(block)) as read:
            for start, _, bounds in self._documents(block, read):
                if row < len(bounds) - 1:
                    return f"the row from token {start + bounds.item(row):,} on"
                row -= len(bounds) - 1
        return "its end"

    def _span(self, block: int) -> tuple[int, int]:
        return block * self._block_tokens, min((block + 1) * self._block_tokens, self._ids.count)

    def _documents(self, block: int, read: ReadRange) -> Iterator[tuple[int, np.ndarray, Offsets]]:
        start, stop = self._span(block)
        at = max(start - 1, 0)
        held = read(at, start)  # The ids from `at` on: those of an unfinished row, or the one before the block.
        for first, last in pairwise([*range(start, stop, self._batch_tokens), stop]):
            held = np.concatenate([held, read(first, last)])
            cuts = self._cuts(held[max(first - 1, 0) - at :], first, last) - at
            cuts = cuts if first == start else np.append(0, cuts)
            if last == stop:
                held = np.concatenate([held, *self._rest_of_row(read, held[-1:], stop)])
                cuts = np.append(cuts, len(held))
            if len(cuts) > 1:
                yield at + cuts.item(0), held[cuts[0] : cuts[-1]], cuts - cuts[0]
            at, held = at + cuts.item(-1), held[cuts[-1] :].copy()

    def _cuts(self, ids: np.ndarray, start: int, stop: int) -> Offsets:
        """Return where rows begin in the windows `start:stop`. `ids` are theirs, after the one before them if any."""
        marked = self._marked_cuts(ids) + max(start - 1, 0)
        marked = marked if start else np.append(0, marked)
        windows = np.arange(start, stop, PIECE_TOKENS)
        unmarked = windows[marked.searchsorted(windows) == marked.searchsorted(windows + PIECE_TOKENS)]
        return np.union1d(marked, unmarked) if len(unmarked) else marked

    def _marked_cuts(self, ids: np.ndarray) -> Offsets:
        """Return the places in `ids`, from 1 on, at which a document begins. A run of one mark counts once."""
        cuts = []
        if self._marks.eos is not None:
            after = np.flatnonzero(ids[:-1] == self._marks.eos) + 1
            cuts.append(after[ids[after] != self._marks.eos])
        if self._marks.bos is not None:
            before = np.flatnonzero(ids[1:] == self._marks.bos) + 1
            cuts.append(before[ids[before - 1] != self._marks.bos])
        return np.union1d(*cuts) if len(cuts) == 2 else next(iter(cuts), np.zeros(0, np.int64))

    def _rest_of_row(self, read: ReadRange, last_id: np.ndarray, start: int) -> list[np.ndarray]:
        """Return the ids of the window at `start` that belong to the row before it, whose last id so far is given."""
        stop, parts = min(start + PIECE_TOKENS, self._ids.count), [last_id]
        for first in range(start, stop, _LOOK_AHEAD_TOKENS) if self._marks != DocumentMarks() else ():
            ids = read(first, min(first + _LOOK_AHEAD_TOKENS, stop))
            if len(cuts := self._marked_cuts(np.concatenate([parts[-1][-1:], ids]))):
                return [*parts[1:], ids[: cuts[0] - 1]]
            parts.append(ids)
        return []
