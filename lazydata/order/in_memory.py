"""Sources that are small enough to be held whole, and so to be permuted fully."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from lazydata.base.errors import BadData
from lazydata.base.rng import derive, draws, permutation
from lazydata.base.rows import Reader
from lazydata.base.values.schemas import of_one_schema
from lazydata.order.advice import check_fetching
from lazydata.order.checks import check_of_numbers
from lazydata.order.chunk import EPOCH, KEY, Chunk, Cursor
from lazydata.order.deal.by_count import CountDeal
from lazydata.order.deal.dividing import even_hands
from lazydata.order.deal.parts import Deal, DealOptions, Part
from lazydata.order.gather import Gatherer
from lazydata.order.lane import Lane
from lazydata.order.rounds import CHUNK_BYTES, open_early, read_epoch

MEMORY_BYTES = 96 << 20  # For all sources together.
_LEAST_BYTES = 4 << 20  # Reading a source a block at a time would take as much.
_FILE_BYTES = 192 << 10  # A file counts as at least this, since all must be opened before the first batch.


class HeldRows:
    """Lanes are dealt equally many rows, of about the same total size."""

    def __init__(self, chunks: list[Chunk], sizes: np.ndarray) -> None:
        self._gather = Gatherer(of_one_schema([chunk.data for chunk in chunks]))
        self._origins, self._sizes = np.concatenate([chunk.origins for chunk in chunks]), sizes
        self.check = check_of_numbers(sizes)
        """The deal rests on the size of every row, so a resume checks them all."""

    def __len__(self) -> int:
        return len(self._sizes)

    def read(self, lane: Lane, options: DealOptions, taken: int) -> Iterator[Chunk]:
        """Yield the lane's rows of an epoch, after the first `taken`."""
        epoch, key = options.epoch, derive(options.key, options.rotation)
        with lane.timed("shuffle"):
            deal = partial(even_hands, self._sizes, options.lanes, key)
            hands = options.cache.load((self, options.lanes, key), deal, lambda hands: 4096 + hands.nbytes)
            picks = np.flatnonzero(hands == options.hand)
            picks = picks[permutation(derive(key, options.hand, epoch), len(picks))][taken:]
            if not len(picks):
                return
            origins = self._origins[picks]
            origins[:, KEY], origins[:, EPOCH] = draws(derive(lane.seat.key, epoch), picks), epoch
            rows = Chunk(self._gather(picks), origins, partial(_cursor, epoch, self.check, taken), epoch)
        yield from rows.in_slices(CHUNK_BYTES)


def _cursor(epoch: int, check: str, taken: int, index: int) -> Cursor:
    return [epoch, 0, 0, taken + index, check] if taken + index else [epoch, 0, 0, 0]


def dealt_rows(
    lane: Lane, reader: Reader, epoch: int, place: Sequence[int], deal: Deal | None = None
) -> Iterator[Chunk]:
    """Return the lane's rows of an epoch from a pool, round and row on: from memory if held, and else by a deal."""
    if held := held_rows(lane, reader):
        return held.read(lane, lane.deal_options(epoch), len(held) if any(place[:2]) else place[2])
    return read_epoch(lane, reader, deal or lane.order.deal(reader, lane.deal_options(epoch)), epoch, *place)


def memory_for(lane: Lane) -> float:
    return max(MEMORY_BYTES * lane.demand.share, _LEAST_BYTES)


def held_rows(lane: Lane, reader: Reader) -> HeldRows | None:
    """Return all the rows of the lane's source, if it is shuffled and they fit. The first lane to ask reads them."""
    if not (lane.demand.window and lane.order.mixes_blocks):
        return None
    limit = memory_for(lane)

    def load() -> HeldRows | BadData | None:
        try:
            return _load(lane, reader, limit)
        except BadData as error:  # Each further lane would read up to it again.
            return error.with_traceback(None)

    if isinstance(found := lane.runtime.computed.load((reader, lane.demand.measured, limit), load), BadData):
        raise found
    return found


def _load(lane: Lane, reader: Reader, limit: float) -> HeldRows | None:
    files = range(reader.file_count)
    if sum(max(size, _FILE_BYTES) for size in reader.file_sizes) > limit:
        return None
    open_early(reader, files)
    if sum(int(reader.extents(file).plain.sum()) for file in files) > limit:
        return None
    if len(files) < lane.seat.count:
        check_fetching(lane, reader, [Part(file, 0, step=lane.seat.count) for file in files], is_held=True)
    reader.prefetch_blocks([(file, block) for file in files for block in range(len(reader.blocks(file)))], int(limit))
    in_order = CountDeal(reader, DealOptions(0, 1, 0, None, lane.demand.share, lane.runtime.deals))
    return hold(lane, read_epoch(lane, reader, in_order, 0), 2 * limit)  # The files may have hidden their size.


def hold(lane: Lane, coming: Iterator[Chunk], limit: float) -> HeldRows | None:
    """Return the coming items in memory. None if there are no items, or more bytes of them than `limit`."""
    chunks, sizes, total = [], [], 0
    for chunk in coming:
        chunks.append(chunk)
        sizes.append(lane.sizes(chunk.data))
        if (total := total + int(sizes[-1].sum())) > limit:
            return None
    return HeldRows(chunks, np.concatenate(sizes)) if chunks else None
