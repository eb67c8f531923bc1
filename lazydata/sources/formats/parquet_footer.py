"""A Parquet footer that takes little memory, although it may describe thousands of row groups.

Parsed, FineWeb's takes about 15 MB, and dozens are needed at a time. Arrow cannot parse a part of one. So a large one
is kept in its stored form (Thrift's compact protocol) without its statistics, and a row group is parsed when needed.
"""

from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError
from lazydata.base.jit import kernel
from lazydata.base.values.column_facts import class_names_in, number_of
from lazydata.base.values.conditions import Condition, Conditions, Verdicts
from lazydata.base.values.json_text import NOT_CONVERTIBLE
from lazydata.sources.base.session import KB
from lazydata.sources.transport.handle import Handle

_MAGIC = b"PAR1"
_FIRST_READ_BYTES = 64 * KB
_MANY_CHUNKS = 1024
_LIST_OF_ONE = b"\x1c"
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)


class Footer:
    def __init__(self, handle: Handle, where: Conditions | None) -> None:
        stored = _stored_footer(handle)
        with handle.session.parsing:
            parsed = pq.ParquetFile(pa.BufferReader(stored), pre_buffer=False)
            self.names: list[str] = parsed.schema_arrow.names
            self.paths: list[list[str]] = parsed.reader.column_paths
            self.facts = facts_of(parsed.metadata)
            groups = list(map(parsed.metadata.row_group, range(parsed.metadata.num_row_groups)))
            self.rows: list[int] = [group.num_rows for group in groups]
            self.sizes = np.array([group.total_byte_size for group in groups], np.int64)
            self.is_wanted = np.ones(len(groups), bool)
            if where and groups:
                self.is_wanted = where.verdicts(partial(_may_hold, parsed, groups))
            self._whole: pq.FileMetaData | None = parsed.metadata
            self.nbytes = len(stored) + (4 + len(self.paths) * len(groups)) * KB
            if len(groups) > 1 and len(self.paths) * len(groups) >= _MANY_CHUNKS:
                self._compact(parsed.metadata)

    def of_group(self, group: int) -> tuple[pq.FileMetaData, int]:
        """Return metadata that has a row group, and its number there."""
        if self._whole is not None:
            return self._whole, group
        start, stop = self._bounds[group : group + 2]
        footer = b"".join([self._head, _LIST_OF_ONE, self._stored[start:stop], self._stored[self._bounds[-1] :]])
        return pq.read_metadata(pa.BufferReader(footer + len(footer).to_bytes(4, "little") + _MAGIC)), 0

    def _compact(self, metadata: pq.FileMetaData) -> None:
        """Replace the parsed footer by its stored form without statistics."""
        sink = pa.BufferOutputStream()
        metadata.write_metadata_file(sink)  # What Arrow itself has written is safe to walk through unchecked.
        written = np.frombuffer(sink.getvalue().to_pybytes()[len(_MAGIC) : -8], np.uint8)
        kept, self._bounds = np.empty_like(written), np.empty(len(self.rows) + 1, np.int64)
        size, head = _copy_without_statistics(written, kept, self._bounds)
        self._stored = kept[:size].tobytes()
        self._head = kept[:head].tobytes()
        self._whole = None
        self.nbytes = 4 * KB + size + 64 * len(self.rows)


def facts_of(metadata: pq.FileMetaData) -> int:
    return number_of(class_names_in(metadata.metadata))


def _may_hold(parsed: pq.ParquetFile, groups: list[pq.RowGroupMetaData], condition: Condition) -> Verdicts:
    """Return whether each row group may have a row that meets `condition`, going by its statistics."""
    with suppress(ValueError, KeyError, LazyDataError, *NOT_CONVERTIBLE):  # Then its rows will tell.
        leaf = parsed.reader.column_paths.index([condition.column])
        kind = parsed.schema_arrow.field(condition.column).type
        statistics = (group.column(leaf).statistics for group in groups)
        known = [stats if stats and stats.has_min_max else None for stats in statistics]
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        # Python's times are too coarse to bound nanoseconds.
        if getattr(kind, "unit", None) != "ns":
            lows, highs = (pa.array([stats and getattr(stats, end) for stats in known], kind) for end in ("min", "max"))
            return condition.may_hold(lows, highs)
    return np.ones(len(groups), bool)


def _stored_footer(handle: Handle) -> bytes:
    """Return the end of the file, as far as it holds the footer. Arrow names whatever is wrong with it."""
    size = handle.file.size
    with handle.open() as stored:
        start = max(0, size - _FIRST_READ_BYTES)
        stored.seek(start)
        end = stored.read(size - start)
        first = size - 8 - int.from_bytes(end[-8:-4], "little")
        if end.endswith(_MAGIC) and 0 <= first < start:
            stored.seek(first)
            end = stored.read(start - first) + end
    return end


@kernel
def _varint(data: NDArray[np.uint8], at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
        if data[at - 1] < 128:
            return value, at


@kernel
def _copy_without_statistics(
    data: NDArray[np.uint8], kept: NDArray[np.uint8], bounds: NDArray[np.int64]
) -> tuple[int, int]:
    """Copy a footer to `kept`, with each chunk's statistics left empty, and note where its row groups begin and end.

    Returns the size of the copy, and where in it the list of row groups begins.
    """
    # For each open struct or list: the items left (-1 in a struct), and the latest field's id or the items' type.
    left, field = np.full(64, -1), np.zeros(64, np.int64)
    at = depth = size = head = groups = 0
    while depth >= 0:
        start, kind = at, field[depth]
        # FileMetaData.row_groups[].columns[].meta_data.statistics
        is_dropped = depth >= 6 and field[0] == 4 and field[2] == 1 and field[4] == 3 and field[5] == 12
        if depth == 1 and field[0] == 4:
            bounds[groups], groups = size, groups + 1
        if left[depth] >= 0:
            kind = kind if left[depth] else 0
            left[depth] -= 1
        else:
            step, kind, at = data[at] >> 4, data[at] & 15, at + 1
            field[depth] += step
            if kind and not step:
                zigzag, at = _varint(data, at)
                field[depth] = zigzag >> 1
            if depth == 0 and kind and field[0] == 4:
                head = size + at - start
            at -= kind in (_TRUE, _FALSE)  # In a field, the type is the value.
        if kind == 0:
            depth -= 1
            is_dropped &= depth >= 6
        elif kind <= _BYTE or kind == _DOUBLE:
            at += 8 if kind == _DOUBLE else 1
        elif kind <= _BINARY:
            value, at = _varint(data, at)
            at += value * (kind == _BINARY)
        else:
            depth += 1
            left[depth], field[depth] = -1, 0
            if kind != _STRUCT:  # Parquet has no maps.
                left[depth], field[depth], at = data[at] >> 4, data[at] & 15, at + 1
                if left[depth] == 15:
                    left[depth], at = _varint(data, at)
        if not is_dropped:
            for place in range(start, at):
                kept[size], size = data[place], size + 1
    return size, head
