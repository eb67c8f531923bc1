"""The global order of batches: slot `i` holds the next batch of lane `i mod lanes`, and consumers share the slots."""

import copy
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple

from lazydata.order.budget import Budget
from lazydata.order.carryover.front import epochs_begun, fronts
from lazydata.order.carryover.history import History
from lazydata.order.chunk import Chunk, Cursor, CursorAt
from lazydata.order.cutter import BatchCutter
from lazydata.order.lane import Lane
from lazydata.order.piles import top_stage
from lazydata.order.stage import Stage
from lazydata.order.tally import Tally
from lazydata.order.versions import ORDERS

_MOST_STARTED_EARLY = 16  # Each may start the next from deep inside its own reading.


class Consumer(NamedTuple):
    """A rank, or one worker of a rank. It takes the slots equal to `number` modulo `total`."""

    number: int
    total: int

    @property
    def name(self) -> str:
        return f"{self.number}/{self.total}"

    def keeps(self, name: str) -> bool:
        """Return whether this consumer's state holds what is noted of the present or former consumer `name`.

        Just one of all consumers does, and for a worker it is its rank.
        """
        return int(name.partition("/")[0]) % self.total == self.number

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
    _live_cursor: Cursor = field(default=None, compare=False)
    """The cursor as the stages gave it, which also tells what they hold unfinished. A stored one does not."""
    _epochs_begun: list[int] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, slot: int, taken: int, cursor: Cursor) -> "LanePosition":
        return cls(slot, taken, json.dumps(cursor))

    def cursor(self) -> Cursor:
        return json.loads(self.cursor_json())

    def cursor_json(self) -> str:
        if not isinstance(self._cursor, str):
            self._live_cursor = self._cursor()
            self._cursor = json.dumps(self._live_cursor)
        return self._cursor

    def live_cursor(self) -> Cursor:
        """Return the cursor as the stages gave it, or None if the lane has not moved since a load."""
        self.cursor_json()
        return self._live_cursor

    def epochs_begun(self, plan: Stage) -> list[int]:
        """Return how many epochs of each source the lane has begun, or nothing if it has not moved since a load."""
        if self._epochs_begun is None:
            cursor = self.live_cursor()
            self._epochs_begun = [*map(epochs_begun, fronts(top_stage(plan, cursor), cursor))] if cursor else []
        return self._epochs_begun

    def __reduce__(self) -> tuple[Any, ...]:
        return LanePosition, (self.slot, self.taken, self.cursor_json(), self._live_cursor)


ELSEWHERE = LanePosition(-1, 0, "")
"""Stands for a lane of which only other consumers know the position. Its cursor cannot be read."""


@dataclass
class Position:
    """A position says how far a consumer has got. Any consumer can go on from that of `ALONE`, the whole job."""

    places: list[LanePosition]
    """There is one for each lane. Those that are not the consumer's stay as they were, and may be `ELSEWHERE`."""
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
    earlier_epochs: Sequence[int] | None = None
    """The epochs of each source that had begun when the position was loaded. None if the run does not note those."""
    whole: Callable[[], "Position"] | None = None
    """After a change of only this consumer's lanes, it works out the position at that change in all lanes."""
    tally: Tally | None = field(default=None, compare=False)
    """The tally of the state that the position was loaded from."""

    @classmethod
    def start(cls, lanes: int, order: int, epoch: int = 0) -> "Position":
        places = [LanePosition(lane, 0, "null") for lane in range(lanes)]
        return cls(places, order, epoch, earlier_epochs=() if ORDERS[order].changes_lanes_apart else None)

    @property
    def own_lanes(self) -> range:
        return self.consumer.lanes(len(self.places))

    @property
    def is_at_start(self) -> bool:
        """Whether the consumer stands at the start of an epoch, and so knows where all other lanes begin."""
        return not self.slot and all(self.places[lane].cursor() is None for lane in self.own_lanes)

    def with_all_lanes(self) -> "Position | None":
        """Return the position at which the consumer took over, if it has not moved, and can know all other lanes."""
        if self.step:
            return None
        if ELSEWHERE not in self.places:
            return self
        if not (self.whole or self.is_at_start):
            return None
        whole = self.whole() if self.whole else self.restarted(self.epoch)
        places = [known if own == ELSEWHERE else own for own, known in zip(self.places, whole.places, strict=True)]
        return replace(self, places=places, history=whole.history if self.whole else self.history)

    def epochs_begun(self, plan: Stage) -> list[int] | None:
        """Return how many epochs of each source any lane is known to have begun, if the run notes that."""
        if self.earlier_epochs is None:
            return None
        by_lane = (self.places[lane].epochs_begun(plan) for lane in self.own_lanes)
        begun = list(map(max, zip_longest(self.earlier_epochs, *by_lane, fillvalue=0)))
        return begun or [0 for _ in fronts(plan, None)]

    def restarted(self, epoch: int) -> "Position":
        """Return the start of `epoch`, with the same lanes, order version and list of changes."""
        start = Position.start(len(self.places), self.order, epoch)
        return replace(start, history=self.history and replace(self.history, pasts={}, paused={}))

    def of_consumer(self, consumer: Consumer) -> "Position":
        """Return an independent copy for `consumer`."""
        twin = copy.copy(self)
        twin.places, twin.repeats = list(self.places), dict(self.repeats)
        return twin if consumer == self.consumer else replace(twin, consumer=consumer, step=0, owed=None)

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

    def __init__(self, plan: Stage, lane: Lane, position: Position, budget: Budget) -> None:
        place = position.places[lane.seat.index]
        self.cutter = BatchCutter(plan, lane, place.cursor(), budget, place.taken)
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
    plan: Stage, lanes: Sequence[Lane], position: Position, budget: Budget
) -> Iterator[tuple[int, Lane, BatchCutter, Chunk | None]]:
    """Yield the consumer's coming slots in `lanes`: the slot, its lane, the lane's cutter and the items.

    None comes once for each lane, at the slot where it runs dry.
    """
    unstarted = [lane.seat.index for lane in lanes[:_MOST_STARTED_EARLY]]

    def start_others() -> None:
        while unstarted:
            _, batcher = batchers[unstarted.pop()]
            batcher.start()

    lanes = [replace(lane, start_others=start_others) for lane in lanes]
    batchers = {lane.seat.index: (lane, SlotBatcher(plan, lane, position, budget)) for lane in lanes}
    live = set(batchers)
    try:
        for slot in position.slots(live):
            lane, batcher = batchers[slot % len(position.places)]
            if lane.seat.index in unstarted:
                unstarted.remove(lane.seat.index)
            if (items := batcher.batch(slot)) is None:
                live.remove(lane.seat.index)
            yield slot, lane, batcher.cutter, items
    finally:
        batchers.clear()  # They refer to themselves through `start_others`, which would keep their windows in memory.
