"""Telling that a source has so few and such long rows that its lanes must share them.

Such lanes form groups. Each lane holds all the rows of its group, and so can take an even share of their bytes.
"""

from contextlib import suppress
from functools import partial

from lazydata.base.errors import BadData
from lazydata.base.rows import Reader
from lazydata.order.deal.by_size import MB
from lazydata.order.deal.dividing import effective_count, middling
from lazydata.order.lane import Lane

FEW_ROWS = 16  # For each lane.
GROUP_BYTES = 48 * MB
_GROUP_ROWS = 128  # With this many, groups come out about even.
_SAMPLE_ROWS = 16
_SCANNED_FILES, _SCANNED_BYTES = 4, 8 * MB  # Lanes would each read much of so little anyway. A mix shares the bytes.


def lanes_per_group(lane: Lane, reader: Reader) -> int:
    """Return how many of the source's lanes hold their rows together, or 1 if each reads its own."""
    if not lane.demand.piece_bytes:
        return 1
    key = reader, lane.demand.measured, lane.seat.count, lane.demand.piece_bytes, lane.demand.share
    return lane.runtime.computed.load(key, partial(_lanes_per_group, lane, reader))


def _lanes_per_group(lane: Lane, reader: Reader) -> int:
    lanes, stored, estimate = lane.seat.count, sum(reader.file_sizes), None
    is_scanned = reader.file_count <= _SCANNED_FILES and stored <= _SCANNED_BYTES * lane.demand.share
    with suppress(BadData):  # The lane that is dealt the fault will report it.
        if is_scanned and _has_few_long_rows(lane, reader):
            return lanes
        if reader.file_count < FEW_ROWS * lanes and 0 < stored < lanes * GROUP_BYTES / 2:
            estimate = _estimate(lane, reader, FEW_ROWS * lanes)
    if estimate is None:
        return 1
    rows, size = estimate
    if not 0 < rows < FEW_ROWS * lanes or size < 2 * lane.demand.piece_bytes * rows:
        return 1
    fitting = [count for count in range(1, lanes + 1) if lanes % count == 0 and size * count / lanes <= GROUP_BYTES]
    return next((count for count in fitting if rows * count / lanes >= _GROUP_ROWS), max(fitting, default=1))


def _has_few_long_rows(lane: Lane, reader: Reader) -> bool:
    """Read a whole source, and return whether most of it lies in a few long rows, however many short ones it has."""
    sizes: list[int] = []
    total = 0
    for file in range(reader.file_count):
        for block in range(len(reader.blocks(file))):
            for row_sizes in map(lane.sizes, reader.read(file, block, slice(0, None))):
                sizes += row_sizes.tolist()
                if (total := total + int(row_sizes.sum())) > GROUP_BYTES:
                    return False
    rows = effective_count(sizes)
    return 0 < rows < FEW_ROWS * lane.seat.count and total >= 2 * lane.demand.piece_bytes * rows


def _estimate(lane: Lane, reader: Reader, most_rows: int) -> tuple[float, float] | None:
    """Return about how many rows and bytes the source has, by the first blocks of a file of middling size.

    The result is None as soon as those show far more than `most_rows`, or prove too large to hold.
    """
    total = sum(reader.file_sizes)
    file = middling(reader.file_sizes)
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
