"""A peer's side of its leases: taking them, keeping them alive, reporting progress and giving them back."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from lazydata.base.errors import Closed, LazyDataError
from lazydata.order.budget import Budget
from lazydata.order.chunk import Cursor
from lazydata.service import wire
from lazydata.service.channel import Channel

_log = logging.getLogger("lazydata")
_REPORT_GAP_SECONDS = 0.05  # Automatic acknowledgements that come faster than this share a call.

Mark = tuple[int, Callable[[], Cursor]]
"""An offset in a lane, and the cursor there if the peer reads for itself."""


@dataclass(eq=False)
class Lease:
    grant: wire.Grant
    confirmed: tuple[float, float]
    """The last call that renewed the lease was sent at this time, by both clocks."""
    delivered: Mark
    acknowledged: Mark
    last: tuple[int, Literal["release", "finish"]] | None = None
    """The lease gives nothing after this offset, and ends in this way once the offset is acknowledged."""
    is_over: bool = False
    fault: str | None = None
    """The lease's lane stops at the bad data that this describes."""


def _now() -> tuple[float, float]:
    # The monotonic clock stands still while a laptop sleeps, and the other can be set back.
    return time.monotonic(), time.time()


class LeaseClient:
    def __init__(self, channel: Channel, name: str, batching: dict[str, int]) -> None:
        """`batching` has the options on the size of a batch that the user gave. The recipe may give the others."""
        self.channel, self._name = channel, name
        self.hello = channel.greet()
        given = self.hello.batching | batching
        budget = Budget.checked(given.get("batch_size"), given.get("max_tokens"), given.get("pad_to_multiple_of"))
        self.budget = budget._replace(items=min(budget.items, wire.MAX_FETCH_ITEMS))
        self.identity: dict[str, Any] = {"run": self.hello.run, "peer": secrets.token_hex(16)}
        self.granted = self.lost = 0
        self._leases: list[Lease] = []
        self._reporting = threading.Lock()
        self._news = threading.Event()
        self._fault: LazyDataError | None = None
        self._heart = threading.Thread(target=self._beat, name="lazydata-heartbeat", daemon=True)
        self._heart.start()

    def acquire(self, behind: int | None = None) -> Lease | str:
        """Return a new lease, or the server's reason why there is none."""
        size, tokens, multiple = self.budget
        request = wire.Acquire(
            **self.identity, name=self._name, batch_size=size, max_tokens=tokens, multiple=multiple, behind=behind
        )
        asked = _now()
        grant, _ = self.channel.call("acquire", request, wire.Grant)
        if grant.outcome != "granted":
            return grant.outcome
        start: Mark = grant.offset, lambda: None
        self._leases.append(lease := Lease(grant, asked, start, start))
        self.granted += 1
        return lease

    def holds(self, lease: Lease) -> bool:
        """Return whether the lease is still this peer's. The server is asked if it may have run out."""
        if self._fault is not None:
            raise self._fault
        age = max(now - then for now, then in zip(_now(), lease.confirmed, strict=True))
        if not lease.is_over and age > 0.9 * self.hello.lease_seconds:
            self.report()
        return not lease.is_over

    def acknowledge(self) -> None:
        """Mark all that was delivered as trained on. The next report tells the server."""
        for lease in list(self._leases):
            if lease.acknowledged is not lease.delivered:
                lease.acknowledged = lease.delivered
                self._news.set()

    @property
    def owes_acknowledgement(self) -> bool:
        return any(lease.acknowledged is not lease.delivered for lease in list(self._leases))

    def retire(self, lease: Lease, offset: int, ending: Literal["release", "finish"]) -> None:
        lease.last = offset, ending
        self._news.set()

    def report(self, *, leaving: bool = False) -> None:
        """Renew the leases and pass on the acknowledgements. Returns once the ledger has them."""
        with self._reporting:
            if not (leases := list(self._leases)):
                return
            reports, asked = [_report(lease, leaving) for lease in leases], _now()
            request = wire.Heartbeat(**self.identity, reports=reports)
            timeout = 2 if leaving else max(self.hello.lease_seconds / 2, 2)
            renewal, _ = self.channel.call("heartbeat", request, wire.Renewal, timeout=timeout, once=leaving)
            for index, (lease, report) in enumerate(zip(leases, reports, strict=True)):
                lease.confirmed = asked
                if index in renewal.lost and not report.ending:
                    self.lost += 1
                    _log.warning("lazydata: the lease on lane %d has expired; taking another lane", report.lane)
                if index in renewal.lost or report.ending:
                    lease.is_over = True
                    self._leases.remove(lease)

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
        while not self.channel.stopped.wait(_REPORT_GAP_SECONDS):
            self._news.wait(min(self.hello.lease_seconds / 4, self.channel.most_silent_seconds))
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


def _report(lease: Lease, leaving: bool) -> wire.Report:
    acknowledged, cursor = lease.acknowledged
    ending: Literal["release", "finish"] | None = "release" if leaving else None
    if lease.last and lease.last[0] == acknowledged:
        ending = lease.last[1]
    place = {"lane": lease.grant.lane, "fence": lease.grant.fence, "delivered": lease.delivered[0]}
    fault = lease.fault and lease.fault[: wire.MAX_FAULT_CHARACTERS]
    return wire.Report(**place, acknowledged=acknowledged, cursor=cursor(), ending=ending, fault=fault)
