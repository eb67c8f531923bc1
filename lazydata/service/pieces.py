"""A lane's batches for a peer. One that would reach into the next epoch ends there, for another lane to complete."""

import json
from typing import NamedTuple

from lazydata.order.budget import Budget
from lazydata.order.checks import check_of_items
from lazydata.order.chunk import EPOCH
from lazydata.order.cutter import BatchCutter
from lazydata.order.lane import Lane
from lazydata.order.stage import Stage
from lazydata.service.items import Items
from lazydata.service.wire import Mark, Note


class Piece(NamedTuple):
    items: Items
    note: Note
    after: Mark
    ends_epoch: bool


def has_one_epoch(lane: Lane) -> bool:
    """Return whether the lane gives all items of one epoch before any of the next."""
    return len(lane.runtime.sources) == 1 and lane.order.keeps_epochs_apart


class PieceCutter:
    """Cuts the lane from `mark` on. Unless it `has_one_epoch`, every piece is a whole batch."""

    def __init__(self, plan: Stage, lane: Lane, mark: Mark, budget: Budget) -> None:
        self._lane, self._is_built, self.mark = lane, plan.is_built, mark
        self._cutter = BatchCutter(plan, lane, json.loads(json.dumps(mark.cursor)), budget)
        self._minds_epochs = has_one_epoch(lane)
        self.take_on = self._cutter.take_on

    def cut(self, room: int | None = None) -> Piece | None:
        """Return the next piece, or None once the lane is dry. Where batches divide, it has up to `room` items."""
        cutter, before = self._cutter, self.mark
        if (chunk := cutter.cut_in_epoch(room) if self._minds_epochs else cutter.cut()) is None:
            return None
        epoch = following = 0
        if self._minds_epochs:
            epoch = chunk.origins.item(0, EPOCH)
            following = max(cutter.next_epoch(), epoch)
        self.mark = Mark(before.offset + len(chunk), cutter.cursor(), following)
        note = Note(before.cursor, check_of_items([chunk], self._lane, built=self._is_built), following)
        return Piece(Items(chunk.data, chunk.keys, chunk.sources), note, self.mark, following > epoch)
