"""When the items of one input of a running mix are due.

A branch's items lie end to end, each as long as its size. An item is due at a random point of its own stretch, divided
by the branch's weight. Each lane begins at a random place within a stretch, so that no two lanes move alike.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets
from lazydata.base.rng import draws, fractions
from lazydata.order.batcher import Batcher
from lazydata.order.chunk import PHASE, Chunk, Cursor, CursorAt

Times = NDArray[np.float64]


class Scale(NamedTuple):
    """How a mix measures its items, in whole numbers."""

    unit: int
    """The size of one item, or one token, as a schedule counts them."""
    sizes_of: Callable[[Chunk], Offsets] | None = None
    """Gives the size of each item. Without it, each is one unit, and none need be read before it is due."""

    def sizes(self, chunk: Chunk) -> Offsets:
        return self.sizes_of(chunk) if self.sizes_of else np.full(len(chunk), self.unit)


class Input(NamedTuple):
    """What a mix is given for one branch."""

    batcher: Batcher
    key: int
    scale: Callable[[], Scale]
    """Finds the branch's scale, which may mean opening its sources."""


class Coming(NamedTuple):
    """The next items of a branch that are due before some time."""

    sizes: Offsets
    times: Times
    missing: float
    """When an item was due that the branch no longer has, or else infinity."""


class Taken(NamedTuple):
    chunk: Chunk
    sizes: Offsets
    place_after: CursorAt
    """Gives the branch's place after any number of the items."""


class Branch:
    """One input of a running mix.

    Its place in the mix's cursor is `[amount, the input's cursor]`, followed by the last item's phase unless that is 0.
    The amount is where its next item begins, or 0 if it has given none under the present weights.
    """

    def __init__(self, given: Input, place: Cursor) -> None:
        self.batcher, self._find_scale = given.batcher, given.scale
        self.amount: int = place[0]
        self.phase: int = sum(place[2:])
        self.epoch = 0
        self.weight = 0.0
        self.is_dry = False
        self.leads = False
        """Whether the first item under the present weights is this branch's."""
        self._first_key = self._key = given.key
        self._due: tuple[object, float] | None = None

    @cached_property
    def _scale(self) -> Scale:
        return self._find_scale()

    def weigh(self, weight: float, phase: int) -> None:
        """Take the weight that the branch has in phase number `phase` of the schedule."""
        self.weight, self.leads, self._due = weight, False, None
        self._key = draws(self._first_key, phase).item()

    def next_size(self, count: int) -> int:
        """Return the size of the next `count` items together."""
        if self._scale.sizes_of is None:
            return count * self._scale.unit
        return sum(int(self._scale.sizes(chunk).sum()) for chunk in self.batcher.peek(count)) or self._scale.unit

    def due(self, count: int) -> float:
        """Return when the next `count` items are due, if they go together."""
        if self.is_dry:
            return math.inf
        if self._due is None or self._due[0] != (count, self.leads):
            self._due = (count, self.leads), self._next_time(count)
        return self._due[1]

    def coming(self, horizon: float) -> Coming:
        """Return the items that are due before `horizon`, reading no others unless it needs their sizes."""
        sizes = self._sizes_beyond(int(self._amount_at(horizon)) - self.amount)
        times = self._times(sizes)
        count = max(1, int(times.searchsorted(horizon)))
        present = min(count, self.batcher.fill(count))
        return Coming(sizes[:present], times[:present], times.item(present) if present < count else math.inf)

    def take(self, count: int, *, together: bool) -> Taken:
        """Return up to `count` items, which must be there."""
        chunk = self.batcher.take(count)
        assert chunk is not None
        sizes = self._scale.sizes(chunk)
        start = self.amount or self._opening(int(sizes.sum() if together else sizes[0]))[0]
        amounts, phases = np.maximum(start + np.cumsum(sizes), 1), chunk.origins[:, PHASE].copy()
        self.amount, self.phase, self.epoch, self._due = amounts.item(-1), phases.item(-1), chunk.epoch, None
        return Taken(chunk, sizes, partial(_place_after, amounts, chunk.at, phases))

    def place(self) -> Callable[[], Cursor]:
        """Return a function that gives the branch's place as it is now."""
        return partial(_place, self.amount, self.batcher.cursor, self.phase)

    def _next_time(self, count: int) -> float:
        return self._times(np.array([self.next_size(count)])).item() if self.weight else math.inf

    def _amount_at(self, time: float) -> float:
        return time * self.weight

    def _sizes_beyond(self, amount: int) -> Offsets:
        """Return the sizes of the next items, to one past `amount`. The last may stand for an item that is missing."""
        unit = self._scale.unit
        if self._scale.sizes_of is None:
            return np.full(max(amount, 0) // unit + 3, unit)
        found, wanted = [], max(amount, 0) + 2 * self.next_size(1)
        for chunk in self.batcher.upcoming():
            sizes = self._scale.sizes(chunk)
            ends = np.cumsum(sizes)
            found.append(sizes[: ends.searchsorted(wanted) + 1])
            if (wanted := wanted - ends.item(-1)) <= 0:
                break
        return np.concatenate([*found, [unit]])

    def _times(self, sizes: Offsets) -> Times:
        """Return when the next items are due, given their sizes."""
        start, first_point = (self.amount, None) if self.amount else self._opening(sizes.item(0))
        starts = start + np.cumsum(sizes) - sizes
        points = starts + fractions(self._key, starts) * sizes
        if first_point is not None:
            points[0] = first_point
        return points / self.weight

    def _opening(self, size: int) -> tuple[int, float]:
        """Return where the stretch of the first item begins, and the point at which that item is due.

        The branch is met as if the mix had run for ever, and its leader's item were due just now. Otherwise the first
        items of all lanes would favour the same branches.
        """
        passed, point = fractions(self._key ^ 1, np.arange(2)).tolist()
        start = -int(passed * size)
        if self.leads:
            return start, -1  # Before any other branch's item, even one that is due at 0.
        if point >= passed:
            return start, (point - passed) * size
        return start + size, start + size + point / passed * size  # The item of the present stretch is taken as given.


def _place(amount: int, cursor: Callable[[], Cursor], phase: int) -> Cursor:
    return [amount, cursor(), phase] if phase else [amount, cursor()]


def _place_after(amounts: Offsets, at: CursorAt, phases: NDArray[np.uint64], count: int) -> Cursor:
    return _place(amounts.item(count - 1), partial(at, count), phases.item(count - 1))
