"""The stage that reads a lane's share of a source, epoch after epoch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lazydata.errors import LazyDataError
from lazydata.order.advice import warn_of_lines
from lazydata.order.chunk import Chunk, Cursor, is_count
from lazydata.order.deal.parts import DealOptions
from lazydata.order.in_memory import held_rows
from lazydata.order.lane import Lane
from lazydata.order.rounds import read_epoch
from lazydata.order.stage import Stage
from lazydata.rng import derive
from lazydata.rows import Source

_MANY_POOLS = 64


@dataclass(frozen=True)
class Read(Stage):
    """Cursor: `[epoch, pool, round, rows taken from the round]`. A source that is held in memory is one round."""

    source: Source

    name = "data"

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        reader = lane.runtime.reader(lane.path, lane.columns)
        if lane.wants_documents and lane.runtime.computed.load(self, lambda: self.source.splits_lines):
            warn_of_lines(lane)
        held = held_rows(lane, reader)
        epoch, *place = cursor or [0, 0, 0, 0]
        last_found = epoch if cursor else -1
        while lane.epochs is None or epoch < lane.epochs:
            lane.runtime.check()
            options = deal_options(lane, epoch)
            if held:
                chunks = held.read(lane, options, len(held) if any(place[:2]) else place[2])
            else:
                chunks = read_epoch(lane, reader, lane.order.deal(reader, options), epoch, *place)
            for chunk in chunks:
                lane.counts[f"rows.{lane.path}"] += len(chunk)
                last_found = epoch
                yield chunk
            if epoch - last_found >= 2 * lane.count:  # Any such stretch holds a whole rotation of the deal.
                raise LazyDataError(f"source '{lane.runtime.label(lane.path)}' has no rows; check its files and split")
            epoch, place = epoch + 1, [0, 0, 0]

    def epochs_covered(self, lane: Lane, cursor: Cursor) -> float:
        """About how many epochs the lane has been through, if all pools and rounds are alike."""
        epoch, pool, index, taken = cursor
        reader = lane.runtime.reader(lane.path, lane.columns)
        if held := held_rows(lane, reader):
            return epoch + min(taken * lane.count / len(held), 1)
        deal = lane.order.deal(reader, deal_options(lane, epoch))
        pools, within = deal.pools(), 0.0
        if pool < len(pools) <= _MANY_POOLS and index < len(rounds := deal.rounds(pools[pool])):
            rows = sum(part.row_count(reader.blocks(part.file)[part.block] or 0) for part in rounds[index])
            within = (index + (min(taken / rows, 1) if rows else 0)) / len(rounds)
        return epoch + min((pool + within) / len(pools), 1)

    def accepts(self, cursor: Cursor) -> bool:
        return len(cursor) == 4 and all(map(is_count, cursor))

    def describe(self) -> dict[str, Any]:
        return self.source.describe()

    def as_first_released(self) -> "Read":
        return Read(self.source.as_first_released())


def sources_of(stage: Stage) -> dict[str, Source]:
    """The sources of a plan by their paths through its mixes."""
    return {path: leaf.source for path, leaf in stage.walk() if isinstance(leaf, Read)}


def deal_options(lane: Lane, epoch: int) -> DealOptions:
    key = derive(lane.key, "deal") if lane.window else None
    return DealOptions(lane.index, lane.count, epoch, key, lane.share, lane.runtime.deals)
