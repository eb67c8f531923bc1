"""From chunks of any size to as many items as are asked for."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from lazydata.order.chunk import Chunk, Cursor, joined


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

    def take(self, count: int) -> Chunk | None:
        """The next `count` items; fewer at the end of the stream, and None after it."""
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
        if not parts:
            return None
        self.cursor = partial(parts[-1].at, len(parts[-1]))
        return joined(parts)
