"""The stage that reads a lane's share of a source, epoch after epoch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from lazydata.base.errors import BadData, LazyDataError
from lazydata.base.rows import Reader, Source
from lazydata.order.carryover.reading import as_dealt, read_past, split_deals
from lazydata.order.carryover.remainder import Remainder, place_of
from lazydata.order.carryover.spans import with_places
from lazydata.order.checks import split_check, verify
from lazydata.order.chunk import PIECE, Chunk, Cursor, is_count
from lazydata.order.deal.covered import Coverage
from lazydata.order.deal.past import Past
from lazydata.order.deal.pieces import begins_row
from lazydata.order.in_memory import dealt_rows, held_rows, may_share_rows, whole_source
from lazydata.order.lane import Lane
from lazydata.order.last_row import checked_rows
from lazydata.order.stage import Progress, Settings, Stage, subpath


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
        remainder, siblings = Remainder.at(cursor), 1.0
        epoch, *place = remainder.front
        is_past_end = bool(remainder.rows) and not any(place)
        epoch -= is_past_end
        dealt, reader, splits = lane, lane.runtime.reader(lane.path, lane.demand.columns), []
        if epoch < (past := lane.seat.pasts.get(lane.path, Past())).until:
            if (segment := past.segment_at(epoch, place[0])).first_pool:
                return epoch + 1
            dealt, reader = as_dealt(lane, past, segment)
            splits, siblings = split_deals(lane, past, segment, epoch), lane.seat.count / dealt.seat.count
        if held := held_rows(dealt, reader, epoch):
            rows: float = len(held.hand(dealt, dealt.deal_options(epoch))[0])
            share = min(place[2] / (rows or 1), 1)
        else:
            deal = splits[-1] if splits else lane.order.deal(reader, dealt.deal_options(epoch))
            coverage = Coverage(reader, rows_per_byte)
            share, rows = coverage.share_before(deal, place, epoch), len(remainder.rows) and coverage.epoch_rows(deal)
        to_come = remainder.size_from(place_of(cursor)) * siblings / rows if rows else 0
        return max(epoch + (1 if is_past_end else share) - to_come, 0.0)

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


def _opened(lane: Lane) -> tuple[Lane, Reader]:
    """Return the lane with the columns that are to be read from its source, and a reader of those."""
    if lane.path in (replaced := lane.runtime.replaced_columns):
        lane = lane.asking(columns=replaced[lane.path], measures_required=lane.demand.measured is not None)
    return lane, lane.runtime.reader(lane.path, lane.demand.columns)


def sources_of(stage: Stage) -> dict[str, Source]:
    """Return the sources of a plan by their paths through its mixes."""
    return {path: leaf.source for path, leaf in stage.walk() if isinstance(leaf, Read)}


def has_several_sources(stage: Stage) -> bool:
    return len(sources_of(stage)) > 1


def source_numbers(stage: Stage, lane: Lane) -> list[int]:
    """Return the numbers by which items' origins name the sources of a stage."""
    return [lane.runtime.numbers[subpath(lane.path, path)] for path in sources_of(stage)]


def source_cursors(stage: Stage, lane: Lane, cursor: Cursor) -> Iterator[tuple[Read, Lane, Cursor]]:
    """Yield the stage of each source, the lane as that sees it, and its cursor within a well-formed `cursor`."""
    if isinstance(stage, Read):
        yield stage, lane, split_check(cursor)[0] or [0, 0, 0, 0]
    for name, inner in stage.input_cursors(cursor).items():
        yield from source_cursors(stage.inputs()[name], stage.input_lane(lane, name), inner)
