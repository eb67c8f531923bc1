"""Reordering the rows of Arrow batches with one copy of each text or list."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.buffers import POOL, Offsets, frozen_view, stored_offsets
from lazydata.base.jit import kernel

_SMALL_BYTES = 16 << 10  # Arrow joins smaller arrays faster than Python goes through them.


class Gatherer:
    """Does `pa.concat_batches(batches).take(picks)` for batches of one schema and distinct `picks`, repeatedly.

    Arrow would copy everything twice, and lists one value at a time.
    """

    def __init__(self, batches: Sequence[pa.RecordBatch]) -> None:
        self._schema = batches[0].schema
        self._empty = None if self._schema else pa.concat_batches(batches)
        self._columns = [_column_gatherer(parts) for parts in zip(*(batch.columns for batch in batches), strict=True)]

    def __call__(self, picks: NDArray[np.integer]) -> pa.RecordBatch:
        if self._empty is not None:
            return self._empty.slice(0, len(picks))
        return pa.RecordBatch.from_arrays([column(picks) for column in self._columns], schema=self._schema)


def _column_gatherer(parts: Sequence[pa.Array]) -> Callable[[NDArray[np.integer]], pa.Array]:
    """Return a function that takes rows by their numbers from the arrays `parts`, as if they were joined."""
    kind = parts[0].type
    is_list = pa.types.is_large_list(kind) and pa.types.is_integer(kind.value_type)
    if len(parts) > 16 and sum(part.nbytes for part in parts) < _SMALL_BYTES * len(parts):
        parts = [pa.concat_arrays(parts)]
    is_plain = (is_list or kind == pa.large_string()) and all(
        len(part) and not part.null_count and not (is_list and (part.values.null_count or part.values.offset))
        for part in parts
    )
    if not is_plain:
        return (parts[0] if len(parts) == 1 else pa.concat_arrays(parts)).take

    width = kind.value_type.byte_width if is_list else 1
    buffers = [part.buffers() for part in parts]
    bounds = [stored_offsets(part, stored[1]) * width for part, stored in zip(parts, buffers, strict=True)]
    sources = [
        frozen_view(stored[-1], np.uint8, 0, ends.item(-1)) for stored, ends in zip(buffers, bounds, strict=True)
    ]
    lengths = np.concatenate([ends[1:] - ends[:-1] for ends in bounds])

    def gather(picks: NDArray[np.integer]) -> pa.Array:
        offsets = np.zeros(len(picks) + 1, np.int64)
        np.cumsum(lengths[picks], out=offsets[1:])
        targets = np.full(len(lengths), -1)
        targets[picks] = offsets[:-1]
        values, first = pa.allocate_buffer(offsets.item(-1), POOL), 0
        target = np.frombuffer(values, np.uint8)
        for source, part_bounds in zip(sources, bounds, strict=True):
            _scatter(source, part_bounds, target, targets[first : first + len(part_bounds) - 1])
            first += len(part_bounds) - 1
        if not is_list:
            return pa.Array.from_buffers(kind, len(picks), [None, pa.py_buffer(offsets), values])
        child = pa.Array.from_buffers(kind.value_type, offsets.item(-1) // width, [None, values])
        return pa.Array.from_buffers(kind, len(picks), [None, pa.py_buffer(offsets // width)], children=[child])

    return gather


@kernel
def _scatter(source: NDArray[np.uint8], bounds: Offsets, target: NDArray[np.uint8], places: Offsets) -> None:
    """Copy the bytes of each row of `source` to its place in `target`. A row with a negative place is left out."""
    for row in range(len(places)):
        if places[row] >= 0:
            row_bytes, room = source[bounds[row] : bounds[row + 1]], target[places[row] :]
            for at in range(len(row_bytes)):
                room[at] = row_bytes[at]
