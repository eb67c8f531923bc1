"""What flows between stages: consecutive items with their origins and cursors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import POOL
from lazydata.base.gather import Gatherer
from lazydata.base.values.schemas import of_one_schema

Cursor = Any  # Nested lists of whole numbers and short texts. None is the start.
CursorAt = Callable[[int], Cursor]

# The columns of `Chunk.origins`. KEY seeds all random choices about an item; the next five say where its row is from.
# HALF_USED is 0, unless part of the row was given before a change: then it is the row's entry in `Runtime.half_used`.
# In an instance it is 0, unless that is the rest of a document: then it is the number of tokens in the whole one.
# FACTS stands for what the row's file says about its columns; see `values/column_facts.py`.
# PIECE is 0, unless lanes share the row: then it says which stretch is this lane's; see `deal/pieces.py`.
# PHASE changes along a lane wherever a mix's weights change. Items of different phases never share a window or a group.
ORIGIN_COLUMNS = 10
KEY, EPOCH, SOURCE, FILE, BLOCK, ROW, HALF_USED, FACTS, PIECE, PHASE = range(ORIGIN_COLUMNS)
# A runtime that `marks_places` adds the row's place in its lane's deal, and the span of the row that the item holds.
DEALT_POOL, DEALT_ROUND, DEALT_INDEX, START, STOP = range(ORIGIN_COLUMNS, ORIGIN_COLUMNS + 5)
END = 1 << 62  # The STOP of a span that reaches the end of its row.
# In a traced runtime, a column with the origins, end to end, of all the rows that an item was packed from.
MEMBERS = "members:"
# The column of a packed sequence that lists the lengths of its documents. A batch has `position_ids` in its place.
DOCUMENTS = "documents:"
KEPT = "keep:"  # Marks the instance columns that are copies of row columns.


@dataclass(frozen=True, slots=True)
class Chunk:
    """One or more consecutive items of a lane. Where chunks begin and end never affects the items."""

    data: pa.RecordBatch
    origins: NDArray[np.uint64]
    at: CursorAt
    """The cursor just before item `i`, for `i` from 0 to the length. It outlives the chunk, so it holds no data."""
    epoch: int
    """No source has anything left to give from an epoch before this one."""

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def keys(self) -> NDArray[np.uint64]:
        return np.ascontiguousarray(self.origins[:, KEY])

    @property
    def sources(self) -> NDArray[np.intp]:
        return self.origins[:, SOURCE].astype(np.intp)

    @property
    def members(self) -> NDArray[np.uint64]:
        """In a traced runtime, the origins of all that went into the items."""
        if MEMBERS not in self.data.schema.names:
            return self.origins
        listed = self.data[MEMBERS]
        packed = listed.flatten().to_numpy().reshape(-1, self.origins.shape[1])
        return np.concatenate([packed, self.origins[listed.is_null().to_numpy(zero_copy_only=False)]])

    def slice(self, start: int, stop: int) -> "Chunk":
        return Chunk(
            self.data.slice(start, stop - start), self.origins[start:stop], shifted(self.at, start), self.epoch
        )

    def in_slices(self, size: int) -> Iterator["Chunk"]:
        """Return slices of about `size` bytes."""
        step = max(1, len(self) * size // (self.data.nbytes + self.origins.nbytes))
        return (self.slice(start, min(start + step, len(self))) for start in range(0, len(self), step))


@dataclass(slots=True)
class _Shifted:
    """The cursors of a slice. Unlike closures, these do not nest when a slice is sliced again."""

    at: CursorAt
    by: int

    def __call__(self, index: int) -> Cursor:
        return self.at(self.by + index)


def shifted(at: CursorAt, start: int) -> CursorAt:
    """Return the cursors of the items from `start` on."""
    return _Shifted(at.at, at.by + start) if isinstance(at, _Shifted) else _Shifted(at, start)


def members_column(origins: Iterable[NDArray[np.uint64]]) -> pa.Array:
    """Return the column MEMBERS, given for each item the origins of its rows."""
    return pa.array([members.ravel() for members in origins], pa.large_list(pa.uint64()))


def joined(chunks: Sequence[Chunk]) -> Chunk:
    """Return consecutive chunks as one."""
    if len(chunks) == 1:
        return chunks[0]
    spans = [(len(chunk), chunk.at) for chunk in chunks]

    def at(index: int) -> Cursor:
        for length, part_at in spans:
            if index <= length:
                return part_at(index)
            index -= length
        raise IndexError(index)

    return Chunk(*stacked(chunks), at, chunks[0].epoch)


def stacked(
    chunks: Sequence[Chunk], order: NDArray[np.integer] | None = None
) -> tuple[pa.RecordBatch, NDArray[np.uint64]]:
    """Return the data and origins of `chunks`, end to end or in `order`. Types widen, and missing columns are null."""
    batches = of_one_schema([chunk.data for chunk in chunks])
    origins = np.concatenate([chunk.origins for chunk in chunks])
    if order is None:
        return pa.concat_batches(batches, POOL), origins
    return Gatherer(batches)(order), origins[order]


def is_count(value: object) -> bool:
    """Return whether `value` can be one of the numbers in a cursor."""
    return type(value) is int and 0 <= value < 2**48  # Beyond this, the times of a mix would lose their precision.
