"""Fetches the blocks that a lane will read next, a window of bytes at a time."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from lazydata.sources.base.files import Range
from lazydata.sources.base.session import Session
from lazydata.sources.transport.handle import Handle

_MOST_PIECES_AHEAD = 256


class _Want(NamedTuple):
    turn: int
    """The block's place in the lane's order."""
    handle: Handle
    piece: Range

    @property
    def size(self) -> int:
        return self.piece[1] - self.piece[0]


class Lookout:
    """`coming` gives runs of (file, block) in the lane's order. It and `plan` may block, so they run in the background.

    The window is refilled in bursts, so that small neighbouring blocks can share a request.
    """

    def __init__(
        self,
        session: Session,
        coming: Iterator[Sequence[tuple[int, int]]],
        plan: Callable[[int, int], list[tuple[Handle, Range]]],
    ) -> None:
        self._session = session
        self._coming = coming
        self._plan = plan
        self._turn = 0
        self._blocks: deque[tuple[int, int]] = deque()
        self._blocks_passed = 0
        self._planned: deque[_Want] = deque()
        self._requested: deque[_Want] = deque()
        self._finished = False
        self._busy = threading.Lock()

    def reach(self, turn: int) -> None:
        """The lane is reading block number `turn` of `coming`. Never blocks."""
        self._turn = turn
        if self._finished or not self._busy.acquire(blocking=False):
            return
        if not (self._wants_refill() and self._session.read_ahead(self._refill)):
            self._busy.release()

    def _room(self) -> int:
        for wants in self._requested, self._planned:
            while wants and wants[0].turn <= self._turn:
                wants.popleft()
        return self._session.window_bytes - sum(want.size for want in self._requested)

    def _wants_refill(self) -> bool:
        room, session = self._room(), self._session
        burst = min(session.window_bytes // 2, session.request_bytes)
        needed = max(burst, self._planned[0].size if self._planned else 0)
        return room >= needed and len(self._requested) <= _MOST_PIECES_AHEAD // 2

    def _refill(self) -> None:
        try:
            # Each run is requested before the next is drawn, which may wait for a footer.
            while self._request_run():
                if (blocks := next(self._coming, None)) is None:
                    self._finished = True
                    return
                self._blocks.extend(blocks)
        finally:
            self._busy.release()

    def _request_run(self) -> bool:
        """Request what fits of the blocks at hand. Returns whether all of them did."""
        room, burst = self._room(), []
        while len(self._requested) < _MOST_PIECES_AHEAD and (want := self._next_want()) and want.size <= room:
            room -= want.size
            burst.append(want)
            self._requested.append(self._planned.popleft())
        # The earliest file goes first, and within a file the order of the bytes lets neighbours merge.
        turns = {want.handle: want.turn for want in reversed(burst)}
        for handle, wants in groupby(sorted(burst, key=lambda want: turns[want.handle]), lambda want: want.handle):
            handle.fetch_ahead(want.piece for want in wants)
        return not (self._planned or self._blocks)

    def _next_want(self) -> _Want | None:
        while not self._planned and self._blocks:
            block, turn = self._blocks.popleft(), self._blocks_passed
            self._blocks_passed += 1
            if turn > self._turn:
                self._planned.extend(_Want(turn, *wanted) for wanted in self._plan(*block))
        return self._planned[0] if self._planned else None
