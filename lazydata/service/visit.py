"""One stay of a peer with the server: leased lanes in, collated batches out."""

import logging
import os
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazydata.errors import Closed, LazyDataError
from lazydata.feed.collate import collate
from lazydata.feed.device import Transfer
from lazydata.feed.prefetch import Prefetcher
from lazydata.service import wire
from lazydata.service.parcels import FETCH_ITEMS, Fetcher, SelfReader
from lazydata.service.tenant import Lease, Mark, Tenant

_log = logging.getLogger("lazydata")
_ASK_SECONDS = 0.5

_Leased = tuple[Lease, wire.Parcel, Mark]


class Arrival(NamedTuple):
    lease: Lease
    mark: Mark
    values: dict[str, Any]
    sources: NDArray[np.intp]
    tokens: NDArray[np.int64]
    copied: Any


class Visit:
    """Each of up to `lanes` lines has a thread that fetches or builds, and one that collates."""

    def __init__(self, tenant: Tenant, batch_size: int, *, lanes: int, wait: bool, device: Any) -> None:
        self.tenant, self._lanes, self._wait = tenant, lanes, wait
        hello = tenant.hello
        self.origin = SelfReader(hello, batch_size, lanes) if hello.recipe else Fetcher(tenant, batch_size)
        self._transfer = Transfer(device)
        self._depth = min(FETCH_ITEMS // batch_size, 64)
        self._lines: deque[tuple[Prefetcher[Arrival], Prefetcher[_Leased]]] = deque()
        self._asked = 0.0
        self._is_waiting = False
        self._closer = self._new_closer()

    def take(self) -> Arrival | None:
        """The next batch, or None when this peer has nothing more to do."""
        while True:
            if len(self._lines) < self._lanes and not self._add_line():
                return None
            if not self._lines:
                continue
            arrival = next(self._lines[0][0], None)
            if self.tenant.channel.stopped.is_set():
                raise Closed("the loader was closed")
            if arrival is None:
                for queue in self._lines.popleft():
                    queue.close()
            elif self.tenant.holds(arrival.lease):
                self._lines.rotate(-1)
                self._transfer.receive(arrival.values, arrival.copied)
                arrival.lease.delivered = arrival.mark
                return arrival

    def close(self) -> None:
        self._closer()

    def _new_closer(self) -> weakref.finalize:
        return weakref.finalize(self, _close, self.tenant, self.origin, self._lines, os.getpid())

    def _add_line(self) -> bool:
        """Start on another lane if there is one. False if there is nothing to wait for."""
        if self._lines and time.monotonic() < self._asked + _ASK_SECONDS:
            return True
        if not self._lines:
            self.tenant.report()  # Hands in the lanes that are done.
        self._asked, answer = time.monotonic(), self.tenant.acquire()
        if isinstance(answer, str):
            return bool(self._lines) or self._waits_after(answer)
        self._is_waiting = False
        leased = Prefetcher(_rotating(self.tenant, self.origin, answer), self._depth)
        self._lines.append((Prefetcher(_collated(leased, self.origin, self._transfer), self._depth), leased))
        # At exit the newest finalizer runs first, and this one must wake the threads before theirs wait for them.
        self._closer.detach()
        self._closer = self._new_closer()
        return True

    def _waits_after(self, answer: str) -> bool:
        tenant = self.tenant
        if answer == "limit":
            raise LazyDataError(
                f"this peer or its token holds {wire.MAX_LEASES} lanes, the most allowed; a lane is held until its "
                "batches are acknowledged, so call loader.acknowledge() more often"
            )
        # Two peers that each waited while owing the last acknowledgement of a lane would wait for each other.
        if answer == "finished" or (tenant.owes_acknowledgement and tenant.hello.epochs is not None):
            return False
        if not tenant.granted and not self._wait:
            raise LazyDataError(
                f"all {tenant.hello.lanes} lanes of the server are taken or finished; try again later, pass wait=True, "
                "or start the run with more --lanes"
            )
        if not self._is_waiting:
            self._is_waiting = True
            _log.warning("lazydata: every unfinished lane is taken; waiting for one to come free, or for the end")
        tenant.channel.stopped.wait(_ASK_SECONDS)
        return True


def _rotating(tenant: Tenant, origin: Fetcher | SelfReader, lease: Lease | str) -> Iterator[_Leased]:
    """Batches of one lease after another. After each turn, it changes to a free lane that is further behind."""
    hello = tenant.hello
    while isinstance(lease, Lease):
        following: Lease | str = ""
        offset = turn_start = lease.grant.offset
        turn_end = time.monotonic() + hello.turn_seconds
        for parcel, mark in origin.parcels(lease):
            if lease.is_over:
                break
            offset = mark[0]
            yield lease, parcel, mark
            if offset - turn_start >= hello.turn_items or time.monotonic() > turn_end:
                if isinstance(following := tenant.acquire(behind=offset), Lease):
                    break
                turn_start, turn_end = offset, time.monotonic() + hello.turn_seconds
        tenant.retire(lease, offset, "release" if isinstance(following, Lease) else "finish")
        lease = following if isinstance(following, Lease) else tenant.acquire()


def _collated(leased: Iterator[_Leased], origin: Fetcher | SelfReader, transfer: Transfer) -> Iterator[Arrival]:
    for lease, parcel, mark in leased:
        form = origin.forms[parcel.sources[0]]
        values = collate(parcel.data, parcel.keys, form)
        yield Arrival(lease, mark, values, parcel.sources, form.tokens(parcel.data), transfer.send(values))


def _close(tenant: Tenant, origin: Fetcher | SelfReader, lines: deque[Any], pid: int) -> None:
    if pid != os.getpid():
        return
    tenant.stop()
    origin.close()
    for collated, leased in list(lines):
        leased.close()
        collated.close()
    tenant.leave()
