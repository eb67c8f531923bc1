"""The base of the stages that turn each row, or each fixed group of rows, into any number of items."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError, RowError
from lazydata.base.rng import draws
from lazydata.base.values.column_facts import FactNumbers
from lazydata.order.batcher import Measure
from lazydata.order.chunk import FACTS, KEY, START, STOP, Chunk, Cursor, CursorAt
from lazydata.order.lane import Lane, counts_under
from lazydata.order.stage import Subdividing, Unfinished, subpath
from lazydata.order.stages.read import sources_of


class Made(NamedTuple):
    """Items, and in ascending order the index of the input row that each came from."""

    data: pa.RecordBatch
    parents: NDArray[np.integer]
    spans: NDArray[np.int64] | None = None
    """The START and STOP of each item, if it is not all of its parent. Both are 0 where the parent is a guess."""


@dataclass(frozen=True)
class Transform(Subdividing):
    """Cursor: `[the input's cursor at a row or group, items taken of those made from it]`."""

    @property
    def group(self) -> int | None:
        """Set where a result may depend on which rows arrive together. They then arrive in groups of at most this."""
        return None

    @abstractmethod
    def apply(self, rows: Chunk, lane: Lane) -> Made: ...

    def needs(self, columns: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """The input columns that it takes to make `columns`. None stands for all."""
        return None

    def requires(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        """The columns that every input row must have, if every output row must have `columns`."""
        return columns

    def facts_after(self, rows: Chunk, items: pa.RecordBatch, parents: NDArray[np.integer]) -> FactNumbers:
        """Return the facts of each item's columns. A stage that renames or rewrites columns must say what is left."""
        return rows.origins[parents, FACTS]

    def input_lane(self, lane: Lane, name: str = "") -> Lane:
        demand = lane.demand
        return lane.asking(
            columns=self.needs(demand.columns),
            required=self.requires(demand.required),
            measures_required=demand.measures_required and self.needs(()) is not None,
        )

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        start, taken = cursor or [None, 0]
        barren_since = None
        for rows in self._rows(self.input_lane(lane), start):
            lane.runtime.check()
            with lane.timed(self.name):
                items = self._items(rows, lane)
            del rows  # A paused lane would keep their text.
            if len(items) > taken:
                barren_since = None
                yield items.slice(taken, len(items)) if taken else items
            elif lane.seat.epochs is None:
                barren_since = self._watch(lane, barren_since, items.epoch)
            taken = 0

    def unfinished(self, lane: Lane, cursor: Cursor) -> Unfinished | None:
        start, taken = cursor or [None, 0]
        if not taken or (rows := next(self._rows(self.input_lane(lane), start), None)) is None:
            return None
        items = self._items(rows := rows if self.group else rows.slice(0, 1), lane)
        left = items.slice(min(taken, len(items)), len(items))
        return Unfinished(left.members, len(left) / (len(items) or 1), rows.at(len(rows)))

    def _rows(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        if self.group is None:
            return self.input.read(lane, cursor)
        batcher, group = self.input.open(lane, cursor), self.group
        most_bytes = math.inf if self.is_built else lane.order.group_bytes
        return iter(lambda: batcher.take(Measure(batcher, group, most_bytes, lane.sizes).fill()), None)

    def _items(self, rows: Chunk, lane: Lane) -> Chunk:
        with lane.runtime.blaming(rows, f".{self.name}"):
            data, parents, spans = self.apply(rows, lane)
        if lane.runtime.tracer and not self.is_built:
            lane.count_by_source(f"into.{id(self)}", rows.sources)
            lane.count_by_source(f"out_of.{id(self)}", rows.sources[parents])
        siblings = np.arange(len(parents)) - parents.searchsorted(parents)
        origins = rows.origins[parents]
        origins[:, KEY] = draws(~origins[:, KEY], siblings)  # Inverted, to stay clear of a task's draws from the key.
        if origins[:, FACTS].any():
            origins[:, FACTS] = self.facts_after(rows, data, parents)
        if spans is not None and lane.runtime.marks_places:
            origins[:, START:] = spans * (origins[:, [STOP]] > 0)
        anchors = parents if self.group is None else np.zeros_like(parents)
        return Chunk(data, origins, partial(_cursor, rows.at, len(rows), anchors), rows.epoch)

    def _watch(self, lane: Lane, since: tuple[int, bool] | None, epoch: int) -> tuple[int, bool]:
        """Track a stretch with no output, and refuse to go on once it has covered every row.

        The stretch counts from its first change of epoch, because one shuffle window may span many epochs.
        """
        if since is None or (not since[1] and epoch != since[0]):
            return epoch, since is not None
        if epoch > max([since[0], *(past.until for past in lane.seat.pasts.values())]) + 2 * lane.seat.count:
            names = ", ".join(f"'{lane.runtime.label(subpath(lane.path, path))}'" for path in sources_of(self))
            dropped = counts_under("dropped.", +lane.counts)
            raise LazyDataError(
                f"nothing is left of source {names} after .{self.name} (dropped so far: {dropped}); "
                "loosen that step, or check that the column holds what it expects"
            )
        return since


def _cursor(rows_at: CursorAt, row_count: int, anchors: NDArray[np.integer], index: int) -> Cursor:
    if index == len(anchors):
        return [rows_at(row_count), 0]
    anchor = int(anchors[index])
    return [rows_at(anchor), index - int(anchors.searchsorted(anchor))]


def kept(rows: Chunk, keep: NDArray[np.bool_], lane: Lane, reason: str) -> Made:
    parents = np.flatnonzero(keep)
    lane.counts[f"dropped.{reason}"] += len(rows) - len(parents)
    return Made(rows.data if len(parents) == len(rows) else rows.data.take(parents), parents)


def require_columns(rows: Chunk, columns: tuple[str, ...]) -> None:
    present = rows.data.schema.names
    for column in columns:
        if column not in present:
            raise RowError(
                f"there is no column '{column}', only {present}; "
                f"rename one with .rename_columns({{'its name': '{column}'}}), or with columns= in a recipe"
            )
