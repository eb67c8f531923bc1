"""The stage that permutes windows of a lane's items."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from lazydata.order.chunk import Chunk, Cursor, is_count
from lazydata.order.gather import gathered
from lazydata.order.lane import Lane
from lazydata.order.stage import Stage, fits
from lazydata.rng import derive, permutation

SLICE = 512


@dataclass(frozen=True)
class Shuffle(Stage):
    """Cursor: `[the input's cursor at the start of the window, window, items taken from it]`."""

    input: Stage
    size: int

    name = "shuffle"

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        start, window, taken = cursor or [None, 0, 0]
        key = derive(lane.key, "shuffle", lane.index)
        batcher = self.input.open(lane.asking(shuffled=True, key=derive(lane.key, "shuffled")), start)
        while True:
            before = batcher.cursor
            size = lane.order.window_size(window, self.size)
            if not (count := min(size, batcher.fill(size))):
                return
            with lane.timed("shuffle"):
                slices = _permuted(batcher.take(count), derive(key, window), before, batcher.cursor, window, taken)
            window, taken, total = window + 1, 0, len(slices)
            while slices:
                # The next window fills as this one drains, so there is no pause between them and no second copy.
                batcher.fill(math.ceil(lane.order.window_size(window, self.size) * (1 - len(slices) / total)))
                yield slices.popleft()

    def accepts(self, cursor: Cursor) -> bool:
        return len(cursor) == 3 and fits(self.input, cursor[0]) and all(map(is_count, cursor[1:]))

    def describe(self) -> dict[str, Any]:
        return {"size": self.size}

    def inputs(self) -> dict[str, Stage]:
        return {"": self.input}


def _permuted(
    items: Chunk | None, key: int, before: Callable[[], Cursor], after: Callable[[], Cursor], window: int, taken: int
) -> deque[Chunk]:
    assert items is not None
    count = len(items)
    order = permutation(key, count)

    def at(start: int, index: int) -> Cursor:
        return [before(), window, start + index] if start + index < count else [after(), window + 1, 0]

    slices: deque[Chunk] = deque()
    for start in range(taken, count, SLICE):
        picks = order[start : start + SLICE]
        slices.append(Chunk(gathered([items.data], picks), items.origins[picks], partial(at, start), items.epoch))
    return slices
