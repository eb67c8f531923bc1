"""Trying the steps before a task on long rows, so that lanes divide only what reaches the task.

Otherwise the lanes that share a row which a filter drops would have nothing to do but begin the next epoch.
"""

import numpy as np

from lazydata.base.errors import LazyDataError
from lazydata.base.values.sizes import item_bytes
from lazydata.order.chunk import Chunk
from lazydata.order.deal.dividing import Numbers, even_hands
from lazydata.order.deal.pieces import are_even, room_in_batches
from lazydata.order.lane import Lane
from lazydata.order.long_rows import FEW_ROWS

_LARGE_SHARE = 1 / 4
_SAMPLE_ROWS = 256


def sizes_at_task(chunks: list[Chunk], sizes: Numbers, lane: Lane, lanes: int) -> Numbers | None:
    """Return the `sizes` of rows that `lanes` divide, with those of the long ones as they will reach the task.

    The result is None if the lanes do well with whole rows. No step is tried then.
    """
    piece_bytes = lane.demand.piece_bytes
    is_long = sizes >= max(2 * piece_bytes, sizes.sum() / (FEW_ROWS * lanes))
    if not is_long.any():
        return None
    room = room_in_batches(sizes, piece_bytes, pads_rows=lane.demand.pads_rows)
    is_even = are_even(room, even_hands(sizes, lanes, 0), lanes, piece_bytes)
    if is_even and sizes[is_long].sum() < _LARGE_SHARE * sizes.sum():
        return None
    _bytes_at_task(chunks[0].slice(0, min(len(chunks[0]), _SAMPLE_ROWS)), lane)  # A few long rows may agree by chance.
    sizes, first = sizes.copy(), 0
    for chunk in chunks:
        for row in np.flatnonzero(is_long[first : first + len(chunk)]).tolist():
            if (size := _bytes_at_task(chunk.slice(row, row + 1), lane)) is not None:
                sizes[first + row] = max(size.sum(), 1)
        first += len(chunk)
    return sizes


def _bytes_at_task(rows: Chunk, lane: Lane) -> Numbers | None:
    """Return the size of each row that the steps make of `rows`, or None if a step fails on them.

    Processes that found other sizes would divide the rows differently, so two trials must agree.
    """
    first, second = _trial(rows, lane), _trial(rows, lane)
    if isinstance(first, LazyDataError) and isinstance(second, LazyDataError):
        return None  # The lane that is dealt the row will report it.
    if isinstance(first, LazyDataError):
        raise first
    if isinstance(second, LazyDataError):
        raise second
    if not np.array_equal(first, second):
        raise LazyDataError(
            f"source '{lane.runtime.label(lane.path)}' has so few and such long rows that lanes must share them, but a "
            "function given to .map or .filter gave two results for the same rows, so text would be lost or repeated. "
            "Make its result depend on the row alone, for example by seeding its random numbers with the row's text, "
            "or store the text in shorter rows"
        )
    return first


def _trial(rows: Chunk, lane: Lane) -> Numbers | LazyDataError:
    try:
        for step in lane.demand.row_steps:
            if not len(rows := step(rows)):
                return np.zeros(0, np.int64)
    except LazyDataError as error:
        if isinstance(error.__cause__, OSError | MemoryError):  # Other machines may not meet it.
            raise
        return error
    return item_bytes(rows.data, {*lane.demand.task_columns} & {*rows.data.schema.names})
