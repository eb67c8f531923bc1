"""A mix at work in one lane: its branches' items in the order in which they are due, phase by phase."""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets
from lazydata.base.rng import derive, fractions
from lazydata.order.chunk import PHASE, Chunk, Cursor, CursorAt
from lazydata.order.lane import Seat
from lazydata.order.mixing.branch import Branch, Input, Scale
from lazydata.order.mixing.pace import Pace

Schedule = dict[int, tuple[float, ...]]
"""One weight for each branch, from an amount of all lanes together on. It begins at 0, and no phase sums to over 1."""


@dataclass
class Drawn:
    """The next items of a mix, as a chunk from each of some branches."""

    chunks: list[Chunk]
    order: NDArray[np.intp]
    """The items' places among those of `chunks` end to end."""
    phases: NDArray[np.uint64] | int
    """The items' PHASE. It changes with that of any branch, and modulo the number of phases it is the mix's own."""
    at: CursorAt
    epoch: int


class Mixer:
    """Its cursor is the place of each branch, and then the amount given. That amount decides the phase.

    With each phase of the schedule, all branches begin afresh.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        cursor: Cursor,
        schedule: Schedule,
        seat: Seat,
        scale: Scale,
        *,
        ends_with_first: bool,
        groups: Collection[int],
    ) -> None:
        """`groups` are the numbers of the branches that are mixes of like tasks. Each has a schedule of its own."""
        self._groups = groups
        self._schedule, self._seat, self._scale, self._ends_with_first = schedule, seat, scale, ends_with_first
        places = cursor or [[0, None]] * len(inputs)
        self._branches = [self._branch(number, given, places[number]) for number, given in enumerate(inputs)]
        self._given: int = sum(places[len(inputs) :])
        # What all lanes give together. It is less than the time where the mix is one of several that take turns.
        self._pace = Pace(list(schedule), [math.fsum(weights) for weights in schedule.values()])
        self._phase_starts = self._lane_amounts()
        self._has_ended = False
        self._enter_phase()

    def draw(self, step: int) -> Drawn | None:
        """Take about `step` items, or return None at the end of the mix."""
        while live := self._live(1):
            horizon = self._horizon(live, step)
            coming = {number: branch.coming(horizon) for number, branch in live.items() if branch.due(1) < horizon}
            times = np.concatenate([items.times for items in coming.values()])
            order = np.argsort(times, kind="stable")
            end = min(items.missing for items in coming.values()) if self._ends_with_first else math.inf
            order = order[: times[order].searchsorted(end)]
            sizes = np.concatenate([items.sizes for items in coming.values()])[order]
            count = int(np.cumsum(sizes).searchsorted(self._phase_end - self._given)) + 1
            if count > len(order):  # The phase goes on, so the missing items were really due.
                self._has_ended = end < math.inf
                for number, items in coming.items():
                    live[number].is_dry = items.missing < math.inf
            if len(order):
                picks = np.repeat(list(coming), [len(items.times) for items in coming.values()])[order[:count]]
                return self._take(picks, min(branch.epoch for branch in live.values()))
        return None

    def first_due(self, count: int) -> int | None:
        """Return the number of the branch that gives the next batch of `count`, or None at the end of the mix."""
        while live := self._live(count):
            number = min(live, key=lambda number: live[number].due(count))
            batch = live[number].batcher.peek(count)
            if batch and not (number in self._groups and self._is_early(batch[-1])):
                return number
            live[number].is_dry, self._has_ended = True, self._ends_with_first and not batch
        return None

    def peek_batch(self, count: int) -> list[Chunk]:
        """Return the items that `take_batch` will give, without taking them."""
        number = self.first_due(count)
        return [] if number is None else self._branches[number].batcher.peek(count)

    def take_batch(self, count: int, *, marks_phase: bool = False) -> Chunk | None:
        """Take up to `count` items, all from the branch that is due first."""
        if (number := self.first_due(count)) is None:
            return None
        picks = np.full(sum(map(len, self._branches[number].batcher.peek(count))), number)
        drawn = self._take(picks, 0, batch_size=count)
        batch = replace(drawn.chunks[0], at=drawn.at)
        if marks_phase:
            batch = replace(batch, origins=batch.origins.copy())
            batch.origins[:, PHASE] = drawn.phases
        return batch

    def time(self) -> float:
        """Return how far the lane is into the schedule. That is the amount given, or more if a phase ran dry."""
        return self._given / self._scale.unit

    def cursor_at(self, time: float, inputs: Sequence[Cursor]) -> Cursor:
        """Return a cursor at `time` in the schedule, at which no branch has any catching up to do."""
        amount = self._pace.amount(time * self._seat.count) / self._seat.count
        return [*([0, cursor] for cursor in inputs), round(amount) * self._scale.unit]

    def _is_early(self, items: Chunk) -> bool:
        """Return whether a group has made the last of `items` under weights that have not begun here."""
        return items.origins.item(-1, PHASE) % len(self._schedule) > self._phase

    def _branch(self, number: int, given: Input, place: Cursor) -> Branch:
        return Branch(given, place)

    def _lane_amounts(self) -> list[int]:
        """Return the amount that this lane has given when each phase begins.

        A group whose weights end at 0 keeps its last ones instead, so that it can fill the batch that is taken last.
        """
        last = max(start for start, weights in self._schedule.items() if any(weights))
        lanes, later_lanes = self._seat.count, self._seat.count - 1 - self._seat.index
        totals = (round(self._pace.amount(start)) for start in self._schedule if start <= last)
        return [(total + later_lanes) // lanes * self._scale.unit for total in totals]

    def _enter_phase(self) -> None:
        self._phase = bisect_right(self._phase_starts, self._given) - 1
        self._phase_end = [*self._phase_starts, math.inf][self._phase + 1]
        for branch, weight in zip(self._branches, list(self._schedule.values())[self._phase], strict=True):
            branch.weigh(weight, self._phase)

    def _begin_next_phase(self) -> None:
        self._given = max(self._given, int(self._phase_end))
        for branch in self._branches:
            branch.amount = 0
            branch.is_dry = False
        self._enter_phase()

    def _live(self, count: int) -> dict[int, Branch]:
        """Return the branches that have something due, by their numbers. If none has, the next phase begins."""
        while not self._has_ended:
            if not any(branch.amount for branch in self._branches):
                self._choose_leader(count)
            live = {number: branch for number, branch in enumerate(self._branches) if branch.due(count) < math.inf}
            if live or self._phase_end == math.inf:
                return live
            self._begin_next_phase()
        return {}

    def _choose_leader(self, count: int) -> None:
        """Draw the branch that gives the first item of the phase, by how many items each gives."""
        rates = [*accumulate(branch.weight and branch.weight / branch.next_size(count) for branch in self._branches)]
        key = derive(self._seat.key, "leader", self._seat.index)
        leader = bisect_right(rates, fractions(key, self._phase).item() * rates[-1])
        for number, branch in enumerate(self._branches):
            branch.leads = number == leader

    def _horizon(self, live: dict[int, Branch], step: int) -> float:
        """Return a time before which about `step` items are due, and at least one."""
        now = min(branch.due(1) for branch in live.values())
        return max(now, 0) + step / sum(branch.weight / branch.next_size(1) for branch in live.values())

    def _take(self, picks: NDArray[np.int64], epoch: int, *, batch_size: int = 0) -> Drawn:
        """Take one item from the branch that each of `picks` names. With `batch_size`, they are one branch's batch."""
        before, latest_phases = [branch.place() for branch in self._branches], [b.phase for b in self._branches]
        counts = np.bincount(picks)
        numbers = np.flatnonzero(counts).tolist()
        taken = {n: self._branches[n].take(batch_size or counts.item(n), together=batch_size > 0) for n in numbers}
        chunks = [items.chunk for items in taken.values()]
        order = np.empty(len(picks), np.intp)
        order[np.argsort(picks, kind="stable")] = np.arange(len(picks))

        phases: NDArray[np.uint64] | int = sum(latest_phases)
        found = [
            (chunk.origins[:, PHASE], np.uint64(latest_phases[n])) for n, chunk in zip(numbers, chunks, strict=True)
        ]
        if any((item_phases != latest).any() for item_phases, latest in found):  # A branch has a schedule of its own.
            rises = [np.diff(item_phases, prepend=latest) for item_phases, latest in found]
            phases = np.uint64(phases) + np.cumsum(np.concatenate(rises)[order])
        phases = phases * len(self._schedule) + self._phase

        places = partial(_places, before, {number: items.place_after for number, items in taken.items()}, picks)
        sizes = np.concatenate([items.sizes for items in taken.values()])[order]
        return Drawn(chunks, order, phases, self._count_given(places, sizes), epoch)

    def _count_given(self, places: CursorAt, sizes: Offsets) -> CursorAt:
        """Add items of these `sizes` to the amount given. Return their cursors, given their branches' `places`."""
        given = self._given + np.append(0, np.cumsum(sizes))
        at = partial(_cursor, places, given, self._phase_end)
        self._given = given.item(-1)
        if self._given >= self._phase_end:
            self._begin_next_phase()
        return at


def _places(
    before: list[Callable[[], Cursor]], after: dict[int, CursorAt], picks: NDArray[np.int64], index: int
) -> Cursor:
    used = np.bincount(picks[:index], minlength=len(before)).tolist()
    return [after[number](count) if count else before[number]() for number, count in enumerate(used)]


def _cursor(places: CursorAt, given: Offsets, phase_end: float, index: int) -> Cursor:
    if given[index] < phase_end:
        return [*places(index), given.item(index)]
    return [*([0, *place[1:]] for place in places(index)), given.item(index)]
