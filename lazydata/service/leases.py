"""Who holds which lane, and for how long."""

import json
import logging
import math
import threading
import time
from dataclasses import dataclass, replace
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.service.choice import choose_lane
from lazydata.service.ledger import Ledger
from lazydata.service.rates import RateCap, Speeds
from lazydata.service.records import Announcement, Change, LaneRecord, Progress
from lazydata.service.wire import MAX_UNACKNOWLEDGED, Acquire, Grant, Report, Step

_log = logging.getLogger("lazydata")
_WAITER_SECONDS = 3  # A peer that waits for a lane asks more often than this.
REMEDY = (
    "For damage in a file, add 'on_error: skip' to that source in the recipe and restart the server with the same "
    "ledger. A file that is replaced needs a new ledger, or a source of another name and --allow sources. A file that "
    "was edited in place must be restored"
)


@dataclass
class Term:
    """The times of a lease. They are not stored: after a restart every holder has a whole period to come back."""

    renewed: float
    advanced: float
    fetched: float
    """The holder has got no items beyond this offset. It is infinite if the server cannot tell."""


class Leases:
    """The lanes' records. Each change is handed to the ledger, which must commit before anyone is told of it."""

    def __init__(
        self,
        ledger: Ledger,
        lanes: int,
        *,
        lease_seconds: float,
        stall_seconds: float,
        max_rate: float | None,
        peers_read: bool,
    ) -> None:
        self._ledger, self._cap, self._peers_read = ledger, RateCap(max_rate), peers_read
        self._lease_seconds, self._stall_seconds = lease_seconds, stall_seconds
        self._lock = threading.Lock()
        self._records = ledger.lanes(lanes)
        self._faults: dict[int, tuple[str, float]] = {}  # Each with the time at which the lane is tried again.
        self._terms = {record.lane: _new_term(math.inf) for record in self._records if record.holder}
        self._announced_at = {record.lane: time.monotonic() for record in self._records if record.announced}
        self._last_made: int | None = None
        self._last_failed: int | None = None
        self._crowded_until = 0.0
        self.speeds = Speeds()
        self.peer_count = len({record.holder for record in self._records if record.holder})
        """The number of peers that held lanes at the latest grant."""

    @property
    def is_crowded(self) -> bool:
        """Whether some peer has no lane, and waits for one."""
        return time.monotonic() < self._crowded_until

    def acquire(self, request: Acquire, holder: str, account: str) -> Grant:
        with self._lock:
            self._expire_all()
            if all(record.finished for record in self._records):
                return Grant(outcome="finished")
            faults = self._current_faults()
            usable = [record for record in self._records if not record.finished and record.lane not in faults]
            if not usable and request.behind is None:
                raise LazyDataError(f"every lane that is left has stopped at bad data: {faults[min(faults)]}. {REMEDY}")
            if isinstance(lane := choose_lane(usable, request, holder, account, is_crowded=self.is_crowded), str):
                if lane == "soon":
                    self._crowded_until = time.monotonic() + _WAITER_SECONDS
                is_lapsing = lane == "taken" and request.is_needed and self._has_silent_holder(holder)
                return Grant(outcome="lapsing" if is_lapsing else lane)
            asked = request.model_dump(include={"name", "batch_size", "max_tokens", "multiple"})
            record = replace(self._records[lane].vacated(), holder=holder, account=account, **asked)
            record = self._save(self._claimed(record, record.acknowledged + request.claim))
            self._terms[lane] = _new_term(math.inf if self._peers_read else record.acknowledged)
            self._faults.pop(lane, None)
            self.peer_count = len({self._records[lane].holder for lane in self._terms})
            place = {"offset": record.acknowledged, "cursor": json.loads(record.cursor), "epoch": record.epoch}
            return Grant(outcome="granted", lane=lane, fence=record.fence, allowed=record.sent, **place)

    def renew(self, lane: int, fence: int, holder: str) -> tuple[LaneRecord, float] | None:
        """Return the lane's record and how far its holder has fetched, or None if that lease is over."""
        with self._lock:
            if (record := self._held_record(lane, fence, holder)) is None:
                return None
            self._terms[lane].renewed = time.monotonic()
            return record, self._terms[lane].fetched

    def note_fetched(self, seen: LaneRecord, offset: int) -> bool:
        """Record that the holder will get the items up to `offset`. Return False if its lease ended meanwhile."""
        with self._lock:
            if (record := self._held_record(seen.lane, seen.fence, seen.holder)) is not None:
                self._terms[seen.lane].fetched = max(self._terms[seen.lane].fetched, offset)
            return record is not None

    def settle(
        self, seen: LaneRecord, report: Report, progress: Progress | None, step: int | None, coming: Announcement | None
    ) -> int | None:
        """Apply a checked report. Return the offset up to which the holder may deliver, or None if its lease ended."""
        with self._lock:
            if (record := self._held_record(seen.lane, seen.fence, seen.holder)) is None:
                return None
            claim = report.delivered if report.ending else max(report.claim, report.delivered)
            record = self._claimed(record, max(claim, record.acknowledged))
            if report.delivered > record.sent:
                self._save(record)
                raise LazyDataError(f"a report on lane {record.lane} claims more than --max-rate has allowed")
            if progress and progress.acknowledged > record.acknowledged:
                record = replace(record, announced="", **progress._asdict())
                self._terms[record.lane].advanced = time.monotonic()
            if coming:
                record, self._announced_at[record.lane] = record.announcing(coming), time.monotonic()
            self._save(record, step)
            if report.ending:
                self._end(record, finished=report.ending == "finish")
            return record.sent

    def decide(self, step: Step, holder: str) -> None:
        """Confirm or cancel the announcements of all peers by what one of them says of a step.

        In doubt they are cancelled, which at worst repeats their items. So only the first word that a step was made
        confirms any, and none does if an attempt at it has failed, since a late peer may have meant that attempt.
        """
        with self._lock:
            connected = time.monotonic() - step.connected_seconds
            confirms = step.event == "made" and step.number not in (self._last_made, self._last_failed)
            for lane, announced_at in list(self._announced_at.items()):
                if (announcement := (record := self._records[lane]).announcement) is None:
                    del self._announced_at[lane]
                elif step.event == "withdrawn":
                    if record.holder == holder:
                        self._save(record.announcing(None))
                        self._last_failed = announcement.step
                elif announcement.is_made:
                    continue
                elif confirms and announcement.step == step.number:
                    self._save(record := record.announcing(announcement._replace(is_made=True)))
                    if not record.holder:
                        self._save(*record.with_made_step())
                elif step.event != "announced":
                    self._save(record.announcing(None))
                    self._last_failed = announcement.step
                elif announcement.step >= step.number and announced_at < connected:
                    self._save(record.announcing(None))  # The run has started again before that step.
            if step.event == "made":
                self._last_made = step.number

    def note_fault(self, lane: int, fault: str) -> None:
        """Lease the lane to nobody else for the length of a stall, or until the server is restarted."""
        with self._lock:
            if lane not in self._current_faults():
                _log.warning("lazydata: lane %d has stopped at bad data: %r", lane, fault)
            self._faults[lane] = fault, time.monotonic() + self._stall_seconds

    def faults(self) -> dict[int, str]:
        """Return the fault of each stopped lane. A lane that may be tried again keeps its fault until it is."""
        with self._lock:
            return {lane: fault for lane, (fault, _) in self._faults.items()}

    def current(self) -> tuple[list[LaneRecord], dict[int, Term]]:
        """Return all records, and the term of each held lane."""
        with self._lock:
            self._expire_all()
            return list(self._records), dict(self._terms)

    def _has_silent_holder(self, asker: str) -> bool:
        """Tell whether another peer has missed two of its reports."""
        heard = time.monotonic() - self._lease_seconds / 2
        return any(term.renewed < heard and self._records[lane].holder != asker for lane, term in self._terms.items())

    def _current_faults(self) -> dict[int, str]:
        return {lane: fault for lane, (fault, until) in self._faults.items() if time.monotonic() < until}

    def _claimed(self, record: LaneRecord, offset: int) -> LaneRecord:
        """Return the record whose holder may deliver up to `offset`, or as far as its rate allows."""
        items = int(min(offset - record.sent, self._cap.allowance(record.name, record.budget.usual_items)))
        self._cap.charge(record.name, items)
        return replace(record, sent=record.sent + items)

    def _held_record(self, lane: int, fence: int, holder: str | None) -> LaneRecord | None:
        if lane >= len(self._records):
            raise LazyDataError(f"there is no lane {lane}")
        self._expire(lane, time.monotonic())
        record = self._records[lane]
        return record if (record.fence, record.holder) == (fence, holder) else None

    def _expire_all(self) -> None:
        now = time.monotonic()
        for lane in list(self._terms):
            self._expire(lane, now)
        for lane, announced_at in list(self._announced_at.items()):
            if now - announced_at > self._stall_seconds and not self._records[lane].holder:  # Nobody will decide it.
                self._save(self._records[lane].announcing(None))
                del self._announced_at[lane]

    def _expire(self, lane: int, now: float) -> None:
        term = self._terms.get(lane)
        if term and (now - term.renewed > self._lease_seconds or now - term.advanced > self._stall_seconds):
            record = self._records[lane]
            _log.warning("lazydata: the lease of %r on lane %d has expired", record.name, lane)
            self._end(record, expiries=record.expiries + 1)

    def _end(self, record: LaneRecord, **changes: Any) -> None:
        unacknowledged = int(min(record.sent, self._terms.pop(record.lane).fetched)) - record.acknowledged
        repeats = record.repeats + max(unacknowledged, 0)
        self._save(*replace(record, holder=None, sent=record.acknowledged, repeats=repeats, **changes).with_made_step())

    def _save(self, record: LaneRecord, step: int | None = None) -> LaneRecord:
        if record != (before := self._records[record.lane]):
            self._ledger.stage(Change(before, record, step))
            if record.holder:
                self.speeds.add(record.holder, record.acknowledged - before.acknowledged)
            self._records[record.lane] = record
        return record


def _new_term(fetched: float) -> Term:
    now = time.monotonic()
    return Term(now, now, fetched)


def check_lead(record: LaneRecord, offset: int) -> None:
    if offset - record.acknowledged > MAX_UNACKNOWLEDGED:
        raise LazyDataError(
            f"a peer may be at most {MAX_UNACKNOWLEDGED:,} items ahead of what it has acknowledged on a lane; "
            "call loader.acknowledge() more often"
        )
