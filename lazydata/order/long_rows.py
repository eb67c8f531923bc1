"""Telling, from a sample, that a source has so few and such long rows that its lanes must share them.

Such lanes form groups. Each lane holds all the rows of its group, and so can take an even share of their bytes.
"""

from contextlib import suppress
from functools import partial

import numpy as np

from lazydata.base.errors import BadData
from lazydata.base.rows import Reader
from lazydata.order.deal.by_size import MB
from lazydata.order.lane import Lane

FEW_ROWS = 16  # For each lane.
GROUP_BYTES = 48 * MB
_GROUP_ROWS = 128  # With this many, groups come out about even.
_SAMPLE_ROWS = 16


def lanes_per_group(lane: Lane, reader: Reader) -> int:
    """Return how many of the source's lanes hold their rows together, or 1 if each reads its own."""
    if not lane.demand.piece_bytes:
        return 1
    key = reader, lane.demand.measured, lane.seat.count, lane.demand.piece_bytes
    return lane.runtime.computed.load(key, partial(_lanes_per_group, lane, reader))


def _lanes_per_group(lane: Lane, reader: Reader) -> int:
    lanes, estimate = lane.seat.count, None
    if reader.file_count < FEW_ROWS * lanes and 0 < sum(reader.file_sizes) < lanes * GROUP_BYTES / 2:
        with suppress(BadData):  # The lane that is dealt the fault will report it.
            estimate = _estimate(lane, reader, FEW_ROWS * lanes)
    if estimate is None:
        return 1
    rows, size = estimate
    if not 0 < rows < FEW_ROWS * lanes or size < 2 * lane.demand.piece_bytes * rows:
        return 1
    fitting = [count for count in range(1, lanes + 1) if lanes % count == 0 and size * count / lanes <= GROUP_BYTES]
    return next((count for count in fitting if rows * count / lanes >= _GROUP_ROWS), max(fitting, default=1))


def _estimate(lane: Lane, reader: Reader, most_rows: int) -> tuple[float, float] | None:
    """Return about how many rows and bytes the source has, by the first blocks of a file of middling size.

    The result is None as soon as those show far more than `most_rows`, or prove too large to hold.
    """
    total = sum(reader.file_sizes)
    file = int(np.argsort(reader.file_sizes, kind="stable")[reader.file_count // 2])
    extents, rows, size, stored = reader.extents(file), 0, 0, 0
    for block, count in enumerate(reader.blocks(file)):
        stored += extents.stored.item(block)
        if count is not None:
            rows, size = rows + count, size + extents.plain.item(block)
        else:
            for data in reader.read(file, block, slice(0, None)):
                rows, size = rows + len(data), size + int(lane.sizes(data).sum())
                if rows > max(most_rows * stored / total, _SAMPLE_ROWS) or size > 2 * GROUP_BYTES:
                    return None
        if rows >= _SAMPLE_ROWS:
            break
    return (rows * total / stored, size * total / stored) if stored else None
