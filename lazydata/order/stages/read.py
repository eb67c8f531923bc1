"""The stage that reads a lane's share of a source, epoch after epoch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from lazydata.base.errors import BadData, LazyDataError
from lazydata.base.rows import Reader, Source
from lazydata.order.carryover.reading import as_dealt, read_past
from lazydata.order.carryover.remainder import Remainder, place_of
from lazydata.order.carryover.spans import with_places
from lazydata.order.checks import split_check, verify
from lazydata.order.chunk import PIECE, Chunk, Cursor, is_count
from lazydata.order.deal.parts import Part
from lazydata.order.deal.past import Past
from lazydata.order.deal.pieces import begins_row
from lazydata.order.in_memory import dealt_rows, held_rows, may_share_rows, whole_source
from lazydata.order.lane import Lane
from lazydata.order.last_row import checked_rows
from lazydata.order.stage import Progress, Settings, Stage, subpath

_MANY_POOLS = 64


@dataclass(frozen=True)
class Read(Stage):
    """Cursor: `[epoch, pool, round, rows taken from the round]`. A source that is held in memory is one round.

    For a while after a change, the text of a `Remainder` follows those numbers. Otherwise a check does: of all
    the rows of a held source, or else of the last row that was taken.
    """

    source: Source
    arguments: dict[str, Any] | None = field(default=None, compare=False)
    """The arguments of `ld.source`, if a state may hold them. A change reads a removed source again by these."""

    name = "data"

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        lane, reader = _opened(lane)
        cursor, check = split_check(cursor)
        (epoch, *place), past = place_of(cursor), lane.seat.pasts.get(lane.path, Past())
        if check and (held := held_rows(lane, reader, epoch)):
            verify(check, held.check, lane, "reading")
        last_found = max(epoch if cursor else -1, past.until - 1)
        while lane.seat.epochs is None or epoch < lane.seat.epochs:
            lane.runtime.check()
            if epoch < past.until:
                chunks = read_past(lane, past, epoch, place, Remainder.at(cursor))
            elif held_rows(lane, reader, epoch):
                chunks = dealt_rows(lane, reader, epoch, place)
            else:
                chunks = checked_rows(lane, reader, epoch, place, check)
            for chunk in chunks:
                lane.counts[f"rows.{lane.path}"] += int(begins_row(chunk.origins[:, PIECE]).sum())
                last_found = max(last_found, epoch)
                yield with_places(chunk) if lane.runtime.marks_places else chunk
            if epoch - last_found >= 2 * lane.seat.count:  # Any such stretch holds a whole rotation of the deal.
                raise LazyDataError(f"source '{lane.runtime.label(lane.path)}' has no rows; check its files and split")
            epoch, place = epoch + 1, [0, 0, 0]

    def may_share_rows(self, lane: Lane) -> bool:
        """Return whether the lane may be dealt pieces of rows."""
        return bool(lane.demand.piece_bytes) and may_share_rows(*_opened(lane))

    def unfinished(self, lane: Lane, cursor: Cursor) -> None:
        if split_check(cursor)[1]:
            next(self.read(lane, cursor), None)  # That verifies the check.

    def cursor_after_change(self, lane: Lane, inputs: dict[str, Cursor], progress: Progress) -> Cursor:
        return progress.source_cursor

    def fault_in_memory(self, lane: Lane) -> BadData | None:
        """Read the source if all lanes share it in memory, and return the fault that would stop them."""
        try:
            whole_source(*_opened(lane))
        except BadData as fault:
            return fault
        return None

    def epochs_covered(self, lane: Lane, cursor: Cursor, rows_per_byte: Callable[[], float]) -> float:
        """Return about how many epochs the lane has been through. `rows_per_byte` is for blocks that give no count."""
        epoch, pool, index, taken = place_of(cursor)
        reader = lane.runtime.reader(lane.path, lane.demand.columns)
        if epoch < (past := lane.seat.pasts.get(lane.path, Past())).until:
            if (segment := past.segment_at(epoch, pool)).first_pool:
                return epoch + 1
            lane, reader = as_dealt(lane, past, segment)
        if held := held_rows(lane, reader, epoch):
            return epoch + min(taken / (len(held.hand(lane, lane.deal_options(epoch))[0]) or 1), 1)
        deal = lane.order.deal(reader, lane.deal_options(epoch))
        pools, within = deal.pools(), 0.0
        if pool < len(pools) <= _MANY_POOLS and index < len(rounds := deal.rounds(pools[pool])):
            rows = [sum(_row_count(reader, part, rows_per_byte) for part in parts) for parts in rounds]
            within = (sum(rows[:index]) + min(taken, rows[index])) / (sum(rows) or 1)
        return epoch + min((pool + within) / len(pools), 1)

    def accepts(self, cursor: Cursor) -> bool:
        return len(cursor) in (4, 5) and all(map(is_count, cursor[:4])) and all(map(Remainder.is_sound, cursor[4:]))

    def describe(self) -> dict[str, Any]:
        return self.source.describe()

    @classmethod
    def from_settings(cls, settings: Settings, inputs: dict[str, Stage], model: Stage | None) -> Stage | None:
        """The model's source may have gained files since."""
        if not isinstance(model, Read) or model.describe() == settings:
            return model
        files = model.source.files_of(settings)
        return model if files is None else replace(model, source=model.source.only(files))

    def resumed(self, stored: Mapping[str, Any]) -> "Read":
        return self if (source := self.source.resumed(stored)) is self.source else replace(self, source=source)

    def as_released(self, release: int) -> "Read":
        return replace(self, source=self.source.as_released(release))

    def has_rows_of(self, stored: Settings) -> bool:
        """Return whether the source is the one with the `stored` settings, perhaps with more files."""
        return self.describe() == stored or self.source.files_of(stored) is not None

    def form_with_rows_of(self, stored: dict[str, Any], releases: Iterable[int]) -> "Read | None":
        """Return this form or that of one of `releases`: the first with the stored rows, or else with more files."""
        grown = None
        for form in chain([self], map(self.as_released, releases)):
            with suppress(LazyDataError):
                if form.describe() == stored:
                    return form
                if grown is None and form.source.files_of(stored) is not None:
                    grown = form
        return grown


def _row_count(reader: Reader, part: Part, rows_per_byte: Callable[[], float]) -> float:
    if reader.is_small(part.file):  # Such a file is not opened to be dealt, so not to be measured either.
        return part.row_count(round(reader.file_sizes[part.file] * rows_per_byte()))
    if (rows := reader.blocks(part.file)[part.block]) is None:
        rows = round(reader.extents(part.file).stored.item(part.block) * rows_per_byte())
    return part.row_count(rows)


def _opened(lane: Lane) -> tuple[Lane, Reader]:
    """Return the lane with the columns that are to be read from its source, and a reader of those."""
    if lane.path in (replaced := lane.runtime.replaced_columns):
        lane = lane.asking(columns=replaced[lane.path], measures_required=lane.demand.measured is not None)
    return lane, lane.runtime.reader(lane.path, lane.demand.columns)


def sources_of(stage: Stage) -> dict[str, Source]:
    """Return the sources of a plan by their paths through its mixes."""
    return {path: leaf.source for path, leaf in stage.walk() if isinstance(leaf, Read)}


def source_numbers(stage: Stage, lane: Lane) -> list[int]:
    """Return the numbers by which items' origins name the sources of a stage."""
    return [lane.runtime.numbers[subpath(lane.path, path)] for path in sources_of(stage)]


def source_cursors(stage: Stage, lane: Lane, cursor: Cursor) -> Iterator[tuple[Read, Lane, Cursor]]:
    """Yield the stage of each source, the lane as that sees it, and its cursor within a well-formed `cursor`."""
    if isinstance(stage, Read):
        yield stage, lane, split_check(cursor)[0] or [0, 0, 0, 0]
    for name, inner in stage.input_cursors(cursor).items():
        yield from source_cursors(stage.inputs()[name], stage.input_lane(lane, name), inner)
