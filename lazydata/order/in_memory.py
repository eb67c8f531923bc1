"""Rows that are held in memory: a shuffled source that fits, to be permuted fully, or the long rows of some lanes."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lazydata.base.errors import BadData
from lazydata.base.gather import Gatherer
from lazydata.base.rng import derive, draws, permutation
from lazydata.base.rows import Reader
from lazydata.base.values.schemas import of_one_schema
from lazydata.order.advice import check_fetching
from lazydata.order.checks import check_of_numbers
from lazydata.order.chunk import EPOCH, KEY, PHASE, PIECE, Chunk, Cursor
from lazydata.order.deal.dividing import Numbers, even_hands
from lazydata.order.deal.parts import Deal, DealOptions, Part
from lazydata.order.deal.pieces import Cuts, Pieces, are_even, has_long_rows, room_in_batches
from lazydata.order.lane import Lane
from lazydata.order.long_rows import lanes_per_group
from lazydata.order.rounds import CHUNK_BYTES, gathered_chunks, open_early, read_epoch
from lazydata.order.trial import sizes_at_task
from lazydata.order.whole_source import read_whole

MEMORY_BYTES = 96 << 20  # For all sources together.
_LEAST_BYTES = 4 << 20  # Reading a source a block at a time would take as much.
_THREAD_BYTES = 2 << 20  # Less is not worth another thread.
_FILE_BYTES = 192 << 10  # A file counts as at least this, since all must be opened before the first batch.


class HeldRows:
    """Lanes are dealt equally many rows, of about the same total size. If that cannot be, they share long rows.

    `group` has the hands of a deal that divide these rows, unless all do.
    """

    def __init__(self, chunks: list[Chunk], sizes: Numbers, lane: Lane, group: range | None = None) -> None:
        self.nbytes, self._stored_sizes, self._group = int(sizes.sum()), sizes, group
        self.sizes, self._stay_whole = sizes, False
        if lane.demand.row_steps and lane.demand.piece_bytes:
            tried = sizes_at_task(chunks, sizes, lane, len(group) if group else lane.seat.count)
            self.sizes, self._stay_whole = (sizes, True) if tried is None else (tried, False)
        self._name = object()  # For cached deals, which should not keep the rows alive.
        if chunks:
            self._gather = Gatherer(of_one_schema([chunk.data for chunk in chunks]))
            self._origins = np.concatenate([chunk.origins for chunk in chunks])
            self._origins[:, PHASE] = 0  # The rows leave in another order.
        self.check = check_of_numbers(self.sizes)
        """The deal rests on the size of every row, so a resume checks them all."""

    def may_cut(self, piece_bytes: int) -> bool:
        return not self._stay_whole and has_long_rows(self.sizes, piece_bytes)

    def read(self, lane: Lane, options: DealOptions, taken: int) -> Iterator[Chunk]:
        """Yield the lane's rows of an epoch, after the first `taken`."""
        epoch = options.epoch
        with lane.timed("shuffle"):
            picks, pieces = self.hand(lane, options)
            if not len(picks := picks[taken:]):
                return
            origins = self._origins[picks]
            origins[:, KEY] = draws(
                derive(lane.seat.key, epoch), picks + (self._group.start << 32 if self._group else 0)
            )
            origins[:, EPOCH], origins[:, PIECE] = epoch, pieces[taken:]
        at, chunk_rows = partial(_cursor, epoch, self.check, taken), CHUNK_BYTES / self._stored_sizes[picks].mean()
        yield from gathered_chunks(lane, self._gather, picks, origins, at, chunk_rows)

    def hand(self, lane: Lane, options: DealOptions) -> tuple[Numbers, Pieces]:
        """Return the lane's rows of an epoch in their order, and its piece of each."""
        key = None if options.key is None else derive(options.key, options.rotation)
        hands = self._group or range(options.lanes)
        terms, number = (len(hands), key, lane.demand.piece_bytes, lane.demand.pads_rows), hands.index(options.hand)
        size = 4096 + 8 * len(self.sizes) + 16 * len(hands)
        division = options.cache.load((self._name, terms), partial(self._divide, *terms), lambda _: size)
        if isinstance(division, Cuts):  # In the next epoch the lane has the next hand, and so reads on in its last row.
            return division.hand(number)
        picks = np.flatnonzero(division == number)
        if key is not None:
            picks = picks[permutation(derive(key, options.hand, options.epoch), len(picks))]
        return picks, np.zeros(len(picks), np.uint64)

    def _divide(self, count: int, key: int | None, piece_bytes: int, pads_rows: bool) -> NDArray[np.int32] | Cuts:
        """Return the hand of each row, or else the cuts between the hands."""
        hands = even_hands(self.sizes, count, key or 0)
        if not self.may_cut(piece_bytes):
            return hands
        sizes = room_in_batches(self.sizes, piece_bytes, pads_rows=pads_rows)
        if are_even(sizes, hands, count, piece_bytes):
            return hands
        order = np.arange(len(sizes)) if key is None else permutation(key, len(sizes))
        return Cuts.of(sizes, order, count, piece_bytes)


def _cursor(epoch: int, check: str, taken: int, index: int) -> Cursor:
    return [epoch, 0, 0, taken + index, check] if taken + index else [epoch, 0, 0, 0]


def dealt_rows(
    lane: Lane, reader: Reader, epoch: int, place: Sequence[int], deal: Deal | None = None
) -> Iterator[Chunk]:
    """Return the lane's rows of an epoch from a pool, round and row on: from memory if held, and else by a deal."""
    if held := held_rows(lane, reader, epoch):
        return iter(()) if any(place[:2]) else held.read(lane, lane.deal_options(epoch), place[2])
    return read_epoch(lane, reader, deal or lane.order.deal(reader, lane.deal_options(epoch)), epoch, *place)


def memory_for(lane: Lane) -> float:
    return max(MEMORY_BYTES * lane.demand.share, _LEAST_BYTES)


def held_rows(lane: Lane, reader: Reader, epoch: int) -> HeldRows | None:
    """Return the rows in memory from which the lane is dealt its own in `epoch`, or None if it reads them by blocks."""
    return whole_source(lane, reader) or _rows_of_group(lane, reader, epoch)


def may_share_rows(lane: Lane, reader: Reader) -> bool:
    """Return whether lanes may be dealt pieces of the source's rows, in any epoch."""
    held = whole_source(lane, reader)
    return held.may_cut(lane.demand.piece_bytes) if held else lanes_per_group(lane, reader) > 1


def _rows_of_group(lane: Lane, reader: Reader, epoch: int) -> HeldRows | None:
    if (size := lanes_per_group(lane, reader)) == 1:
        return None
    group, groups = lane.deal_options(epoch).hand // size, lane.seat.count // size

    def load() -> HeldRows:
        deal = lane.order.deal(reader, DealOptions(group, groups, 0, None, 1.0, lane.runtime.deals))
        chunks = list(read_epoch(lane.asking(window=0), reader, deal, 0))
        sizes = np.concatenate([np.zeros(0, np.int64), *(lane.sizes(chunk.data) for chunk in chunks)])
        return HeldRows(chunks, sizes, lane, range(group * size, (group + 1) * size))

    identity = reader, lane.demand.measured, group, groups, size, lane.demand.piece_bytes
    return lane.runtime.group_rows.load(identity, load, lambda held: held.nbytes)


def whole_source(lane: Lane, reader: Reader) -> HeldRows | None:
    """Return all the rows of the lane's source, if it is shuffled and they fit. The first lane to ask reads them."""
    if not (lane.demand.window and lane.order.mixes_blocks):
        return None
    limit = memory_for(lane)

    def load() -> HeldRows | BadData | None:
        try:
            return _load(lane, reader, limit)
        except BadData as error:  # Each further lane would read up to it again.
            return error.with_traceback(None)

    trial_terms = lane.demand.row_steps and (lane.seat.count, lane.demand.piece_bytes, lane.demand.pads_rows)
    found = lane.runtime.computed.load((reader, lane.demand.measured, limit, trial_terms), load)
    if isinstance(found, BadData):
        raise found
    return found


def _load(lane: Lane, reader: Reader, limit: float) -> HeldRows | None:
    files = range(reader.file_count)
    if sum(max(size, _FILE_BYTES) for size in reader.file_sizes) > limit:
        return None
    open_early(reader, files)
    if (size := sum(int(reader.extents(file).plain.sum()) for file in files)) > limit:
        return None
    if len(files) < lane.seat.count:
        check_fetching(lane, reader, [Part(file, 0, step=lane.seat.count) for file in files], is_held=True)
    reader.prefetch_blocks([(file, block) for file in files for block in range(len(reader.blocks(file)))], int(limit))
    threads = min(lane.runtime.threads, size // _THREAD_BYTES + 1)
    sized = read_whole(lane, reader, threads, 2 * limit)  # The files may have hidden their size.
    return (
        HeldRows([chunk for chunk, _ in sized], np.concatenate([sizes for _, sizes in sized]), lane) if sized else None
    )


def hold(lane: Lane, coming: Iterator[Chunk], limit: float) -> HeldRows | None:
    """Return the coming items in memory. None if there are no items, or more bytes of them than `limit`."""
    chunks, sizes, total = [], [], 0
    for chunk in coming:
        chunks.append(chunk)
        sizes.append(lane.sizes(chunk.data))
        if (total := total + int(sizes[-1].sum())) > limit:
            return None
    return HeldRows(chunks, np.concatenate(sizes), lane) if chunks else None
