"""The one place that decides where a lane's batches end, for loaders, the server and peers alike."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from lazydata.order.budget import Budget
from lazydata.order.chunk import EPOCH, Chunk, Cursor
from lazydata.order.lane import Lane
from lazydata.order.piles import PileCutter, is_piled
from lazydata.order.stage import Stage


class BatchCutter:
    """Cuts a lane's items into batches, from `cursor` on. The first batch lacks the `taken` items given before."""

    def __init__(self, plan: Stage, lane: Lane, cursor: Cursor, budget: Budget, taken: int = 0) -> None:
        self._plan, self._lane, self.budget = plan, lane, budget
        self._piles = PileCutter(plan, lane, cursor, budget) if budget.tokens or is_piled(cursor) else None
        self._batcher = self._piles.batcher if self._piles else plan.open(lane, cursor)
        self._taken = 0 if self._piles else taken % budget.items
        self.room = budget.items
        """The latest batch had room for this many items. It has fewer only at the end of the lane."""
        self.cursor: Callable[[], Cursor] = lambda: cursor
        """Gives the cursor after the latest batch. Each batch replaces it, so it can be kept for later."""

    def __iter__(self) -> Iterator[Chunk]:
        while (batch := self.cut()) is not None:
            yield batch

    @property
    def usual_items(self) -> float:
        """The mean number of items in batches such as the latest."""
        return self._piles.usual_items if self._piles else self.budget.items

    def take_on(self, budget: Budget) -> bool:
        """Go on with another budget, as for another peer, if that needs no new cutter. Return whether it does so."""
        if not (self._piles or budget.tokens):
            self.budget = budget
        return self.budget == budget

    def start(self) -> None:
        """Read as far as the lane's next item, without taking it."""
        self._batcher.fill(1)

    def next_epoch(self) -> int:
        """Return the epoch of the next item, or 0 within a pile and at the lane's end."""
        coming = [] if self._piles and self._piles.is_in_pile else self._batcher.peek(1)
        return coming[0].origins.item(0, EPOCH) if coming else 0

    def cut_in_epoch(self, room: int | None) -> Chunk | None:
        """Return the next batch of a single source, cut short after `room` items or at the end of its epoch.

        Piles already end with their epochs, and their batches stay whole.
        """
        if not self.budget.tokens and not (self._piles and self._piles.is_in_pile):
            count = min(room or self.budget.items, self.budget.items)
            if coming := self._batcher.peek(count):
                epochs = np.concatenate([chunk.origins[:, EPOCH] for chunk in coming])
                count = int((epochs > epochs[0]).argmax()) or count
            self._taken = self.budget.items - count
        return self.cut()

    def cut(self) -> Chunk | None:
        """Return the lane's next batch, or None once the lane is dry."""
        batch = self._piles.cut() if self._piles else None
        if batch is not None:
            self.room = len(batch)
        elif not self.budget.tokens:
            if self._piles:  # The pile that a run under a token budget had begun is over.
                self._piles, self._batcher = None, self._plan.open(self._lane, self._batcher.cursor())
            self.room, self._taken = self.budget.items - self._taken, 0
            batch = self._batcher.take(self.room)
        if batch is not None:
            self.cursor = partial(batch.at, len(batch))
        return batch
