"""The global order of batches: slot `i` holds the next batch of lane `i mod lanes`, and readers share the slots."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lazydata.order.chunk import Chunk, Cursor, CursorAt
from lazydata.order.stage import Lane, Stage


class Seat(NamedTuple):
    """A reader (a rank, or one worker of a rank) that takes the slots equal to `number` modulo `readers`."""

    number: int
    readers: int

    @property
    def name(self) -> str:
        return f"{self.number}/{self.readers}"

    def lanes(self, count: int) -> range:
        stride = math.gcd(count, self.readers)
        return range(self.number % stride, count, stride)

    def first_slot(self, start: int) -> int:
        return start + (self.number - start) % self.readers


ALONE = Seat(0, 1)


def repeated_work(lanes: int, readers: int) -> str | None:
    """A warning, if readers must build the batches of others in order to pass over them."""
    if lanes % readers == 0:
        return None
    return (
        f"{readers} readers (ranks x workers) share {lanes} lanes, so the work is repeated "
        f"{readers // math.gcd(lanes, readers)} times; use a number of lanes that is a multiple of {readers}"
    )


@dataclass
class Place:
    """A lane stands `taken` items into the batch of `slot`. Its cursor is worked out only when someone asks."""

    slot: int
    taken: int
    _cursor: Callable[[], Cursor] | str

    @classmethod
    def of(cls, slot: int, taken: int, cursor: Cursor) -> "Place":
        return cls(slot, taken, json.dumps(cursor))

    def cursor(self) -> Cursor:
        return json.loads(self.cursor_json())

    def cursor_json(self) -> str:
        if not isinstance(self._cursor, str):
            self._cursor = json.dumps(self._cursor())
        return self._cursor

    def __reduce__(self) -> tuple[Any, ...]:
        return Place.of, (self.slot, self.taken, self.cursor())


@dataclass
class Position:
    """How far a reader has got. With the seat `ALONE` it speaks for the whole job, and any reader can go on from it."""

    places: list[Place]
    slot: int = 0
    """The reader has passed all of its slots below this one. It moves in whole rounds of all readers."""
    seat: Seat = ALONE
    step: int = 0
    """Batches delivered since the reader took its seat."""
    ended: bool = False
    repeats: dict[str, int] = field(default_factory=dict)
    """Batches added by `tail="repeat"`, by seat."""
    owed: int | None = None
    """How many of those this reader still has to add, once that has been counted."""

    @classmethod
    def start(cls, lanes: int) -> "Position":
        return cls([Place.of(lane, 0, None) for lane in range(lanes)])

    def seated(self, seat: Seat) -> "Position":
        """An independent copy for the reader at `seat`."""
        copy = replace(self, places=list(self.places), repeats=dict(self.repeats))
        return copy if seat == self.seat else replace(copy, seat=seat, step=0, owed=None)

    def of_worker(self, worker: int, workers: int) -> "Position":
        """A copy for one of the workers that take turns at this rank's slots, worker 0 beginning with the next."""
        readers = self.seat.readers * workers
        seat = Seat((self.seat.first_slot(self.slot) + worker * self.seat.readers) % readers, readers)
        owed = None if self.owed is None else len(range(worker, self.owed, workers))
        return replace(self.seated(seat), step=self.step, owed=owed)

    def slots(self, lanes: set[int]) -> Iterator[int]:
        """The reader's coming slots in `lanes`. The caller removes lanes from the set as they run dry."""
        slot = self.seat.first_slot(self.slot)
        floors = [place.slot for place in self.places]
        while lanes:
            lane = slot % len(floors)
            if lane in lanes and slot >= floors[lane]:
                yield slot
            slot += self.seat.readers

    def deliver(self, slot: int, at: CursorAt, size: int, start: int, stop: int) -> None:
        """Move past items `start:stop` of the `size` that were read for `slot`."""
        lane = slot % len(self.places)
        self.slot = slot - (slot - self.slot) % self.seat.readers
        if stop < size:
            self.places[lane] = Place(slot, self.places[lane].taken + stop - start, lambda: at(stop))
        else:
            self.places[lane] = Place(slot + len(self.places), 0, lambda: at(stop))
            self.slot += self.seat.readers
            self.step += 1

    def repeat(self) -> None:
        """Move past one batch added by `tail="repeat"`."""
        self.repeats[self.seat.name] = self.repeats.get(self.seat.name, 0) + 1
        self.step += 1
        if self.owed:
            self.owed -= 1


class LaneBatches:
    """Cuts one lane into the batches of its slots."""

    def __init__(self, plan: Stage, lane: Lane, position: Position, batch_size: int) -> None:
        place = position.places[lane.index]
        self._tap, self._lanes, self._batch_size = plan.open(lane, place.cursor()), lane.count, batch_size
        self._slot, self._taken = place.slot, place.taken % batch_size
        self.room = batch_size

    def batch(self, slot: int) -> Chunk | None:
        """The batch of `slot`, passing over those of other readers before it. None once the lane is dry."""
        while True:
            self.room = self._batch_size - self._taken
            chunk = self._tap.take(self.room)
            self._slot, self._taken = self._slot + self._lanes, 0
            if chunk is None or self._slot > slot:
                return chunk


def slot_items(
    plan: Stage, lanes: Sequence[Lane], position: Position, batch_size: int
) -> Iterator[tuple[int, Lane, int, Chunk | None]]:
    """The reader's coming slots in `lanes`: the slot, its lane, the items asked for and those that came.

    None comes once for each lane, at the slot where it runs dry.
    """
    cutters = {lane.index: (lane, LaneBatches(plan, lane, position, batch_size)) for lane in lanes}
    live = set(cutters)
    for slot in position.slots(live):
        lane, cutter = cutters[slot % len(position.places)]
        if (items := cutter.batch(slot)) is None:
            live.remove(lane.index)
        yield slot, lane, cutter.room, items
