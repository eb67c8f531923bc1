"""The stage that reads a lane's share of a source, epoch after epoch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lazydata.errors import LazyDataError
from lazydata.order.chunk import KEY, ROW, Chunk, Cursor, is_count
from lazydata.order.deal import BlockRows, Deal
from lazydata.order.lane import Lane
from lazydata.order.stage import Stage
from lazydata.rng import derive, draws
from lazydata.rows import Reader, Source

FILES_AHEAD = 12
FEW_BLOCKS = 16  # A file with no more than this may be read sooner than the next footer arrives.


@dataclass(frozen=True)
class Read(Stage):
    """Cursor: `[epoch, pool, part, rows taken from the part]`."""

    source: Source

    name = "data"

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        reader = lane.runtime.reader(lane.path, lane.columns)
        key = derive(lane.key, "deal") if lane.shuffled else None
        epoch, *place = cursor or [0, 0, 0, 0]
        last_found = epoch if cursor else -1
        while lane.epochs is None or epoch < lane.epochs:
            lane.runtime.check()
            deal = lane.order.deal(reader.file_count, lane.index, lane.count, epoch, key)
            for chunk in _read_epoch(lane, reader, deal, *place):
                last_found = epoch
                yield chunk
            if epoch - last_found >= 2 * lane.count:  # Any such stretch holds a whole rotation of the deal.
                raise LazyDataError(f"source '{lane.runtime.label(lane.path)}' has no rows; check its files and split")
            epoch, place = epoch + 1, [0, 0, 0]

    def accepts(self, cursor: Cursor) -> bool:
        return len(cursor) == 4 and all(map(is_count, cursor))

    def describe(self) -> dict[str, Any]:
        return self.source.describe()


def sources_of(stage: Stage) -> dict[str, Source]:
    """The sources of a plan by their paths through its mixes."""
    return {path: leaf.source for path, leaf in stage.walk() if isinstance(leaf, Read)}


def _read_epoch(lane: Lane, reader: Reader, deal: Deal, first_pool: int, first: int, taken: int) -> Iterator[Chunk]:
    pools = deal.pools()[first_pool:]
    reach, turn = reader.follow(_coming(reader, deal, pools, first)), 0
    for pool, files in enumerate(pools, first_pool):
        lane.runtime.check()
        with lane.timed("read"):
            parts = _parts(reader, deal, files)
        for index in range(first, len(parts)):
            reach(turn)
            for chunk in _read_part(lane, reader, parts[index], (deal.epoch, pool, index), taken):
                reach(turn)
                yield chunk
            turn, taken = turn + 1, 0
        first = 0


def _coming(reader: Reader, deal: Deal, pools: list[Sequence[int]], first: int) -> Iterator[list[tuple[int, int]]]:
    """The blocks that `_read_epoch` will read, pool by pool. Many small files get their block lists early."""
    for pool, files in enumerate(pools):
        parts = _parts(reader, deal, files)
        if all(len(reader.blocks(file)) <= FEW_BLOCKS for file in files):
            for later in pools[pool + 1 : pool + 1 + min(2 * pool + 1, FILES_AHEAD // len(files))]:
                _hint_files(reader, later)
        yield [(part.file, part.block) for part in parts[first:]]
        first = 0


def _parts(reader: Reader, deal: Deal, files: Sequence[int]) -> list[BlockRows]:
    _hint_files(reader, files)
    return deal.parts({file: reader.blocks(file) for file in files})


def _hint_files(reader: Reader, files: Sequence[int]) -> None:
    for file in files:
        reader.prefetch(file, None)


def _read_part(lane: Lane, reader: Reader, part: BlockRows, place: tuple[int, int, int], taken: int) -> Iterator[Chunk]:
    epoch = place[0]
    key = derive(lane.key, epoch, part.file, part.block)
    origin = np.array([0, lane.runtime.numbers[lane.path], part.file, part.block, 0], np.uint64)
    batches = reader.read(part.file, part.block, slice(part.start + taken * part.step, part.stop, part.step))
    while True:
        lane.runtime.check()
        with lane.timed("read"):
            data = next(batches, None)
        if data is None:
            return
        origins = np.tile(origin, (len(data), 1))
        origins[:, ROW] = part.start + np.arange(taken, taken + len(data)) * part.step
        origins[:, KEY] = draws(key, origins[:, ROW])
        lane.counts[f"rows.{lane.path}"] += len(data)
        yield Chunk(data, origins, partial(_cursor, place, taken), epoch)
        taken += len(data)


def _cursor(place: tuple[int, int, int], taken: int, index: int) -> Cursor:
    return [*place, taken + index]
