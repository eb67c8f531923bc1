"""The stage that permutes windows of a lane's items."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazydata.base.gather import Gatherer
from lazydata.base.rng import derive, fractions, permutation
from lazydata.base.values.schemas import of_one_schema
from lazydata.order.batcher import Batcher, Measure
from lazydata.order.carryover.front import PartWay
from lazydata.order.checks import check_of_items, split_check, verify
from lazydata.order.chunk import EPOCH, SOURCE, Chunk, Cursor, is_count
from lazydata.order.lane import Lane
from lazydata.order.stage import Progress, Stage, Unfinished, Words, fits
from lazydata.order.stages.read import source_numbers

USUAL_WINDOW = 10_000
_COPIES = 4  # A window is copied in this many pieces, each of which is freed once it has been given out.
_SLICE_BYTES = 1 << 20
_LEAST_BYTES = 4 << 20  # For a window in one of many branches of a mix. Part of order 2.


@dataclass(frozen=True)
class Shuffle(Stage):
    """Cursor: `[the input's cursor at the start of the window, window, items taken from it, a check of it]`."""

    input: Stage
    size: int
    max_bytes: int | None = None

    name = "shuffle"
    added_by = removed_by = ("task",)

    def input_lane(self, lane: Lane, name: str = "") -> Lane:
        return lane.asking(window=max(lane.demand.window, self._window(lane))).seated(
            key=derive(self._key(lane), "shuffled")
        )

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        (start, window, taken), check = split_check(cursor or [None, 0, 0])
        batcher = self.input.open(self.input_lane(lane), start)
        measure = self._measure(lane, batcher)
        coming = measure(window)
        while (count := coming.fill()) or taken:
            with lane.timed("shuffle"):
                slices = self._permuted(lane, batcher, count, window, taken, check)
            window, taken, total = window + 1, 0, len(slices)
            coming = measure(window)
            while slices:
                # The next window fills as this one drains, so there is no pause between them and no second copy.
                coming.fill(1 - len(slices) / total)
                yield slices.popleft()

    def unfinished(self, lane: Lane, cursor: Cursor) -> Unfinished | None:
        (start, window, taken), check = split_check(cursor or [None, 0, 0])
        if not taken:
            return None
        batcher = self.input.open(self.input_lane(lane), start)
        count = self._measure(lane, batcher)(window).fill()
        if not (slices := self._permuted(lane, batcher, count, window, taken, check)):
            return None
        members = np.concatenate([items.members for items in slices])
        return Unfinished(members, 1 - taken / count, batcher.cursor())

    def _has_seed(self, lane: Lane) -> bool:
        """Return whether `size` is meant as `datasets` would take it. People choose round numbers for windows."""
        return lane.order.takes_seeds and self.max_bytes is None and self.size % 10 != 0 and self.size % 16 != 0

    def _window(self, lane: Lane) -> int:
        return max(self.size, USUAL_WINDOW) if self._has_seed(lane) else self.size

    def _key(self, lane: Lane) -> int:
        return derive(lane.seat.key, self.size) if self._has_seed(lane) else lane.seat.key

    def _measure(self, lane: Lane, batcher: Batcher) -> Callable[[int], Measure]:
        """Return a function that gives the measure of a window by its number."""
        order = lane.order
        sources = source_numbers(self, lane) if order.keeps_epochs_apart else []
        most_bytes = self.max_bytes or max(order.window_bytes * lane.demand.share, _LEAST_BYTES)
        size, sizes = self._window(lane), lambda items: lane.sizes(items.data, built=self.is_built)
        return lambda window: Measure(batcher, order.window_size(window, size), most_bytes, sizes, sources)

    def accepts(self, cursor: Cursor) -> bool:
        return len(cursor) == 3 and fits(self.input, cursor[0]) and all(map(is_count, cursor[1:]))

    def describe(self) -> dict[str, Any]:
        return {"size": self.size} | ({"max_bytes": self.max_bytes} if self.max_bytes else {})

    def inputs(self) -> dict[str, Stage]:
        return {"": self.input}

    def words_for(self, setting: str) -> Words:
        return ("task",)

    def cursor_after_change(self, lane: Lane, inputs: dict[str, Cursor], progress: Progress) -> Cursor:
        return [inputs[""], progress.next_window, 0]

    def _permuted(
        self, lane: Lane, batcher: Batcher, count: int, window: int, taken: int, stored_check: str | None
    ) -> deque[Chunk]:
        """Return the window of the batcher's next `count` items in its order, less the first `taken`."""
        before, chunks = batcher.cursor, batcher.take_chunks(count)
        check = check_of_items(chunks, lane, built=self.is_built)
        if taken:
            verify(stored_check, check, lane, self.name)
        slices: deque[Chunk] = deque()
        if not chunks:
            return slices
        # A state may be asked for at every batch, and the window's edges are the same for all of them.
        at = partial(_cursor, cache(before), cache(batcher.cursor), window, count, check)
        gather = Gatherer(of_one_schema([chunk.data for chunk in chunks]))
        origins = np.concatenate([chunk.origins for chunk in chunks])
        key = derive(derive(self._key(lane), "shuffle", lane.seat.index), window)
        order = permutation(key, count)
        if lane.order.mixes_steps:
            _spread_sources(order, origins[order, SOURCE], derive(key, "spread"))
        if lane.order.keeps_epochs_apart:
            _sort_epochs(order, origins[order, SOURCE], origins[order, EPOCH])
        step = count if sum(chunk.data.nbytes for chunk in chunks) < _SLICE_BYTES else -(-count // _COPIES)
        for start in range(taken, count, step):
            picks = order[start : start + step]
            slices += Chunk(gather(picks), origins[picks], partial(at, start), chunks[0].epoch).in_slices(_SLICE_BYTES)
        return slices


def _spread_sources(order: NDArray[np.intp], sources: NDArray[np.uint64], key: int) -> None:
    """Move the items of each source in `order` to places that lie evenly over it, as those of a mix do.

    At random places, some lanes would be through a small source's epoch long before others.
    """
    if sources.min() == sources.max():
        return
    counts = np.bincount(sources.astype(np.intp))
    ranks = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    times = (ranks + fractions(key, np.arange(len(order)))) / np.repeat(counts, counts)
    spread = order[np.argsort(sources, kind="stable")][np.argsort(times, kind="stable")]
    order[:] = np.roll(spread, key % len(order))  # Otherwise all lanes would begin and end with their largest source.


def _sort_epochs(order: NDArray[np.intp], sources: NDArray[np.uint64], epochs: NDArray[np.uint64]) -> None:
    """In the places that a source has in `order`, put the items of its earlier epochs first."""
    if epochs.min() < epochs.max():
        order[np.argsort(sources, kind="stable")] = order[np.lexsort((epochs, sources))]


def _cursor(
    before: Callable[[], Cursor],
    after: Callable[[], Cursor],
    window: int,
    count: int,
    check: str,
    start: int,
    index: int,
) -> Cursor:
    if (taken := start + index) == count:
        return [after(), window + 1, 0]
    return PartWay([before(), window, taken, check], after, taken / count) if taken else [before(), window, 0]
