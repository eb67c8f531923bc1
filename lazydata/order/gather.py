"""Reordering the rows of Arrow batches with one copy of each text or list."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.buffers import POOL, Offsets, frozen_view, stored_offsets
from lazydata.jit import kernel


def gathered(batches: Sequence[pa.RecordBatch], picks: NDArray[np.integer]) -> pa.RecordBatch:
    """`pa.concat_batches(batches).take(picks)` for batches of one schema and distinct `picks`.

    Arrow would copy everything twice, and lists one value at a time.
    """
    if not (schema := batches[0].schema):
        return pa.concat_batches(batches).take(picks)
    columns = zip(*(batch.columns for batch in batches), strict=True)
    return pa.RecordBatch.from_arrays([_column(parts, picks) for parts in columns], schema=schema)


def _column(parts: Sequence[pa.Array], picks: NDArray[np.integer]) -> pa.Array:
    kind = parts[0].type
    is_list = pa.types.is_large_list(kind) and pa.types.is_integer(kind.value_type)
    is_plain = (is_list or kind == pa.large_string()) and all(
        len(part) and not part.null_count and not (is_list and (part.values.null_count or part.values.offset))
        for part in parts
    )
    if not is_plain:
        return (parts[0] if len(parts) == 1 else pa.concat_arrays(parts)).take(picks)

    width = kind.value_type.byte_width if is_list else 1
    buffers = [part.buffers() for part in parts]
    bounds = [stored_offsets(part, own[1]) for part, own in zip(parts, buffers, strict=True)]
    lengths = np.concatenate([own[1:] - own[:-1] for own in bounds])
    offsets = np.zeros(len(picks) + 1, np.int64)
    np.cumsum(lengths[picks], out=offsets[1:])
    targets = np.full(len(lengths), -1)
    targets[picks] = offsets[:-1]
    values, first = pa.allocate_buffer(int(offsets[-1]) * width, POOL), 0
    target = np.frombuffer(values, np.uint8)
    for own, own_bounds in zip(buffers, bounds, strict=True):
        source = frozen_view(own[-1], np.uint8, 0, int(own_bounds[-1]) * width)
        _scatter(source, own_bounds * width, target, targets[first : first + len(own_bounds) - 1] * width)
        first += len(own_bounds) - 1
    if not is_list:
        return pa.Array.from_buffers(kind, len(picks), [None, pa.py_buffer(offsets), values])
    child = pa.Array.from_buffers(kind.value_type, int(offsets[-1]), [None, values])
    return pa.Array.from_buffers(kind, len(picks), [None, pa.py_buffer(offsets)], children=[child])


@kernel
def _scatter(source: NDArray[np.uint8], bounds: Offsets, target: NDArray[np.uint8], places: Offsets) -> None:
    for row in range(len(places)):
        if places[row] >= 0:
            own, room = source[bounds[row] : bounds[row + 1]], target[places[row] :]
            for at in range(len(own)):
                room[at] = own[at]
