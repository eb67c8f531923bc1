"""The producer of the service's client: leased lanes in, collated batches out."""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from lazydata.base.errors import Closed, LazyDataError
from lazydata.feed.collate import Batch, Collator
from lazydata.feed.producer import Prefetcher, Producer
from lazydata.feed.stats import Stats
from lazydata.service import wire
from lazydata.service.items import Items
from lazydata.service.lane_items import FETCH_ITEMS, BuiltItems, FetchedItems
from lazydata.service.lease_client import Lease, LeaseClient, Mark

_log = logging.getLogger("lazydata")
_ASK_SECONDS = 0.5

_Leased = tuple[Lease, Items, Mark]
_Collated = tuple[Lease, Batch, Mark]


class LeaseProducer(Producer):
    """Draws on up to `lanes` lanes in turn. Each has a thread that fetches or builds, and one that collates."""

    def __init__(self, client: LeaseClient, stats: Stats, *, lanes: int, wait: bool, device: Any) -> None:
        self.client, self._lanes, self._wait = client, lanes, wait
        hello = client.hello
        self._items = BuiltItems(hello, client.budget, lanes) if hello.recipe else FetchedItems(client)
        self._collator = Collator(self._items.forms, device)
        self._depth = min(FETCH_ITEMS // client.budget.usual_items, 64)
        self._active: deque[tuple[Prefetcher[_Leased], Prefetcher[_Collated]]] = deque()
        self._asked = 0.0
        self._is_waiting = False
        stats.attach(counts := partial(_counts, client, self._items))
        super().__init__(
            interrupt=[client.stop, self._items.close], finish=[client.leave, partial(stats.detach, counts)]
        )

    def take(self) -> Batch | None:
        """Return the next batch, or None when this peer has nothing more to do."""
        while True:
            if len(self._active) < self._lanes and not self._add_lane():
                return None
            if not self._active:
                continue
            leased, collated = self._active[0]
            made = next(collated, None)
            if self.client.channel.stopped.is_set():
                raise Closed("the loader was closed")
            if made is None:
                self._active.popleft()
                self.stop(collated)
                self.stop(leased)
            elif self.client.holds(made[0]):
                lease, batch, mark = made
                self._active.rotate(-1)
                self._collator.transfer.receive(batch.values, batch.copied)
                lease.delivered = mark
                return batch

    def _add_lane(self) -> bool:
        """Start on another lane if there is one. Return False if there is nothing to wait for."""
        if self._active and time.monotonic() < self._asked + _ASK_SECONDS:
            return True
        if not self._active:
            self.client.report()  # Hands in the lanes that are done.
        self._asked, answer = time.monotonic(), self.client.acquire()
        if isinstance(answer, str):
            return bool(self._active) or self._waits_after(answer)
        self._is_waiting = False
        leased = self.start(
            _rotate_leases(self.client, self._items, answer), self._depth, lambda made: made[1].data.nbytes
        )
        collated = self.start(_collate_batches(leased, self._collator), self._depth, lambda made: made[1].nbytes)
        self._active.append((leased, collated))
        return True

    def _waits_after(self, answer: str) -> bool:
        client = self.client
        if answer == "limit":
            raise LazyDataError(
                f"this peer or its token holds {wire.MAX_LEASES} lanes, the most allowed; a lane is held until its "
                "batches are acknowledged, so call loader.acknowledge() more often"
            )
        # Two peers that each waited while owing the last acknowledgement of a lane would wait for each other.
        if answer == "finished" or (client.owes_acknowledgement and client.hello.epochs is not None):
            return False
        if not client.granted and not self._wait:
            raise LazyDataError(
                f"all {client.hello.lanes} lanes of the server are taken or finished; try again later, pass wait=True, "
                "or start the run with more --lanes"
            )
        if not self._is_waiting:
            self._is_waiting = True
            _log.warning("lazydata: every unfinished lane is taken; waiting for one to come free, or for the end")
        client.channel.stopped.wait(_ASK_SECONDS)
        return True


def _rotate_leases(client: LeaseClient, origin: FetchedItems | BuiltItems, lease: Lease | str) -> Iterator[_Leased]:
    """Yield the batches of one lease after another, changing after each turn to a free lane further behind."""
    hello = client.hello
    while isinstance(lease, Lease):
        following: Lease | str = ""
        offset = turn_start = lease.grant.offset
        turn_end = time.monotonic() + hello.turn_seconds
        for items, mark in origin.batches(lease):
            if lease.is_over:
                break
            offset = mark[0]
            yield lease, items, mark
            if offset - turn_start >= hello.turn_items or time.monotonic() > turn_end:
                if isinstance(following := client.acquire(behind=offset), Lease):
                    break
                turn_start, turn_end = offset, time.monotonic() + hello.turn_seconds
        client.retire(lease, offset, "release" if isinstance(following, Lease) or lease.fault else "finish")
        if lease.fault:
            _log.warning("lazydata: leaving lane %d, which stops at bad data: %r", lease.grant.lane, lease.fault)
            client.report()
        lease = following if isinstance(following, Lease) else client.acquire()


def _collate_batches(leased: Iterator[_Leased], collator: Collator) -> Iterator[_Collated]:
    for lease, items, mark in leased:
        yield lease, collator.collate(*items), mark


def _counts(client: LeaseClient, origin: FetchedItems | BuiltItems) -> Counter[str]:
    return origin.counts() + Counter({"leases.granted": client.granted, "leases.lost": client.lost})
