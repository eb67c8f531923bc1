"""The stage that makes a stream of the first items of another."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

import numpy as np

from lazydata.base.errors import LazyDataError
from lazydata.base.rng import derive, draws
from lazydata.order.checks import split_check, verify
from lazydata.order.chunk import EPOCH, KEY, Chunk, Cursor, CursorAt, is_count
from lazydata.order.deal.pieces import has_long_rows
from lazydata.order.in_memory import HeldRows, hold, memory_for
from lazydata.order.lane import Lane
from lazydata.order.long_rows import FEW_ROWS, GROUP_BYTES
from lazydata.order.stage import Progress, Stage, fits
from lazydata.order.stages.shuffle import Shuffle

_KEY = derive(0, None, 0)  # That of a job with the default seed, so that these are the items that `head` shows.


@dataclass(frozen=True)
class Take(Stage):
    """The first `count` items of one lane that has all the data, whatever the run's seed and lanes.

    Lanes take turns at them, so each reads them all, unless they fit in memory and are shuffled or long.
    Cursor: `[the input's cursor, epoch, items passed]`.
    """

    input: Stage
    count: int

    name = "take"

    def input_lane(self, lane: Lane, name: str = "") -> Lane:
        whole = lane.seated(index=0, count=1, key=_KEY, epochs=1, pasts={}).asking(
            window=0, share=1.0, piece_bytes=0, row_steps=()
        )
        # The columns that are read decide where a shuffle's windows end.
        is_shuffled = any(isinstance(stage, Shuffle) for _, stage in self.input.walk())
        return whole.asking(columns=None, required=(), measures_required=False) if is_shuffled else whole

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        (start, epoch, passed), check = split_check(cursor or [None, 0, 0])
        held = lane.runtime.computed.load((id(self), lane.path), partial(self._held, lane))
        if check:
            verify(check, held.check if held else None, lane, self.name)
        last_found = epoch
        while lane.seat.epochs is None or epoch < lane.seat.epochs:
            lane.runtime.check()
            if held:
                chunks = held.read(lane, lane.deal_options(epoch), passed)
                chunks = (replace(chunk, at=partial(_held_cursor, chunk.at)) for chunk in chunks)
            else:
                chunks = self._share(lane, start, epoch, passed)
            for chunk in chunks:
                last_found = epoch
                yield chunk
            if epoch - last_found > 2 * lane.seat.count:
                raise LazyDataError("there is nothing before .take; check the files, the split and any filter")
            start, epoch, passed = None, epoch + 1, 0

    def _firsts(self, lane: Lane, start: Cursor, passed: int) -> Iterator[Chunk]:
        chunks = self.input.read(self.input_lane(lane), start)
        while passed < self.count and (chunk := next(chunks, None)) is not None:
            yield chunk.slice(0, min(len(chunk), self.count - passed))
            passed += len(chunk)

    def _held(self, lane: Lane) -> HeldRows | None:
        if not lane.demand.window:
            are_few = lane.demand.piece_bytes and self.count < FEW_ROWS * lane.seat.count
            held = hold(lane, self._firsts(lane, None, 0), GROUP_BYTES) if are_few else None
            return held if held and has_long_rows(held.sizes, lane.demand.piece_bytes) else None
        if (held := hold(lane, self._firsts(lane, None, 0), memory_for(lane))) is None:
            lane.runtime.warn(
                "take",
                f".take({self.count}) gives nothing or too much to hold in memory, so only the window mixes it; "
                "choose a share of the rows with .holdout, or fewer files",
            )
        return held

    def _share(self, lane: Lane, start: Cursor, epoch: int, passed: int) -> Iterator[Chunk]:
        for chunk in self._firsts(lane, start, passed):
            picks = np.arange((lane.seat.index + epoch - passed) % lane.seat.count, len(chunk), lane.seat.count)
            origins = chunk.origins[picks]
            origins[:, KEY], origins[:, EPOCH] = draws(derive(lane.seat.key, epoch), passed + picks), epoch
            if len(picks):
                at = partial(_cursor, chunk.at, picks, epoch, passed)
                yield Chunk(chunk.data.take(picks), origins, at, epoch)
            passed += len(chunk)

    def own_epochs(self, cursor: Cursor) -> list[float]:
        start, epoch, passed = split_check(cursor or [None, 0, 0])[0]
        is_held = start is None  # Then `passed` counts only the lane's own items.
        return [epoch, passed / self.count] if is_held else [epoch + passed / self.count, 0]

    def accepts(self, cursor: Cursor) -> bool:
        return len(cursor) == 3 and fits(self.input, cursor[0]) and all(map(is_count, cursor[1:]))

    def unfinished(self, lane: Lane, cursor: Cursor) -> NoReturn:
        raise LazyDataError("a stream with .take cannot be changed; resume it as it was, or start a new run")

    def cursor_after_change(self, lane: Lane, inputs: dict[str, Cursor], progress: Progress) -> Cursor:
        """Only a source that the change adds can have this stage."""
        return None

    def inputs(self) -> dict[str, Stage]:
        return {"": self.input}


def _held_cursor(at: CursorAt, index: int) -> Cursor:
    epoch, _, _, *taken_and_check = at(index)
    return [None, epoch, *taken_and_check]


def _cursor(at: CursorAt, places: np.ndarray, epoch: int, passed: int, index: int) -> Cursor:
    place = int(places[index - 1]) + 1 if index else int(places[0])  # The same wherever chunks end.
    return [at(place), epoch, passed + place]
