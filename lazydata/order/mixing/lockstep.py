"""The mix of orders 1 and 2, which stored runs go on with.

All lanes begin alike, and an item is due within one unit (an item or a token) of its start. The schedule is one of
times, not of amounts given, and the cursor holds only the branches' places.
"""

import math
from collections.abc import Sequence

import numpy as np

from lazydata.base.buffers import Offsets
from lazydata.base.rng import fractions
from lazydata.order.chunk import Cursor, CursorAt
from lazydata.order.mixing.branch import Branch, Input, Times
from lazydata.order.mixing.mixer import Mixer
from lazydata.order.mixing.pace import Pace

_USUAL_TOKENS = 256  # What an item is taken to weigh when a step is measured in tokens.


class _PacedBranch(Branch):
    def __init__(self, given: Input, place: Cursor, pace: Pace) -> None:
        super().__init__(given, place)
        self.pace = pace

    def amount_before(self, time: float) -> int:
        amount = int(self.pace.amount(time))
        return amount + bool(self.time_of(amount) < time)

    def time_of(self, amount: int) -> float:
        """Return when the item is due that begins at `amount`."""
        return self._times_of(np.array([amount])).item()

    def _next_time(self, count: int) -> float:
        return self.time_of(self.amount)

    def _amount_at(self, time: float) -> float:
        return self.pace.amount(time)

    def _times(self, sizes: Offsets) -> Times:
        return self._times_of(self.amount + np.cumsum(sizes) - sizes)

    def _times_of(self, amounts: Offsets) -> Times:
        return self.pace.times(amounts + fractions(self._key, amounts))

    def _opening(self, size: int) -> tuple[int, float]:
        return 0, 0


class LockstepMixer(Mixer):
    _branches: list[_PacedBranch]  # type: ignore[assignment]

    def time(self) -> float:
        begun = [] if self._scale.sizes_of else [branch for branch in self._branches if branch.amount]
        last_times = [branch.pace.times(np.array([branch.amount - 1])).item() for branch in begun]
        return max([sum(branch.amount for branch in self._branches), *filter(math.isfinite, last_times)])

    def cursor_at(self, time: float, inputs: Sequence[Cursor]) -> Cursor:
        return [[branch.amount_before(time), cursor] for branch, cursor in zip(self._branches, inputs, strict=True)]

    def _branch(self, number: int, given: Input, place: Cursor) -> Branch:
        starts = [start / self._seat.count for start in self._schedule]
        pace = Pace(starts, [weights[number] for weights in self._schedule.values()])
        return _PacedBranch(given, place, pace)

    def _enter_phase(self) -> None:
        self._phase, self._phase_end = 0, math.inf

    def _choose_leader(self, count: int) -> None:
        pass

    def _horizon(self, live: dict[int, Branch], step: int) -> float:
        now = min(branch.due(1) for branch in live.values())
        paces = [self._branches[number].pace for number in live]
        speed = sum(pace.weight(now) for pace in paces) or 1
        amount = step * _USUAL_TOKENS if self._scale.sizes_of else step
        return min(now + amount / speed, paces[0].next_change(now))

    def _count_given(self, places: CursorAt, sizes: Offsets) -> CursorAt:
        return places
