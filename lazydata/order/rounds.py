"""Reading the rounds of a deal, each as one sequence that draws evenly on all of its parts."""

import math
import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazydata.base.gather import Gatherer, Picks
from lazydata.base.rng import derive, draws
from lazydata.base.rows import UNKNOWN_BYTES, Reader, Together
from lazydata.base.values.column_facts import stamp_of, stamped
from lazydata.base.values.schemas import of_one_schema
from lazydata.base.values.sizes import ITEM_BYTES
from lazydata.order.advice import check_fetching, warn_of_poor_mixing
from lazydata.order.chunk import EPOCH, FACTS, KEY, ORIGIN_COLUMNS, ROW, Chunk, Cursor, CursorAt, shifted, stacked
from lazydata.order.deal.parts import WHOLE, Deal, Part, Round
from lazydata.order.lane import Lane

FILES_AHEAD = 12
FEW_BLOCKS = 16  # A file with no more than this may be read sooner than the next footer arrives.
CHUNK_BYTES = 1 << 20
_MERGED_CHUNK_BYTES = 3 << 20  # Larger chunks take less Python, and a long run repays their scratch memory.
_STEP_BYTES = 8 << 20
_SHARED_BYTES = 128 << 20  # Further rounds would soon push so much out of the cache.
_ROUND_FETCH_BYTES, _WHOLE_ROUND_FETCH_BYTES = 32 << 20, 120 << 20

_Place = tuple[int, int, int]


def read_epoch(
    lane: Lane, reader: Reader, deal: Deal, epoch: int, first_pool: int = 0, first: int = 0, taken: int = 0
) -> Iterator[Chunk]:
    """Yield the rows that `deal` gives the lane, from `taken` rows into round `first` of a pool."""
    pools = deal.pools()[first_pool:]
    reach, turn = reader.follow(_coming_blocks(reader, deal, pools, first)), 0
    for pool, files in enumerate(pools, first_pool):
        lane.runtime.check()
        with lane.timed("read"):
            rounds = _open_rounds(reader, deal, files)
        check_fetching(lane, reader, chain.from_iterable(rounds))
        is_poor, windows = deal.mixes_poorly(files, rounds), 0.0
        for index in range(first, len(rounds)):
            parts, place = rounds[index], (epoch, pool, index)
            turn += len(parts)
            if len(parts) > 1:
                are_read_whole = all(part.held >= part.plain for part in parts)
                size = _WHOLE_ROUND_FETCH_BYTES if are_read_whole else _ROUND_FETCH_BYTES
                reader.prefetch_blocks([(part.file, part.block) for part in parts], size)
            reach(turn - 1)
            for chunk in _read_round(lane, reader, parts, place, taken):
                reach(turn - 1)
                if is_poor and parts[0].plain == UNKNOWN_BYTES:  # Its rows may yet fit in one window.
                    windows += max(len(chunk) / lane.demand.window, chunk.data.nbytes / lane.order.window_bytes)
                if is_poor and (parts[0].plain < UNKNOWN_BYTES or windows > 1):
                    is_poor = False
                    warn_of_poor_mixing(lane)
                yield chunk
            taken = 0
            if sum(part.plain for part in parts if part.width < 1) > _SHARED_BYTES:
                lane.start_others()
        first = 0


def _coming_blocks(
    reader: Reader, deal: Deal, pools: list[Sequence[int]], first: int
) -> Iterator[list[tuple[int, int]]]:
    """Yield the blocks that `read_epoch` will read, pool by pool. Many small files get their block lists early."""
    for pool, files in enumerate(pools):
        rounds = _open_rounds(reader, deal, files)
        if all(len(reader.blocks(file)) <= FEW_BLOCKS for file in files):
            for later in pools[pool + 1 : pool + 1 + min(2 * pool + 1, FILES_AHEAD // max(len(files), 1))]:
                open_early(reader, later)
        yield [(part.file, part.block) for parts in rounds[first:] for part in parts]
        first = 0


def _open_rounds(reader: Reader, deal: Deal, files: Sequence[int]) -> list[Round]:
    open_early(reader, files)
    return deal.rounds(files)


def open_early(reader: Reader, files: Sequence[int]) -> None:
    """Have the reader start to fetch the block lists of `files`."""
    for file in files:
        reader.prefetch(file)


def _read_round(lane: Lane, reader: Reader, parts: Round, place: _Place, taken: int) -> Iterator[Chunk]:
    """Return the chunks of one round, without its first `taken` rows."""
    if len(parts) == 1:
        return _read_part(lane, reader, parts[0], place, taken)
    with lane.timed("read"):
        are_whole = all(part.fraction == WHOLE for part in parts)
        if are_whole and (together := reader.read_small([part.file for part in parts])):
            return _chunks_of_small_files(lane, together, parts, place, taken)
    read = _read_merged if lane.demand.window else _read_in_turn
    return read(lane, reader, parts, place, taken)


def _chunks_of_small_files(lane: Lane, together: Together, parts: Round, place: _Place, taken: int) -> Iterator[Chunk]:
    """Return the rows that `_read_merged` or `_read_in_turn` would give, with no work for each file."""
    data, counts, epoch = together.rows, together.counts, place[0]
    if taken >= len(data):
        return iter(())
    file_origins = [_origin(lane, part, epoch) for part in parts]
    origins = np.repeat(np.array(file_origins, np.uint64), counts, 0)
    firsts = np.repeat(np.cumsum(counts) - counts, counts)
    origins[:, ROW] = np.arange(len(data)) - firsts
    origins[:, KEY] = draws(origins[:, KEY], origins[:, ROW])
    origins[:, FACTS] = stamp_of(data)
    rows = Chunk(stamped(data, 0), origins, partial(cursor_in, place, 0), epoch)
    if lane.demand.window:
        amounts = lane.sizes(data)
        ends = np.cumsum(amounts)
        totals = np.repeat([part.plain for part in parts], counts)
        order = np.argsort(_due_times(rows, amounts, ends - (ends - amounts)[firsts]) / totals, kind="stable")
        rows = Chunk(*stacked([rows], order), rows.at, epoch)
    return rows.slice(taken, len(rows)).in_slices(CHUNK_BYTES)


def _read_in_turn(lane: Lane, reader: Reader, parts: Round, place: _Place, taken: int) -> Iterator[Chunk]:
    """Yield the rows of `parts`, one part after the other, without the first `taken`."""
    passed = 0
    for chunk in chain.from_iterable(_read_part(lane, reader, part, place, 0) for part in parts):
        chunk, start = replace(chunk, at=partial(cursor_in, place, passed)), max(taken - passed, 0)
        passed += len(chunk)
        if start < len(chunk):
            yield chunk.slice(start, len(chunk))


def _read_part(lane: Lane, reader: Reader, part: Part, place: _Place, taken: int) -> Iterator[Chunk]:
    """Yield the rows of one part, without the first `taken`."""
    epoch, pattern = place[0], part.pattern()
    chosen = None if pattern is None else np.flatnonzero(pattern)

    def rows(first: int, count: int) -> NDArray[np.int64]:
        """Return the numbers in the block of some of the part's rows."""
        indices = np.arange(first, first + count)
        if pattern is None or chosen is None:
            return part.start + indices * part.step
        return indices // len(chosen) * len(pattern) + chosen[indices % len(chosen)]

    if chosen is not None and not len(chosen):
        return
    origin = np.array([_origin(lane, part, epoch)], np.uint64)
    batches = reader.read(part.file, part.block, slice(rows(taken, 1).item(), part.stop, part.step), pattern)
    while True:
        lane.runtime.check()
        with lane.timed("read"):
            data = next(batches, None)
        if data is None:
            return
        origins = origin.repeat(len(data), 0)
        origins[:, ROW] = rows(taken, len(data))
        origins[:, KEY] = draws(origin.item(0, KEY), origins[:, ROW])
        origins[:, FACTS] = stamp_of(data)
        yield Chunk(stamped(data, 0), origins, partial(cursor_in, place, taken), epoch)
        taken += len(data)


def _origin(lane: Lane, part: Part, epoch: int) -> tuple[int, ...]:
    """Return what the origins of a part's rows share. The rows' keys are drawn from this origin's KEY."""
    key = derive(lane.seat.key, epoch, part.file, part.block)
    return key, epoch, lane.runtime.numbers[lane.path], part.file, part.block, *[0] * (ORIGIN_COLUMNS - ROW)


def _due_times(rows: Chunk, amounts: NDArray[np.int64], ends: NDArray[np.int64]) -> np.ndarray:
    """Return a random point in each row's stretch of its part."""
    return ends - amounts * ((rows.keys >> np.uint64(48)) / 2**16)


class _TimedRows(NamedTuple):
    chunk: Chunk
    times: NDArray[np.float64]
    row_bytes: float

    def slice(self, start: int, stop: int) -> "_TimedRows":
        return _TimedRows(self.chunk.slice(start, stop), self.times[start:stop], self.row_bytes)


class _TimedPart:
    """A part whose rows are each due at a time: from 0 to about 1, and a little at random, like those of a mix."""

    def __init__(self, lane: Lane, chunks: Iterator[Chunk], part: Part) -> None:
        self._lane, self._chunks, self._is_counted = lane, chunks, part.rows is not None
        self._total = max((part.plain if part.rows is None else part.rows) * part.width, 1)
        # A small block takes less memory than its paused decoder, and a large one is read a little at a time.
        ahead = part.held * min(2 * lane.demand.share, 1 / 4)  # Hundreds are open in a mix of many sources.
        self._wanted_bytes = (2 * part.plain if part.held >= part.plain else ahead) * part.width + 4096
        self._waiting: deque[_TimedRows] = deque()
        self._amount, self._has_ended = 0, False

    @property
    def has_rows(self) -> bool:
        return bool(self._waiting)

    def fill(self) -> float:
        """Read more of the part, and return the time up to which all its rows are at hand."""
        while sum(len(rows.times) * rows.row_bytes for rows in self._waiting) < self._wanted_bytes:
            if self._has_ended or (chunk := next(self._chunks, None)) is None:
                self._has_ended = True
                return math.inf
            amounts = np.ones(len(chunk), np.int64) if self._is_counted else self._lane.sizes(chunk.data)
            ends = self._amount + np.cumsum(amounts)
            times = _due_times(chunk, amounts, ends) / self._total
            self._amount = ends.item(-1)
            self._waiting.append(_TimedRows(chunk, times, chunk.data.nbytes / len(chunk) + ITEM_BYTES))
        return math.inf if self._has_ended else self._waiting[-1].times.item(-1)

    def take(self, horizon: float) -> Iterator[_TimedRows]:
        """Remove and yield the waiting rows that are due by the time `horizon`."""
        while self._waiting and self._waiting[0].times[0] <= horizon:
            rows = self._waiting.popleft()
            if (count := int(rows.times.searchsorted(horizon, "right"))) < len(rows.times):
                self._waiting.appendleft(rows.slice(count, len(rows.times)))
                rows = rows.slice(0, count)
            yield rows


def _read_merged(lane: Lane, reader: Reader, parts: Round, place: _Place, taken: int) -> Iterator[Chunk]:
    """Yield the rows of all parts by their times, so that how much is read at once does not affect their order."""
    timed = [_TimedPart(lane, _read_part(lane, reader, part, place, 0), part) for part in parts]
    # Each lane fills its parts in its own sequence, or threads that share blocks would queue at each. No row moves.
    filled = random.Random(lane.seat.index).sample(timed, len(timed))
    span = _STEP_BYTES / (sum(part.plain * part.width for part in parts) + 1)
    passed, horizon = 0, 0.0
    while True:
        horizon = min(horizon + span, *(part.fill() for part in filled))
        if not any(part.has_rows for part in timed):
            return
        due = [rows for part in timed for rows in part.take(horizon)]
        due_bytes = sum(len(rows.times) * rows.row_bytes for rows in due)
        span *= min(_STEP_BYTES / (due_bytes + 1), 4)
        start, before, passed = max(taken, passed), passed, passed + sum(len(rows.times) for rows in due)
        if start < passed:
            with lane.timed("read"):
                order = np.argsort(np.concatenate([rows.times for rows in due]), kind="stable")[start - before :]
                gather = Gatherer(of_one_schema([rows.chunk.data for rows in due]))
                origins = np.concatenate([rows.chunk.origins for rows in due])[order]
            at = partial(cursor_in, place, start)
            chunks = gathered_chunks(
                lane, gather, order, origins, at, _MERGED_CHUNK_BYTES * (passed - before) / due_bytes
            )
            del due, gather  # A paused lane would keep their text.
            yield from chunks


def gathered_chunks(
    lane: Lane, gather: Gatherer, picks: Picks, origins: NDArray[np.uint64], at: CursorAt, chunk_rows: float
) -> Iterator[Chunk]:
    """Return the rows `picks` of one epoch. Each chunk is copied just before its use, and so is still in the cache."""
    step, epoch = math.ceil(chunk_rows), origins.item(0, EPOCH)

    def chunk_at(start: int, gather: Gatherer) -> Chunk:
        with lane.timed("read"):
            return Chunk(gather(picks[start : start + step]), origins[start : start + step], shifted(at, start), epoch)

    coming = deque((start, gather) for start in range(0, len(picks), step))  # The last one lets go of the originals.
    return (chunk_at(*coming.popleft()) for _ in range(len(coming)))


def cursor_in(place: _Place, taken: int, index: int) -> Cursor:
    """Return the cursor of row `index` of a chunk that begins `taken` rows into the round at `place`."""
    return [*place, taken + index]
