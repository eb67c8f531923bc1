"""Reordering the rows of Arrow batches with one copy of each text or list."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import POOL, Offsets, number_array
from lazydata.base.jit import kernel
from lazydata.base.machine import copy_bytes, load_at

Picks = NDArray[np.integer]
_TEXT = pa.large_string()


class Gatherer:
    """Does `pa.concat_batches(batches).take(picks)` for batches of one schema, repeatedly.

    Arrow would copy everything twice, and lists one value at a time.
    """

    def __init__(self, batches: Sequence[pa.RecordBatch]) -> None:
        self._schema = batches[0].schema
        self._empty = None if self._schema else pa.concat_batches(batches)
        self._columns = [_column_gatherer(parts) for parts in zip(*(batch.columns for batch in batches), strict=True)]

    def __call__(self, picks: Picks) -> pa.RecordBatch:
        if self._empty is not None:
            return self._empty.slice(0, len(picks))
        return pa.RecordBatch.from_arrays([column(picks) for column in self._columns], schema=self._schema)


def _column_gatherer(parts: Sequence[pa.Array]) -> Callable[[Picks], pa.Array]:
    """Return a function that takes rows by their numbers from the arrays `parts`, as if they were joined."""
    kind = parts[0].type
    if kind == _TEXT and not any(part.null_count for part in parts):
        return _Stretches(parts, None).take
    if pa.types.is_large_list(kind) and pa.types.is_integer(kind.value_type) and all(map(_is_plain_list, parts)):
        return _Stretches(parts, kind.value_type).take
    column = parts[0] if len(parts) == 1 else pa.concat_arrays(parts)
    return lambda picks: column.take(number_array(picks))


def _is_plain_list(lists: pa.LargeListArray) -> bool:
    values = lists.values
    return not (lists.null_count or values.null_count or values.offset)


class _Stretches:
    """The places in memory of texts, or of lists of `value_type`, wherever their buffers are."""

    def __init__(self, parts: Sequence[pa.Array], value_type: pa.DataType | None) -> None:
        self._parts = parts  # They own the memory.
        self._kind, self._value_type = parts[0].type, value_type
        self._width = value_type.byte_width if value_type else 1
        table = np.array([_addresses(part) for part in parts if len(part)], np.int64).reshape(-1, 3)
        self._places = np.empty((table[:, 2].sum(), 2), np.int64)
        _find_rows(table, self._width, self._places)

    def take(self, picks: Picks) -> pa.Array:
        places, offsets = self._places.take(picks, 0), np.zeros(len(picks) + 1, np.int64)
        places[:, 1].cumsum(out=offsets[1:])
        values = pa.allocate_buffer(offsets.item(-1) * self._width, POOL)
        _copy_rows(places, self._width, values.address)
        buffers = [None, pa.py_buffer(offsets)]
        if self._value_type is None:
            return pa.Array.from_buffers(self._kind, len(picks), [*buffers, values])
        child = pa.Array.from_buffers(self._value_type, offsets.item(-1), [None, values])
        return pa.Array.from_buffers(self._kind, len(picks), buffers, children=[child])


def _addresses(part: pa.Array) -> tuple[int, int, int]:
    """Return the address of an array's first offset, that of its values, and its length."""
    buffers = part.buffers()
    return buffers[1].address + 8 * part.offset, 0 if buffers[-1] is None else buffers[-1].address, len(part)


@kernel
def _find_rows(table: Offsets, width: int, places: Offsets) -> None:
    """Fill `places` with the address and the number of values of each row, given the `_addresses` of each array."""
    row = 0
    for part in range(len(table)):
        for index in range(table[part, 2]):
            start, stop = load_at(table[part, 0] + 8 * index), load_at(table[part, 0] + 8 * index + 8)
            places[row, 0], places[row, 1] = table[part, 1] + start * width, stop - start
            row += 1


@kernel
def _copy_rows(places: Offsets, width: int, target: int) -> None:
    """Lay the rows at `places` end to end from the address `target` on."""
    for row in range(len(places)):
        copy_bytes(target, places[row, 0], places[row, 1] * width)
        target += places[row, 1] * width
