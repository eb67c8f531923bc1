"""From chunks of any size to as many items as are asked for."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lazydata.order.chunk import EPOCH, PHASE, PIECE, SOURCE, Chunk, Cursor, joined


class Batcher:
    """Draws any number of items at a time from a stream of chunks."""

    def __init__(self, chunks: Iterator[Chunk], cursor: Cursor) -> None:
        self._chunks = chunks
        self._waiting: deque[Chunk] = deque()
        self._available = 0
        self.cursor: Callable[[], Cursor] = lambda: cursor
        """Gives the cursor after the last item taken. Each `take` replaces it, so it can be kept for later."""

    def fill(self, count: int) -> int:
        """Read until `count` items wait or the stream ends. Returns how many wait."""
        while self._available < count and (chunk := next(self._chunks, None)) is not None:
            self._waiting.append(chunk)
            self._available += len(chunk)
        return self._available

    def upcoming(self) -> Iterator[Chunk]:
        """Look at the chunks that `take` will draw on, reading more as needed."""
        seen = 0
        while seen < len(self._waiting) or self._available < self.fill(self._available + 1):
            yield self._waiting[seen]
            seen += 1

    def peek(self, count: int) -> list[Chunk]:
        """Return what `take_chunks` would, without taking it."""
        self.fill(count)
        parts = []
        for chunk in self._waiting:
            if count <= 0:
                break
            parts.append(chunk.slice(0, min(count, len(chunk))))
            count -= len(chunk)
        return parts

    def take(self, count: int) -> Chunk | None:
        """Return the next `count` items: fewer at the end of the stream, and None after it."""
        return joined(parts) if (parts := self.take_chunks(count)) else None

    def take_chunks(self, count: int) -> list[Chunk]:
        """Return the next `count` items in the chunks in which they came."""
        count = min(count, self.fill(count))
        self._available -= count
        parts = []
        while count:
            part = self._waiting.popleft()
            if len(part) > count:
                self._waiting.appendleft(part.slice(count, len(part)))
                part = part.slice(0, count)
            parts.append(part)
            count -= len(part)
        if parts:
            self.cursor = partial(parts[-1].at, len(parts[-1]))
        return parts


class Measure:
    """Finds how many of a batcher's next items belong together, reading no further than it must. Take none meanwhile.

    They end after `most` items, or with the item that reaches `most_bytes` by `sizes`, or before an item of another
    phase, or before the item with which each of the sources numbered in `sources` has gone on to another epoch. With
    `pieces_apart`, a row that lanes share stays alone.
    """

    def __init__(
        self,
        batcher: Batcher,
        most: int,
        most_bytes: float,
        sizes: Callable[[Chunk], NDArray[np.int64]],
        sources: Iterable[int] = (),
        *,
        pieces_apart: bool = False,
    ) -> None:
        self._chunks, self._most, self._most_bytes, self._sizes = batcher.upcoming(), most, most_bytes, sizes
        self._first_epochs: dict[int, int | None] = dict.fromkeys(sources)  # Of the sources that have not gone on.
        self._count = self._bytes = 0
        self._phase: int | None = None
        self._pieces_apart = pieces_apart
        self._is_complete = False

    def fill(self, share: float = 1.0) -> int:
        """Read on until `share` of a limit is reached. Returns the items so far."""
        while not self._is_complete and self._count < share * self._most and self._bytes < share * self._most_bytes:
            if (chunk := next(self._chunks, None)) is None:
                break
            count = min(len(chunk), self._most - self._count)
            if self._most_bytes < math.inf:
                ends = self._bytes + np.cumsum(self._sizes(chunk.slice(0, count) if count < len(chunk) else chunk))
                count = min(count, int(ends.searchsorted(self._most_bytes)) + 1)
                self._bytes = ends.item(count - 1)
            if self._pieces_apart and not self._count and chunk.origins[0, PIECE]:
                self._count, self._is_complete = 1, True
                break
            origins = self._before_stranger(chunk.origins[:count])
            self._count += self._before_new_epochs(origins) if self._first_epochs else len(origins)
            self._is_complete |= len(origins) < count
        return self._count

    def _before_stranger(self, origins: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Return the origins before the first that is of another phase, or a piece that must stay alone."""
        if self._phase is None:
            self._phase = origins.item(0, PHASE)
        is_stranger = origins[:, PHASE] != self._phase
        if self._pieces_apart:
            is_stranger |= origins[:, PIECE] > 0
        return origins[: is_stranger.argmax()] if is_stranger.any() else origins

    def _before_new_epochs(self, origins: NDArray[np.uint64]) -> int:
        sources, epochs, end = origins[:, SOURCE], origins[:, EPOCH], 0
        for source in self._first_epochs.keys() & np.unique(sources).tolist():
            places = np.flatnonzero(sources == source)
            if (first := self._first_epochs[source]) is None:
                first = self._first_epochs[source] = epochs.item(places[0])
            if len(later := places[epochs[places] > first]):
                del self._first_epochs[source]
                end = max(end, later.item(0))
        self._is_complete = not self._first_epochs
        return end if self._is_complete else len(origins)
