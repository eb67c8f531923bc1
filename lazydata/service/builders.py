"""The lanes that the server itself reads and builds, on the threads of the calls that ask for them."""

import json
import logging
import threading
from collections.abc import Callable

from lazydata.base.errors import BadData, Closed, LazyDataError
from lazydata.order.chunk import Chunk, Cursor
from lazydata.order.cutter import BatchCutter
from lazydata.order.lane import Lane, Runtime
from lazydata.order.stage import Stage
from lazydata.service.ledger import LaneRecord
from lazydata.service.wire import MAX_FETCH_ITEMS

_IDLE_BUILDERS = 8  # Lanes with no holder whose shuffle windows are kept for the next.


def is_full(chunks: list[Chunk], count: int) -> bool:
    """Return whether a call that asked for `count` batches has all that it may get."""
    return len(chunks) == count or sum(map(len, chunks)) >= MAX_FETCH_ITEMS


class Builder:
    """Builds one lane. Any offset from the acknowledged one on can be reached, so a call may be repeated."""

    def __init__(self, plan: Stage, lane: Lane) -> None:
        self._plan, self._lane = plan, lane
        self._lock = threading.Lock()
        self._cutter: BatchCutter | None = None
        self._offset = self._fence = 0
        self._cursors: dict[int, Callable[[], Cursor]] = {}  # At the end of each batch not yet acknowledged.

    def batches(self, record: LaneRecord, offset: int, count: int) -> tuple[list[Chunk], str | None]:
        """Return `count` batches from `offset`: fewer at the lane's end, or with the fault that stops the lane.

        There are also fewer once they have `MAX_FETCH_ITEMS`.
        """
        with self._lock:
            chunks: list[Chunk] = []
            try:
                self._seek(record, offset)
                while not is_full(chunks, count) and (chunk := self._take(record)) is not None:
                    chunks.append(chunk)
            except BadData as error:
                return chunks, str(error)
            return chunks, None

    def cursor(self, record: LaneRecord, offset: int) -> Cursor:
        # Usually known, and then a heartbeat does not wait for a fetch that is building.
        if (found := self._known_cursor(record, offset)) is None:
            with self._lock:  # After a restart, the fetch that held the lock has often just passed this offset.
                found = self._known_cursor(record, offset) or self._seek(record, offset).cursor
        return found()

    def _known_cursor(self, record: LaneRecord, offset: int) -> Callable[[], Cursor] | None:
        return self._cursors.get(offset) if self._fence == record.fence else None

    def _seek(self, record: LaneRecord, offset: int) -> BatchCutter:
        if record.fence < self._fence:
            raise LazyDataError("the lease has passed to another peer")
        # A new holder's batches may end elsewhere, so they are cut again from the acknowledged offset.
        furthest_usable = offset if record.fence == self._fence else record.acknowledged
        is_usable = record.acknowledged <= self._offset <= furthest_usable
        if self._cutter is None or not (is_usable and self._cutter.take_on(record.budget)):
            self._cutter = BatchCutter(self._plan, self._lane, json.loads(record.cursor), record.budget)
            self._offset, self._cursors = record.acknowledged, {}
        self._cursors = {end: cursor for end, cursor in self._cursors.items() if end > record.acknowledged}
        self._fence = record.fence
        while self._offset < offset and self._take(record) is not None:
            pass
        if self._offset != offset:
            raise LazyDataError(f"no batch of lane {record.lane} ends at offset {offset}")
        return self._cutter

    def _take(self, record: LaneRecord) -> Chunk | None:
        cutter, self._cutter = self._cutter, None  # A stage that has raised would look like one that has ended.
        assert cutter is not None
        try:
            chunk = cutter.cut()
        except LazyDataError as error:
            if not isinstance(error, Closed | BadData):
                logging.getLogger("lazydata").warning("lazydata: lane %d failed: %r", record.lane, str(error))
            raise
        if chunk is not None:
            self._offset += len(chunk)
            self._cursors[self._offset] = cutter.cursor
        self._cutter = cutter
        return chunk


class Builders:
    def __init__(self, plan: Stage, runtime: Runtime) -> None:
        self._plan, self._runtime = plan, runtime
        self._lock = threading.Lock()
        self._builders: dict[int, Builder] = {}  # Least recently used first.

    def builder(self, lane: int) -> Builder:
        with self._lock:
            builder = self._builders.pop(lane, None) or Builder(self._plan, self._runtime.lane(lane))
            self._builders[lane] = builder
            return builder

    def trim(self, records: list[LaneRecord]) -> None:
        with self._lock:
            idle_lanes = [lane for lane in self._builders if not records[lane].holder]
            for lane in idle_lanes[:-_IDLE_BUILDERS]:
                del self._builders[lane]
