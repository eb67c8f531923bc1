"""The base of the stages that turn each row, or each fixed group of rows, into any number of items."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError, RowError
from lazydata.base.rng import draws
from lazydata.base.values.column_facts import FactNumbers
from lazydata.order.batcher import Measure
from lazydata.order.carryover.front import PartWay
from lazydata.order.checks import check_of_items, check_of_numbers, split_check, verify
from lazydata.order.chunk import FACTS, HALF_USED, KEY, PIECE, START, STOP, Chunk, Cursor, CursorAt
from lazydata.order.deal.pieces import begins_row, stretch
from lazydata.order.lane import Lane, counts_under
from lazydata.order.stage import Stage, Subdividing, Unfinished, subpath
from lazydata.order.stages.read import source_numbers, sources_of


class Made(NamedTuple):
    """Items, and in ascending order the index of the input row that each came from."""

    data: pa.RecordBatch
    parents: NDArray[np.integer]
    spans: NDArray[np.int64] | None = None
    """For each item that is not all of its row, where it starts and stops there, counted in the row's instances or
    tokens: an array of shape (items, 2). Both are 0 for an item whose row is not known for sure."""
    whole_lengths: NDArray[np.integer] | None = None
    """For an item that is only the rest of a document, the tokens of the whole document. Otherwise 0."""


@dataclass(frozen=True)
class Transform(Subdividing):
    """Cursor: `[the input's cursor at a row or group, items taken of those made from it, a check of those]`."""

    is_added: bool = field(default=False, kw_only=True)
    """Whether a change added this step. It then keeps the rows' keys and sizes, so that the run's order stays."""

    @property
    def group(self) -> int | None:
        """Set where a result may depend on which rows arrive together. They then arrive in groups of at most this."""
        return None

    def group_limit(self, lane: Lane) -> tuple[float, Callable[[Chunk], NDArray[np.int64]]]:
        """Return the total size at which a group ends early, and a function that gives the size of each row."""
        return math.inf if self.is_built else lane.order.group_bytes, lambda rows: lane.sizes(rows.data)

    @abstractmethod
    def apply(self, rows: Chunk, lane: Lane) -> Made:
        """Return the items that `rows` become. Without `group`, a row's items may depend on that row alone."""

    def needs(self, columns: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """Return the input columns that it takes to make `columns`. None stands for all."""
        return None

    def requires(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        """Return the columns that every input row must have, if every output row must have `columns`."""
        return columns

    def facts_after(self, rows: Chunk, items: pa.RecordBatch, parents: NDArray[np.integer]) -> FactNumbers:
        """Return the facts of each item's columns. Override it if the stage renames or rewrites labels or ids."""
        return rows.origins[parents, FACTS]

    def input_lane(self, lane: Lane, name: str = "") -> Lane:
        demand = lane.demand
        measures_required = demand.measures_required and self.needs(()) is not None
        is_tried = demand.piece_bytes and not self.is_added
        return lane.asking(
            row_steps=(partial(self._try, lane), *demand.row_steps) if is_tried else demand.row_steps,
            columns=self.needs(demand.columns),
            required=self.requires(demand.required),
            measures_required=demand.measured is not None if self.is_added else measures_required,
        )

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        (start, taken), check = split_check(cursor or [None, 0])
        barren_since = None
        for rows in self._rows(self.input_lane(lane), start):
            lane.runtime.check()
            with lane.timed(self.name):
                items = self._items(rows, lane)
            del rows  # A paused lane would keep their text.
            if taken:
                self._verify(check, items, taken, lane)
            if len(items) > taken:
                barren_since = None
                yield items.slice(taken, len(items)) if taken else items
            elif lane.seat.epochs is None:
                barren_since = self._watch(lane, barren_since, items.epoch)
            taken = 0
        if taken:
            verify(check, None, lane, self.name)

    def unfinished(self, lane: Lane, cursor: Cursor) -> Unfinished | None:
        (start, taken), check = split_check(cursor or [None, 0])
        if not taken:
            return None
        if (rows := next(self._rows(self.input_lane(lane), start), None)) is None:
            verify(check, None, lane, self.name)
            return None
        rows = rows if self.group else rows.slice(0, 1)
        items = self._items(rows, lane)
        self._verify(check, items, taken, lane)
        left = items.slice(min(taken, len(items)), len(items))
        return Unfinished(left.members, len(left) / (len(items) or 1), rows.at(len(rows)))

    def _try(self, lane: Lane, rows: Chunk) -> Chunk:
        with lane.runtime.blaming(rows, f".{self.name}"):
            made = self.apply(rows, replace(lane, counts=Counter()))
        return replace(rows, data=made.data, origins=rows.origins[made.parents])

    def _verify(self, check: str | None, items: Chunk, taken: int, lane: Lane) -> None:
        verify(check, split_check(items.at(min(taken, len(items))))[1], lane, self.name)

    def _rows(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        """Return the input's chunks or groups. A row that lanes share comes alone, so that it is the same for each."""
        if self.group is None:
            return chain.from_iterable(map(_with_pieces_apart, self.input.read(lane, cursor)))
        batcher, (most, sizes) = self.input.open(lane, cursor), self.group_limit(lane)
        # Packing reorders its group, and would bring instances of the next epoch forward.
        sources = source_numbers(self, lane) if self.is_built and lane.order.mixes_steps else []
        measure = partial(Measure, batcher, self.group, most, sizes, sources, pieces_apart=True)
        return iter(lambda: batcher.take(measure().fill()), None)

    def _items(self, rows: Chunk, lane: Lane) -> Chunk:
        piece = rows.origins.item(0, PIECE)
        if not begins_row(piece):
            lane = replace(lane, counts=Counter())
        with lane.runtime.blaming(rows, f".{self.name}"):
            made = self.apply(rows, lane)
        if piece and (self.is_built or len(made.parents) > 1):
            # The piece ends here. Its items must not have the keys of the other pieces' items.
            made = made if self.is_built else _share_of(made, piece)
            rows = replace(rows, origins=rows.origins.copy())
            rows.origins[0, KEY] ^= np.uint64(piece)
            rows.origins[0, PIECE] = 0
        if lane.runtime.tracer and not self.is_built:
            lane.count_by_source(f"into.{id(self)}", rows.sources)
            lane.count_by_source(f"out_of.{id(self)}", rows.sources[made.parents])
        siblings = np.arange(len(made.parents)) - made.parents.searchsorted(made.parents)
        items = Chunk(made.data, self._origins(rows, made, siblings, lane), rows.at, rows.epoch)
        if self.group is not None:
            check = check_of_items([items], lane, built=self.is_built)
            at = partial(_cursor, rows.at, len(rows), len(rows), np.zeros_like(made.parents), lambda first, stop: check)
        else:  # A digest of each row's items would cost too much, so only their sizes are checked.
            sizes = lane.sizes(made.data, built=self.is_built) if siblings.any() else siblings
            at = partial(
                _cursor, rows.at, len(rows), 1, made.parents, lambda first, stop: check_of_numbers(sizes[first:stop])
            )
        return replace(items, at=at)

    def _origins(self, rows: Chunk, made: Made, siblings: NDArray[np.intp], lane: Lane) -> NDArray[np.uint64]:
        """Return the origin of each item, given its number among the items of its row."""
        origins = rows.origins[made.parents]
        if not self.is_added:
            origins[:, KEY] = draws(~origins[:, KEY], siblings)  # Inverted, to stay clear of a task's own draws.
        if origins[:, FACTS].any():
            origins[:, FACTS] = self.facts_after(rows, made.data, made.parents)
        if made.whole_lengths is not None:
            origins[:, HALF_USED] = made.whole_lengths
        if lane.runtime.marks_places and made.spans is not None:
            origins[:, START:] = made.spans * (origins[:, [STOP]] > 0)
        elif lane.runtime.marks_places:  # A row that became several items could not be given again in part.
            origins[np.isin(made.parents, made.parents[siblings > 0]), START:] = 0
        return origins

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


def _with_pieces_apart(rows: Chunk) -> list[Chunk]:
    if not len(pieces := np.flatnonzero(rows.origins[:, PIECE])):
        return [rows]
    edges = np.unique([0, *pieces, *(pieces + 1), len(rows)]).tolist()
    return [rows.slice(start, stop) for start, stop in pairwise(edges)]


def _share_of(made: Made, piece: int) -> Made:
    """Return a piece's share of the rows that a step has made of its row."""
    start, stop = stretch(piece, len(made.parents))
    return Made(made.data[start:stop], made.parents[start:stop], None if made.spans is None else made.spans[start:stop])


def is_added(stage: Stage) -> bool:
    return isinstance(stage, Transform) and stage.is_added


def with_added(stage: Stage, value: bool) -> Stage:
    """Return the stage with this `is_added`. One that has it, or is no step on rows, comes back as it is."""
    if not isinstance(stage, Transform) or stage.is_built or stage.is_added == value:
        return stage
    return replace(stage, is_added=value)


def _cursor(
    rows_at: CursorAt,
    row_count: int,
    group_rows: int,
    anchors: NDArray[np.integer],
    check_of: Callable[[int, int], str],
    index: int,
) -> Cursor:
    """Return the cursor before item `index`.

    `anchors` has the row at which each item's row or group begins. `check_of` gives the check of a range of the items.
    """
    if index == len(anchors):
        return [rows_at(row_count), 0]
    anchor = int(anchors[index])
    if (first := int(anchors.searchsorted(anchor))) == index:
        return [rows_at(anchor), 0]
    stop, after = int(anchors.searchsorted(anchor, "right")), partial(rows_at, anchor + group_rows)
    return PartWay([rows_at(anchor), index - first, check_of(first, stop)], after, (index - first) / (stop - first))


def kept(rows: Chunk, keep: NDArray[np.bool_], lane: Lane, reason: str) -> Made:
    """Return the rows for which `keep` is true, and count the others as dropped for `reason`."""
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
