"""The global order of batches: slot `i` holds the next batch of lane `i mod lanes`, and consumers share the slots."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lazydata.order.carryover.history import History
from lazydata.order.chunk import Chunk, Cursor, CursorAt
from lazydata.order.cutter import BatchCutter
from lazydata.order.lane import Lane
from lazydata.order.stage import Stage

_MOST_STARTED_EARLY = 16  # Each may start the next from deep inside its own reading.


class Consumer(NamedTuple):
    """A rank, or one worker of a rank. It takes the slots equal to `number` modulo `total`."""

    number: int
    total: int

    @property
    def name(self) -> str:
        return f"{self.number}/{self.total}"

    def lanes(self, lane_count: int) -> range:
        stride = math.gcd(lane_count, self.total)
        return range(self.number % stride, lane_count, stride)

    def first_slot(self, start: int) -> int:
        return start + (self.number - start) % self.total


ALONE = Consumer(0, 1)


def repeated_work(lanes: int, consumers: int) -> str | None:
    """Return a warning if consumers must build the batches of others in order to pass over them."""
    if lanes % consumers == 0:
        return None
    return (
        f"{consumers} processes (ranks x workers) share {lanes} lanes, so the work is repeated "
        f"{consumers // math.gcd(lanes, consumers)} times; use a number of lanes that is a multiple of {consumers}"
    )


@dataclass
class LanePosition:
    """A lane stands `taken` items into the batch of `slot`. Its cursor is worked out only when someone asks."""

    slot: int
    taken: int
    _cursor: Callable[[], Cursor] | str

    @classmethod
    def of(cls, slot: int, taken: int, cursor: Cursor) -> "LanePosition":
        return cls(slot, taken, json.dumps(cursor))

    def cursor(self) -> Cursor:
        return json.loads(self.cursor_json())

    def cursor_json(self) -> str:
        if not isinstance(self._cursor, str):
            self._cursor = json.dumps(self._cursor())
        return self._cursor

    def __reduce__(self) -> tuple[Any, ...]:
        return LanePosition.of, (self.slot, self.taken, self.cursor())


@dataclass
class Position:
    """A position says how far a consumer has got. Any consumer can go on from that of `ALONE`, the whole job."""

    places: list[LanePosition]
    order: int
    """The order version stays the same for a whole run."""
    epoch: int = 0
    """This is the epoch that `set_epoch` names."""
    slot: int = 0
    """The consumer has passed all of its slots below this one. It moves in whole rounds of all consumers."""
    consumer: Consumer = ALONE
    step: int = 0
    """This counts the batches delivered since the consumer took over."""
    ended: bool = False
    repeats: dict[str, int] = field(default_factory=dict)
    """This counts the batches that `tail="repeat"` has added, by the name of the consumer."""
    owed: int | None = None
    """The consumer still has to add this many repeated batches. It is None until they have been counted."""
    history: History | None = None
    """A run has a history only once it has been changed."""
    pass_slot: int = 0
    """The present pass of `steps` batches began at this slot."""

    @classmethod
    def start(cls, lanes: int, order: int, epoch: int = 0) -> "Position":
        return cls([LanePosition.of(lane, 0, None) for lane in range(lanes)], order, epoch)

    def restarted(self, epoch: int) -> "Position":
        """Return the start of `epoch`, with the same lanes, order version and list of changes."""
        start = Position.start(len(self.places), self.order, epoch)
        return replace(start, history=self.history and History(self.history.changes))

    def of_consumer(self, consumer: Consumer) -> "Position":
        """Return an independent copy for `consumer`."""
        copy = replace(self, places=list(self.places), repeats=dict(self.repeats))
        return copy if consumer == self.consumer else replace(copy, consumer=consumer, step=0, owed=None)

    def of_worker(self, worker: int, workers: int) -> "Position":
        """Return a copy for one of the workers that take turns at this rank's slots. Worker 0 takes the next."""
        consumers = self.consumer.total * workers
        first_slot = self.consumer.first_slot(self.slot) + worker * self.consumer.total
        consumer = Consumer(first_slot % consumers, consumers)
        owed = None if self.owed is None else len(range(worker, self.owed, workers))
        return replace(self.of_consumer(consumer), step=self.step, owed=owed)

    def has_taken(self, steps: int, ranks: int) -> bool:
        """Return whether the consumer has had its share of the present pass of `steps` batches for each rank."""
        # After a resume on more ranks, the slots so far may not be a multiple of their number. All still get as many.
        odd_slots = (self.slot - self.pass_slot) % ranks
        return self.consumer.first_slot(self.slot) >= self.pass_slot + steps * ranks + odd_slots

    def slots(self, lanes: set[int]) -> Iterator[int]:
        """Yield the consumer's coming slots in `lanes`, from which the caller removes lanes as they run dry."""
        slot = self.consumer.first_slot(self.slot)
        floors = [place.slot for place in self.places]
        while lanes:
            lane = slot % len(floors)
            if lane in lanes and slot >= floors[lane]:
                yield slot
            slot += self.consumer.total

    def deliver(self, slot: int, at: CursorAt, size: int, start: int, stop: int) -> None:
        """Move past items `start:stop` of the `size` that were read for `slot`."""
        lane = slot % len(self.places)
        self.slot = slot - (slot - self.slot) % self.consumer.total
        if stop < size:
            self.places[lane] = LanePosition(slot, self.places[lane].taken + stop - start, lambda: at(stop))
        else:
            self.places[lane] = LanePosition(slot + len(self.places), 0, lambda: at(stop))
            self.slot += self.consumer.total
            self.step += 1

    def repeat(self) -> None:
        """Move past one batch added by `tail="repeat"`."""
        self.repeats[self.consumer.name] = self.repeats.get(self.consumer.name, 0) + 1
        self.step += 1
        if self.owed:
            self.owed -= 1


class SlotBatcher:
    """Assigns the batches of one lane to its slots."""

    def __init__(self, plan: Stage, lane: Lane, position: Position, batch_size: int) -> None:
        place = position.places[lane.seat.index]
        self.cutter = BatchCutter(plan, lane, place.cursor(), batch_size, place.taken)
        self._lane, self._next_slot = lane, place.slot

    def start(self) -> None:
        self.cutter.start()

    def batch(self, slot: int) -> Chunk | None:
        """Return the batch of `slot`, passing over those of other consumers before it, or None if the lane is dry."""
        lane, cutter = self._lane, self.cutter
        while (chunk := cutter.cut()) is not None:
            self._next_slot += lane.seat.count
            is_wanted = self._next_slot > slot
            if lane.runtime.drop_last and len(chunk) < cutter.room:
                # Only the consumer whose batch this is counts the loss.
                lane.counts["dropped.short_batch_items"] += len(chunk) if is_wanted else 0
                return None
            if is_wanted:
                return chunk
        return None


def slot_items(
    plan: Stage, lanes: Sequence[Lane], position: Position, batch_size: int
) -> Iterator[tuple[int, Lane, int, Chunk | None]]:
    """Yield the consumer's coming slots in `lanes`: the slot, its lane, the items asked for and those that came.

    None comes once for each lane, at the slot where it runs dry.
    """
    unstarted = [lane.seat.index for lane in lanes[:_MOST_STARTED_EARLY]]

    def start_others() -> None:
        while unstarted:
            _, batcher = batchers[unstarted.pop()]
            batcher.start()

    lanes = [replace(lane, start_others=start_others) for lane in lanes]
    batchers = {lane.seat.index: (lane, SlotBatcher(plan, lane, position, batch_size)) for lane in lanes}
    live = set(batchers)
    try:
        for slot in position.slots(live):
            lane, batcher = batchers[slot % len(position.places)]
            if lane.seat.index in unstarted:
                unstarted.remove(lane.seat.index)
            if (items := batcher.batch(slot)) is None:
                live.remove(lane.seat.index)
            yield slot, lane, batcher.cutter.room, items
    finally:
        batchers.clear()  # They refer to themselves through `start_others`, which would keep their windows in memory.
