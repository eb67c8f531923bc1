"""The lanes that the server itself reads and builds."""

import json
import logging
import random
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

import psutil

from lazydata.base.buffers import POOL
from lazydata.base.errors import BadData, Closed, LazyDataError
from lazydata.order.budget import Budget
from lazydata.order.lane import Runtime
from lazydata.order.stage import Stage
from lazydata.service.pieces import Piece, PieceCutter
from lazydata.service.records import LaneRecord
from lazydata.service.wire import MAX_FETCH_ITEMS, Mark

_Built = TypeVar("_Built")
_log = logging.getLogger("lazydata")
_ALWAYS_OPEN = 64  # So many lanes that peers hold stay open, however little memory is left.
_TIGHT_SECONDS, _TRIM_SECONDS = 600, 0.25
_CHECK_SECONDS = 1
_MOST_THREADS, _MANY_LANES = 4, 256  # Many lanes have small windows, whose work holds the GIL, so they get one thread.


class Builder:
    """Builds one lane. Any offset from the acknowledged one on can be reached, so a call may be repeated."""

    def __init__(self, open_cutter: Callable[[Mark, Budget], PieceCutter]) -> None:
        self._open_cutter = open_cutter
        self._lock = threading.Lock()
        self._cutter: PieceCutter | None = None
        self._fence = 0
        self._marks: dict[int, Mark] = {}  # At the end of each piece not yet acknowledged.

    @property
    def is_open(self) -> bool:
        return self._cutter is not None

    def close(self) -> None:
        """Free the lane's windows, unless it is at work. They are made again when it next is."""
        if self._lock.acquire(blocking=False):
            self._cutter = None
            self._lock.release()

    def pieces(self, record: LaneRecord, offset: int, count: int, room: int | None) -> tuple[list[Piece], str | None]:
        """Return `count` pieces from `offset`, of which the first has up to `room` items, and any fault after them.

        There are fewer at the end of the lane or of an epoch, and once they have `MAX_FETCH_ITEMS`.
        """
        with self._lock:
            pieces: list[Piece] = []
            try:
                self._seek(record, offset)
                while not is_full(pieces, count) and (piece := self._take(record, None if pieces else room)):
                    pieces.append(piece)
            except BadData as error:
                return pieces, str(error)
            return pieces, None

    def mark(self, record: LaneRecord, offset: int) -> Mark:
        # Usually known, and then a heartbeat does not wait for a fetch that is building.
        if (found := self._known_mark(record, offset)) is None:
            with self._lock:  # After a restart, the fetch that held the lock has often just passed this offset.
                found = self._known_mark(record, offset) or self._seek(record, offset).mark
        return found

    def _known_mark(self, record: LaneRecord, offset: int) -> Mark | None:
        return self._marks.get(offset) if self._fence == record.fence else None

    def _seek(self, record: LaneRecord, offset: int) -> PieceCutter:
        if record.fence < self._fence:
            raise LazyDataError("the lease has passed to another peer")
        # A new holder's batches may end elsewhere, so they are cut again from the acknowledged offset.
        marks = self._marks if record.fence == self._fence else {}
        self._marks = {end: mark for end, mark in marks.items() if end > record.acknowledged}
        self._fence = record.fence
        nearest = max((end for end in self._marks if end <= offset), default=record.acknowledged)
        if self._cutter is None or not (self._cutter.mark.offset == nearest and self._cutter.take_on(record.budget)):
            start = self._marks.get(nearest) or Mark(nearest, json.loads(record.cursor), record.epoch)
            self._cutter = self._open_cutter(start, record.budget)
        cutter = self._cutter
        while cutter.mark.offset < offset and self._take(record, offset - cutter.mark.offset):
            pass
        if cutter.mark.offset != offset:
            raise LazyDataError(f"no batch of lane {record.lane} ends at offset {offset}")
        return cutter

    def _take(self, record: LaneRecord, room: int | None) -> Piece | None:
        cutter, self._cutter = self._cutter, None  # A stage that has raised would look like one that has ended.
        assert cutter is not None
        try:
            piece = cutter.cut(room)
        except LazyDataError as error:
            if not isinstance(error, Closed | BadData):
                _log.warning("lazydata: lane %d failed: %r", record.lane, str(error))
            raise
        if piece is not None:
            self._marks[piece.after.offset] = piece.after
        self._cutter = cutter
        return piece


def is_full(pieces: list[Piece], count: int) -> bool:
    """Return whether a call that asked for `count` batches has all that it may get."""
    if pieces and pieces[-1].ends_epoch:
        return True
    return len(pieces) == count or sum(len(piece.items.keys) for piece in pieces) >= MAX_FETCH_ITEMS


class Builders:
    """Keeps lanes open while the process has grown by less than `memory_bytes`."""

    def __init__(self, plan: Stage, runtime: Runtime, memory_bytes: int) -> None:
        self._plan, self._runtime, self._process = plan, runtime, psutil.Process()
        self._limit = self._process.memory_info().rss + memory_bytes
        self._builders: dict[int, Builder] = {}
        threads = 1 if runtime.lane_count > _MANY_LANES else _MOST_THREADS
        self._trimming, self._threads = threading.Lock(), ThreadPoolExecutor(threads, "lazydata-builder")
        self._tight_until = self._next_trim = 0.0

    @property
    def is_tight(self) -> bool:
        """Whether lanes have lately been closed for lack of memory."""
        return time.monotonic() < self._tight_until

    def in_turn(self, build: Callable[[], _Built]) -> _Built:
        """Run `build` on one of a few threads, so that calls such as heartbeats do not wait long for the GIL."""
        try:
            coming = self._threads.submit(build)
        except RuntimeError:
            raise Closed("the server is stopping") from None
        worked = time.process_time()
        while not wait([coming], _CHECK_SECONDS).done:
            before, worked = worked, time.process_time()
            if worked - before < _CHECK_SECONDS / 2 and coming.cancel():  # The threads are waiting for a network.
                return build()
        return coming.result()

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def builder(self, lane: int) -> Builder:
        if lane not in self._builders:
            self._builders.setdefault(lane, Builder(partial(PieceCutter, self._plan, self._runtime.lane(lane))))
        return self._builders[lane]

    def trim(self, held_lanes: Callable[[], Collection[int]]) -> None:
        """If the memory is used up, close a few lanes, the free ones first."""
        if time.monotonic() < self._next_trim or self._process.memory_info().rss <= self._limit:
            return
        if not self._trimming.acquire(blocking=False):
            return
        try:
            held, opened = held_lanes(), [lane for lane, builder in list(self._builders.items()) if builder.is_open]
            random.shuffle(opened)  # Lanes are used in turn, so the one that was used longest ago is needed next.
            spare = [lane for lane in opened if lane not in held] or opened[_ALWAYS_OPEN:]
            for lane in spare[: len(opened) // 32 + 1]:
                self._builders[lane].close()
            if spare:
                if not self.is_tight and spare[0] in held:
                    _log.warning("lazydata: lanes that peers hold do not fit in --memory-mb, so they are built again")
                self._tight_until = time.monotonic() + _TIGHT_SECONDS
                POOL.release_unused()
        finally:
            self._next_trim = time.monotonic() + _TRIM_SECONDS
            self._trimming.release()
