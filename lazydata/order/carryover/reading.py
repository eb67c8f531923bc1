"""A lane's rows in an epoch that began before a change: those of the old deal that nobody has had."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lazydata.base.rng import derive
from lazydata.base.rows import Reader
from lazydata.order.carryover.remainder import WHOLE_ROW, Remainder, place_of
from lazydata.order.chunk import BLOCK, FILE, HALF_USED, KEY, Chunk, Cursor
from lazydata.order.deal.past import SEGMENT_POOLS, Past, Segment
from lazydata.order.deal.split import SplitDeal
from lazydata.order.in_memory import dealt_rows
from lazydata.order.lane import Lane


def read_past(lane: Lane, past: Past, epoch: int, place: Sequence[int], remainder: Remainder) -> Iterator[Chunk]:
    for segment in past.of_epoch(epoch):
        if (pool := place[0] - segment.first_pool) >= SEGMENT_POOLS:
            continue
        ancestor, reader = as_dealt(lane, past, segment)
        splits = split_deals(lane, past, segment, epoch)
        deal = splits[-1] if splits else None
        numbers = None if segment.files is None else segment.files.numbers()
        for rows in dealt_rows(ancestor, reader, epoch, [pool, *place[1:]] if pool >= 0 else [0, 0, 0], deal):
            origins, is_due = rows.origins.copy(), np.ones(len(rows), np.bool_)
            for split_deal in splits:
                is_due &= split_deal.owns(origins[:, FILE], origins[:, BLOCK], origins[:, KEY])
            if numbers is not None:
                origins[:, FILE] = numbers[origins[:, FILE]]
            _, pool, index, first = place_of(rows.at(0))
            within = epoch, pool + segment.first_pool, index
            _apply(remainder, lane, within, first, origins, is_due)
            if len(picks := np.flatnonzero(is_due)):
                at = partial(_cursor, within, first + np.append(picks, picks[-1] + 1), remainder.front, remainder.text)
                yield Chunk(rows.data if is_due.all() else rows.data.take(picks), origins[picks], at, epoch)


def as_dealt(lane: Lane, past: Past, segment: Segment) -> tuple[Lane, Reader]:
    """Return the lane that was dealt this one's rows of a segment, and the source as that lane saw it."""
    index, runtime = past.descent(segment, lane.seat.index)[0], lane.runtime
    reading = runtime.reader if segment.files is None else partial(runtime.reader_of, segment.files)
    ancestor = lane.seated(index=index, count=segment.lanes, key=segment.key)
    ancestor = ancestor.asking(share=segment.share, piece_bytes=segment.piece_bytes)
    return ancestor, reading(lane.path, lane.demand.columns)


def split_deals(lane: Lane, past: Past, segment: Segment, epoch: int) -> list[SplitDeal]:
    """Return the deal after each split since a segment was dealt. The last one is the lane's own."""
    ancestor, reader = as_dealt(lane, past, segment)
    deal, splits = lane.order.deal(reader, ancestor.deal_options(epoch)), []
    for split, child in past.descent(segment, lane.seat.index)[1]:
        splits.append(deal := SplitDeal(deal, reader, split, child, (epoch, segment.first_pool)))
    return splits


def _apply(
    remainder: Remainder,
    lane: Lane,
    within: tuple[int, int, int],
    first: int,
    origins: NDArray[np.uint64],
    is_due: NDArray[np.bool_],
) -> None:
    """Let the remainder decide on those of a round's rows, from number `first` on, that lie before its front."""
    for row in range(len(origins)):
        if (place := (*within, first + row)) >= remainder.front:
            return
        is_due[row] = (edges := remainder.rows.get(place)) is not None
        if edges not in (None, WHOLE_ROW):
            # Not the row's key, which a row in the files that the source has gained may have too.
            origins[row, HALF_USED] = name = derive(lane.path, lane.seat.index, place) | 1
            lane.runtime.half_used[name] = edges


def _cursor(within: tuple[int, ...], rows: NDArray[np.intp], front: tuple[int, ...], text: str, index: int) -> Cursor:
    place = *within, rows.item(index)
    return [*place, text] if text and place < front else [*place]
