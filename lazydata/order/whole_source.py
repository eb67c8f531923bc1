"""Reading all of a small source on several threads, as every lane has to wait for it."""

from collections.abc import Sequence
from functools import partial

from lazydata.base.cache import Cache
from lazydata.base.errors import BadData
from lazydata.base.rows import Reader
from lazydata.order.chunk import BLOCK, FILE, ROW, Chunk
from lazydata.order.deal.by_count import CountDeal
from lazydata.order.deal.dividing import Numbers
from lazydata.order.deal.parts import DealOptions, Round
from lazydata.order.lane import Lane
from lazydata.order.rounds import read_epoch

Sized = list[tuple[Chunk, Numbers]]


class _EveryNthBlock(CountDeal):
    """One of `count` shares of a source's blocks."""

    def __init__(self, lane: Lane, reader: Reader, share: int, count: int) -> None:
        super().__init__(reader, DealOptions(0, 1, 0, None, lane.demand.share, lane.runtime.deals))
        self._share, self._count = share, count

    def rounds(self, files: Sequence[int]) -> list[Round]:
        parts = (part for parts in super().rounds(files) for part in parts)
        return [[part] for part in parts if (part.file + part.block) % self._count == self._share]


def read_whole(lane: Lane, reader: Reader, threads: int, limit: float) -> Sized:
    """Return all rows in the order of the files, with their sizes, or nothing if those come to more than `limit`."""
    totals = [0] * threads

    def read_share(share: int) -> Sized:
        found, totals[share] = [], 0
        for chunk in read_epoch(lane, reader, _EveryNthBlock(lane, reader, share, threads), 0):
            found.append((chunk, lane.sizes(chunk.data)))
            totals[share] += int(found[-1][1].sum())
            if sum(totals) > limit:
                break
        return found

    # This thread waits for a share that another is reading, and reads one that has failed there or not begun.
    results = Cache()
    shares = [partial(results.load, share, partial(read_share, share)) for share in range(threads)]
    for share in shares[1:]:
        lane.runtime.session.read_ahead(share)
    try:
        found = [sized for share in shares for sized in share()]
    except BadData:
        if threads == 1:
            raise
        return read_whole(lane, reader, 1, limit)  # One thread may meet the limit first, or another fault.
    if sum(totals) > limit:
        return []
    return sorted(found, key=lambda sized: sized[0].origins[0, [FILE, BLOCK, ROW]].tolist())
