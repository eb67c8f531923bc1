"""Fetches what will be read next, both within the block that is being read and in the blocks after it."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from lazydata.sources.base.files import Range
from lazydata.sources.base.session import Session
from lazydata.sources.transport.download import Downloader

_MOST_RANGES_AHEAD = 256
_MOST_RANGES_AT_ONCE = 3


class Wanted(NamedTuple):
    turn: int
    """When the range will be read."""
    downloader: Downloader
    range: Range

    @property
    def size(self) -> int:
        return self.range[1] - self.range[0]


class ReadAhead:
    """The ranges that have been requested and not yet read, which stay within `limit()` bytes."""

    def __init__(self, limit: Callable[[], int]) -> None:
        self._limit = limit
        self.pending: list[Wanted] = []

    @property
    def room(self) -> int:
        return self._limit() - sum(wanted.size for wanted in self.pending)

    def request(self, coming: Iterable[Wanted], needed_up_to: int = 0) -> None:
        """Request `coming` as far as it fits. A few ranges that begin before byte `needed_up_to` go regardless."""
        room, by_file = self.room, defaultdict(list)
        for wanted in coming:
            room -= wanted.size
            if room < 0 and not (wanted.range[0] < needed_up_to and len(self.pending) < _MOST_RANGES_AT_ONCE):
                break
            self.pending.append(wanted)
            by_file[wanted.downloader].append(wanted.range)
        for downloader, ranges in by_file.items():
            downloader.fetch_ahead(ranges)


@dataclass(eq=False)
class ComingBlocks:
    """A lane's next blocks, which go to a `ReadAhead` in bursts, so that small neighbours can share a request.

    `coming` gives lists of (file, block) in the lane's order. It and `wanted_of` may block, so a thread runs them.
    """

    _session: Session
    _coming: Iterator[Sequence[tuple[int, int]]]
    _wanted_of: Callable[[int, int, int], list[Wanted]]

    def __post_init__(self) -> None:
        session = self._session
        self._ahead = ReadAhead(lambda: session.read_ahead_bytes)
        self._turn, self._turns = 0, count()
        self._blocks: deque[tuple[tuple[int, int], int]] = deque()
        self._divided: deque[Wanted] = deque()
        self._finished = False
        self._busy = threading.Lock()

    def reach(self, turn: int) -> None:
        """Note that the lane is reading block number `turn` of `coming`, and fetch further ahead. This never blocks."""
        self._turn = turn
        if self._finished or not self._busy.acquire(blocking=False):
            return
        if not (self._wants_refill() and self._session.read_ahead(self._refill)):
            self._busy.release()

    def _drop_reached(self) -> None:
        self._ahead.pending = [wanted for wanted in self._ahead.pending if wanted.turn > self._turn]
        self._divided = deque(wanted for wanted in self._divided if wanted.turn > self._turn)

    def _wants_refill(self) -> bool:
        self._drop_reached()
        burst = min(self._session.read_ahead_bytes // 2, self._session.request_bytes)
        needed = max(burst, self._divided[0].size if self._divided else 0)
        return self._ahead.room >= needed and len(self._ahead.pending) <= _MOST_RANGES_AHEAD // 2

    def _refill(self) -> None:
        """Request the coming ranges until the room for them is used up, then release `_busy`."""
        try:
            # Each list is requested before the next is drawn, which may wait for a footer.
            while not self._finished:
                self._drop_reached()
                self._ahead.request(self._upcoming_ranges())
                if self._divided or self._blocks:
                    return
                blocks = next(self._coming, None)
                self._finished = blocks is None
                self._blocks.extend(zip(blocks or (), self._turns, strict=False))
        finally:
            self._busy.release()

    def _upcoming_ranges(self) -> Iterator[Wanted]:
        while (self._divided or self._blocks) and len(self._ahead.pending) < _MOST_RANGES_AHEAD:
            if self._divided:
                # What another lane has asked for takes none of this one's room, so together they look further ahead.
                if not self._divided[0].downloader.is_at_hand(self._divided[0].range):
                    yield self._divided[0]
                self._divided.popleft()  # One that did not fit stays for the next burst.
            else:
                block, turn = self._blocks.popleft()
                self._divided.extend(self._wanted_of(*block, turn) if turn > self._turn else ())
