"""A peer's side of its leases: taking them, keeping them alive, reporting progress and giving them back."""

import logging
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from lazydata.base.errors import Closed, LazyDataError
from lazydata.order.budget import Budget
from lazydata.service import wire
from lazydata.service.channel import Channel
from lazydata.service.wire import Mark

_log = logging.getLogger("lazydata")
_REPORT_GAP_SECONDS = 0.05  # News that comes faster than this shares a call.
_CLAIMED_SECONDS = 0.25  # A peer claims at most what it will deliver in this time, or one batch.
_AWAITED_SECONDS = 1  # While it waits for data, it keeps its claim for this long.
_BURST_BATCHES = 8
_SPARE_LANES_SECONDS = 2  # A peer with several lanes asks this often whether others wait.
_ACQUIRE_SECONDS = 60  # A call that was answered late would leave a lane unused until its lease ran out.


@dataclass(eq=False)
class Lease:
    lane: int
    fence: int
    confirmed: tuple[float, float]
    """The last call that renewed the lease was sent at this time, by both clocks."""
    delivered: Mark
    acknowledged: Mark
    allowed: int
    """The server knows that the peer may deliver up to this offset."""
    abandoned: threading.Event
    """Once this is set, nothing more is delivered, and the lease ends when all is acknowledged."""
    wanted: int = 0
    """The training loop has asked for the items up to this offset."""
    reached: int = 0
    """It has had those up to this one, though a rewind may have taken some back."""
    last: tuple[int, Literal["release", "finish"]] | None = None
    """The lease gives nothing after this offset, and ends in this way once the offset is acknowledged."""
    is_dry: bool = False
    is_over: bool = False
    fault: str | None = None
    """The lease's lane stops at the bad data that this describes."""

    @property
    def ending(self) -> Literal["release", "finish"] | None:
        if self.last and self.last[0] == self.acknowledged.offset:
            return self.last[1]
        return "release" if self.abandoned.is_set() and self.acknowledged.offset >= self.reached else None


def _now() -> tuple[float, float]:
    # The monotonic clock stands still while a laptop sleeps, and the other can be set back.
    return time.monotonic(), time.time()


class LeaseClient:
    def __init__(self, channel: Channel, name: str, batching: dict[str, int]) -> None:
        """`batching` has the options on the size of a batch that the user gave. The recipe may give the others."""
        self.channel, self._name, self._connected = channel, name, time.monotonic()
        self.hello = channel.greet()
        given = self.hello.batching | batching
        budget = Budget.checked(given.get("batch_size"), given.get("max_tokens"), given.get("pad_to_multiple_of"))
        self.budget = budget._replace(items=min(budget.items, wire.MAX_FETCH_ITEMS))
        self.gives_source_ids = bool(given.get("source_ids"))
        self.identity: dict[str, Any] = {"run": self.hello.run, "peer": secrets.token_hex(16)}
        self.granted = self.lost = 0
        self.is_crowded = False
        """Whether others waited for a lane at the last report."""
        self.has_lost_batches = False
        """Whether a lease has run out with batches that were delivered since the last acknowledgement or rewind."""
        self.is_awaited = False
        """Whether the training loop is waiting for a batch that is on its way."""
        self._leases: list[Lease] = []
        self._reporting = threading.RLock()
        self._delivering = threading.Lock()  # Keeps a report from taking back a claim that is being used.
        self._batch_items = self._ahead = self.budget.usual_items
        self._recent_items, self._recent_since = 0, time.monotonic()
        self._ahead_since = self._recent_since
        self._news = threading.Event()
        self._fault: LazyDataError | None = None
        self._heart = threading.Thread(target=self._beat, name="lazydata-heartbeat", daemon=True)
        self._heart.start()

    def acquire(
        self, abandoned: threading.Event, behind: Mark | None = None, *, is_needed: bool
    ) -> Lease | wire.Refusal:
        """Return a new lease, or the server's reason why there is none."""
        size, tokens, multiple = self.budget
        request = wire.Acquire(
            **self.identity,
            name=self._name,
            batch_size=size,
            max_tokens=tokens,
            multiple=multiple,
            behind=behind.offset if behind else None,
            epoch=behind.epoch if behind else 0,
            is_needed=is_needed,
            claim=self._ahead,
        )
        asked = _now()
        grant, _ = self.channel.call("acquire", request, wire.Grant, timeout=_ACQUIRE_SECONDS)
        if grant.outcome != "granted":
            return grant.outcome
        start = Mark(grant.offset, grant.cursor, grant.epoch)
        self._leases.append(lease := Lease(grant.lane, grant.fence, asked, start, start, grant.allowed, abandoned))
        self.granted += 1
        return lease

    def abandoned_lease(self) -> Lease | None:
        """Return the latest lease that is kept only until it is acknowledged, and whose lane has more to give."""
        kept = (lease for lease in self._leases[::-1] if lease.abandoned.is_set() and not lease.ending)
        return next((lease for lease in kept if not lease.is_dry), None)

    def deliver(self, marks: Sequence[tuple[Lease, Mark]], items: int, *, again: bool = False) -> bool:
        """Note that the training loop gets a batch that ends at `marks`. Return False if it may not have that."""
        for lease, _ in marks:
            age = max(now - then for now, then in zip(_now(), lease.confirmed, strict=True))
            if not lease.is_over and age > 0.9 * self.hello.lease_seconds:
                self.report()
        has_asked = False
        while True:
            if self._fault is not None:
                raise self._fault
            with self._delivering:
                if any(lease.is_over or (lease.abandoned.is_set() and not again) for lease, _ in marks):
                    return False
                for lease, mark in marks:
                    lease.wanted = max(lease.wanted, mark.offset)
                if all(mark.offset <= lease.allowed for lease, mark in marks):
                    for lease, mark in marks:
                        lease.delivered, lease.reached = mark, max(lease.reached, mark.offset)
                    self._batch_items, self._recent_items = items, self._recent_items + items
                    self._news.set()
                    return True
            if has_asked and self.channel.stopped.wait(_CLAIMED_SECONDS):  # The server caps this peer's rate.
                raise Closed("the loader was closed")
            self.report()
            has_asked = True

    def acknowledge(self) -> None:
        """Mark all that was delivered as trained on. The next report tells the server."""
        self.has_lost_batches = False
        for lease in list(self._leases):
            if lease.acknowledged is not lease.delivered:
                lease.acknowledged = lease.delivered
                self._news.set()

    def rewind(self) -> None:
        """Take back the delivery of all that is not acknowledged."""
        self.has_lost_batches = False
        for lease in list(self._leases):
            lease.delivered = lease.acknowledged

    @property
    def owes_acknowledgement(self) -> bool:
        return any(lease.acknowledged is not lease.delivered for lease in list(self._leases))

    def retire(self, lease: Lease, offset: int, ending: Literal["release", "finish"]) -> None:
        lease.last = offset, ending
        self._news.set()

    def abandon(self) -> None:
        """Deliver nothing more that was fetched ahead, and give back each lane once it is acknowledged."""
        for lease in list(self._leases):
            lease.abandoned.set()
        self._news.set()

    def report_step(self, event: wire.StepEvent, number: int, *, acknowledging: bool = False) -> None:
        """Tell the server of an optimizer step, in one call with the acknowledgement of what was delivered."""
        with self._reporting:
            if acknowledging:
                self.acknowledge()
            self.report(wire.Step(event=event, number=number, connected_seconds=time.monotonic() - self._connected))

    def wait_for_report(self) -> None:
        with self._reporting:
            pass

    def report(self, step: wire.Step | None = None, *, leaving: bool = False) -> None:
        """Renew the leases and pass on the acknowledgements. Returns once the ledger has them."""
        with self._reporting:
            if not ((leases := list(self._leases)) or step):
                return
            with self._delivering:
                self._measure_pace()
                reports, asked = [self._report(lease, step, leaving) for lease in leases], _now()
            request = wire.Heartbeat(**self.identity, reports=reports, step=step)
            # On a slow link the answer may be late, but each attempt renews the leases when it arrives.
            timeout = 2 if leaving else max(self.hello.lease_seconds / 3, 1)
            renewal, _ = self.channel.call("heartbeat", request, wire.Renewal, timeout=timeout, once=leaving)
            if len(renewal.allowed) != len(leases):
                raise LazyDataError(f"the server's answer is not understood; {wire.SAME_RELEASE}")
            for index, (lease, report) in enumerate(zip(leases, reports, strict=True)):
                lease.confirmed, lease.allowed = asked, renewal.allowed[index]
                if index in renewal.lost and not report.ending:
                    self.lost += 1
                    self.has_lost_batches |= lease.delivered.offset > lease.acknowledged.offset
                    _log.warning("lazydata: the lease on lane %d has expired; taking another lane", report.lane)
                if index in renewal.lost or report.ending:
                    lease.is_over = True
                    self._leases.remove(lease)
            self.is_crowded = renewal.is_crowded
            if self.is_crowded and len(self._leases) > 1 and not all(lease.abandoned.is_set() for lease in leases):
                self.abandon()

    def _measure_pace(self) -> None:
        """Work out how many items to claim beyond those that the training loop has asked for."""
        now, recent, batch = time.monotonic(), self._recent_items, self._batch_items
        at_this_pace = int(recent * _CLAIMED_SECONDS / max(now - self._recent_since, _REPORT_GAP_SECONDS))
        as_before = recent + max(recent - _BURST_BATCHES * batch, 0)  # Only a lasting rush doubles the claim.
        needed = min(max(min(at_this_pace, as_before), batch), wire.MAX_UNACKNOWLEDGED)
        # Neither a moment between two reports nor a short wait for data shows that the loop has slowed down.
        kept_for = _AWAITED_SECONDS if self.is_awaited else _REPORT_GAP_SECONDS
        if needed >= self._ahead or now - self._ahead_since >= kept_for:
            self._ahead, self._ahead_since = needed, now
        self._recent_items, self._recent_since = 0, now
        if self._ahead > self._batch_items:
            self._news.set()  # If the loop pauses, the next report takes the claim back.

    def _report(self, lease: Lease, step: wire.Step | None, leaving: bool) -> wire.Report:
        ending = lease.ending or ("release" if leaving else None)
        claim = max(lease.wanted, lease.delivered.offset) + (0 if lease.abandoned.is_set() else self._ahead)
        claim = min(claim, lease.last[0]) if lease.last else claim
        lease.allowed, reads = min(lease.allowed, claim), self.hello.recipe is not None
        return wire.Report(
            lane=lease.lane,
            fence=lease.fence,
            delivered=lease.delivered.offset,
            acknowledged=lease.acknowledged.offset,
            claim=claim,
            cursor=lease.acknowledged.cursor if reads else None,
            epoch=lease.acknowledged.epoch,
            announced=lease.delivered[1:] if reads and step else (None, 0),
            ending=ending,
            fault=lease.fault and lease.fault[: wire.MAX_FAULT_CHARACTERS],
        )

    def stop(self) -> None:
        self.channel.stopped.set()
        self._news.set()

    def leave(self) -> None:
        """Give the lanes back. If the server cannot be told, their leases run out."""
        self.stop()
        if self._heart is not threading.current_thread():
            self._heart.join(2)
        if not self._heart.is_alive():
            with suppress(LazyDataError):
                self.report(leaving=True)
        self.channel.close()

    def _beat(self) -> None:
        usual = min(self.hello.lease_seconds / 4, self.channel.most_silent_seconds)
        while not self.channel.stopped.wait(_REPORT_GAP_SECONDS):
            self._news.wait(min(usual, _SPARE_LANES_SECONDS) if len(self._leases) > 1 else usual)
            self._news.clear()
            if self.channel.stopped.is_set():
                return
            try:
                self.report()
            except Closed:
                return
            except LazyDataError as error:
                self._fault = error
                return
