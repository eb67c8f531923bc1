"""Who holds which lane, and for how long."""

import json
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.order.chunk import Cursor
from lazydata.service.ledger import LaneRecord, Ledger
from lazydata.service.wire import MAX_LEASES, MAX_UNACKNOWLEDGED, Acquire, Grant, Report

_log = logging.getLogger("lazydata")
REMEDY = (
    "For damage in a file, add 'on_error: skip' to that source in the recipe and restart the server with the same "
    "ledger. A file that is replaced needs a new ledger, or a source of another name and --allow sources. A file that "
    "was edited in place must be restored"
)


@dataclass
class _Term:
    """The times of a lease. They are not stored: after a restart every holder has a whole period to come back."""

    granted: float
    first_offset: int
    renewed: float
    advanced: float


class Leases:
    """The lanes' records. Each change reaches the ledger before anyone is told of it."""

    def __init__(
        self,
        ledger: Ledger,
        lanes: int,
        *,
        lease_seconds: float,
        stall_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._ledger, self._clock = ledger, clock
        self._lease_seconds, self._stall_seconds = lease_seconds, stall_seconds
        self._lock = threading.Lock()
        self._records = ledger.lanes(lanes)
        self._faults: dict[int, tuple[str, float]] = {}  # Each with the time at which the lane is tried again.
        self._terms = {record.lane: self._new_term(record) for record in self._records if record.holder}

    def acquire(self, request: Acquire, holder: str, account: str) -> Grant:
        """Lease the free lane that has given the least."""
        with self._lock:
            self._expire_all()
            if all(record.finished for record in self._records):
                return Grant(outcome="finished")
            faults = self._current_faults()
            usable = [record for record in self._records if not record.finished and record.lane not in faults]
            if not usable and request.behind is None:
                raise LazyDataError(f"every lane that is left has stopped at bad data: {faults[min(faults)]}. {REMEDY}")
            free = (record for record in usable if not record.holder)
            record = min(free, key=lambda record: record.acknowledged, default=None)
            if record is None or (request.behind is not None and record.acknowledged >= request.behind):
                return Grant(outcome="taken")
            if sum(self._records[lane].account == account for lane in self._terms) >= MAX_LEASES:
                return Grant(outcome="limit")
            asked = request.model_dump(include={"name", "batch_size", "max_tokens", "multiple"})
            record = self._save(record, fence=record.fence + 1, holder=holder, account=account, **asked)
            self._terms[record.lane] = self._new_term(record)
            self._faults.pop(record.lane, None)
            cursor = json.loads(record.cursor)
            return Grant(
                outcome="granted", lane=record.lane, fence=record.fence, offset=record.acknowledged, cursor=cursor
            )

    def renew(self, lane: int, fence: int, holder: str) -> LaneRecord | None:
        """Return the lane's record, or None if that lease is over."""
        with self._lock:
            if (record := self._held_record(lane, fence, holder)) is not None:
                self._terms[lane].renewed = self._clock()
            return record

    def note_sent(self, seen: LaneRecord, offset: int) -> bool:
        """Record that the holder will get the items up to `offset`. Return False if its lease ended meanwhile."""
        with self._lock:
            if (record := self._held_record(seen.lane, seen.fence, seen.holder)) is not None and offset > record.sent:
                self._save(record, sent=offset)
            return record is not None

    def settle(self, seen: LaneRecord, report: Report, cursor: Cursor) -> bool:
        """Apply a checked report. Return False if the lease ended meanwhile."""
        with self._lock:
            if (record := self._held_record(seen.lane, seen.fence, seen.holder)) is None:
                return False
            changes: dict[str, Any] = {"sent": report.delivered} if report.delivered > record.sent else {}
            if report.acknowledged > record.acknowledged:
                changes |= {"acknowledged": report.acknowledged, "cursor": json.dumps(cursor)}
                self._terms[record.lane].advanced = self._clock()
            if changes:
                record = self._save(record, **changes)
            if report.ending:
                self._end(record, report.delivered, finished=report.ending == "finish")
            return True

    def note_fault(self, lane: int, fault: str) -> None:
        """Lease the lane to nobody else for the length of a stall, or until the server is restarted."""
        with self._lock:
            if lane not in self._current_faults():
                _log.warning("lazydata: lane %d has stopped at bad data: %r", lane, fault)
            self._faults[lane] = fault, self._clock() + self._stall_seconds

    def faults(self) -> dict[int, str]:
        """Return the fault of each stopped lane. A lane that may be tried again keeps its fault until it is."""
        with self._lock:
            return {lane: fault for lane, (fault, _) in self._faults.items()}

    def _current_faults(self) -> dict[int, str]:
        return {lane: fault for lane, (fault, until) in self._faults.items() if self._clock() < until}

    def snapshot(self) -> tuple[list[LaneRecord], dict[int, float]]:
        """Return all records, and for each held lane the items acknowledged per second under its lease."""
        with self._lock:
            self._expire_all()
            now = self._clock()
            rates = {
                lane: (self._records[lane].acknowledged - term.first_offset) / max(now - term.granted, 1e-3)
                for lane, term in self._terms.items()
            }
            return list(self._records), rates

    def silences(self) -> dict[int, float]:
        """Return the seconds since the holder of each held lane last called."""
        with self._lock:
            return {lane: self._clock() - term.renewed for lane, term in self._terms.items()}

    def _held_record(self, lane: int, fence: int, holder: str | None) -> LaneRecord | None:
        if lane >= len(self._records):
            raise LazyDataError(f"there is no lane {lane}")
        self._expire(lane, self._clock())
        record = self._records[lane]
        return record if (record.fence, record.holder) == (fence, holder) else None

    def _expire_all(self) -> None:
        now = self._clock()
        for lane in list(self._terms):
            self._expire(lane, now)

    def _expire(self, lane: int, now: float) -> None:
        term = self._terms.get(lane)
        if term and (now - term.renewed > self._lease_seconds or now - term.advanced > self._stall_seconds):
            record = self._records[lane]
            _log.warning("lazydata: the lease of %r on lane %d has expired", record.name, lane)
            self._end(record, record.sent, expiries=record.expiries + 1)

    def _end(self, record: LaneRecord, reached: int, **changes: Any) -> None:
        repeats = record.repeats + max(reached - record.acknowledged, 0)
        self._save(record, holder=None, sent=record.acknowledged, repeats=repeats, **changes)
        del self._terms[record.lane]

    def _save(self, record: LaneRecord, **changes: Any) -> LaneRecord:
        record = replace(record, **changes)
        self._ledger.save(record)
        self._records[record.lane] = record
        return record

    def _new_term(self, record: LaneRecord) -> _Term:
        now = self._clock()
        return _Term(now, record.acknowledged, now, now)


def check_lead(record: LaneRecord, offset: int) -> None:
    if offset - record.acknowledged > MAX_UNACKNOWLEDGED:
        raise LazyDataError(
            f"a peer may be at most {MAX_UNACKNOWLEDGED:,} items ahead of what it has acknowledged on a lane; "
            "call loader.acknowledge() more often"
        )
