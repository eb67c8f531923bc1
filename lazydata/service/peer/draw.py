"""Drawing batches from one lane after another, so that the lanes stay level."""

import logging
import time
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from lazydata.service.items import Items
from lazydata.service.peer.lease_client import Lease, LeaseClient
from lazydata.service.wire import Fetched, Mark, Note

_log = logging.getLogger("lazydata")


class Part(NamedTuple):
    """The items that a batch has from one lane. It has several parts only where lanes end their epochs."""

    lease: Lease
    items: Items
    note: Note
    after: Mark


Reader = Callable[[Mark, int, int | None], tuple[Fetched, list[Part]]]
"""Gives up to so many parts that follow a mark, of which the first has up to so many items."""


class Draw:
    """Gives the parts of each batch, from `lease` and those that follow it. All of them share its `abandoned`.

    It ends where the server wants lanes back before it grants another. Whoever needs the next batch starts a new one.
    """

    def __init__(self, client: LeaseClient, open_lane: Callable[[Lease], Reader], lease: Lease) -> None:
        self._client, self._open_lane, self._first = client, open_lane, lease
        self._is_overdue = lease.acknowledged is not lease.delivered  # An earlier draw has ended on this lease.
        self._abandoned, self._start = lease.abandoned, lease.delivered  # A rewind may move the lease's own mark.
        self._pending: list[Part] = []
        self._has_given = False

    def __iter__(self) -> Iterator[list[Part]]:
        lease: Lease | str = self._first
        while isinstance(lease, Lease):
            lease = yield from self._from_lane(lease)

    def _from_lane(self, lease: Lease) -> Generator[list[Part], None, Lease | str]:
        """Yield batches until the peer moves on. Return its next lease, or why it has none."""
        client, read = self._client, self._open_lane(lease)
        mark = self._start if lease is self._first else lease.delivered
        turn_start, turn_end, batches = mark.offset, time.monotonic() + client.hello.turn_seconds, 1
        while not (self._abandoned.is_set() or lease.is_over):
            reply, parts = read(mark, batches, client.budget.items - self._pending_items if self._pending else None)
            if reply.outcome == "lost":
                client.report()
            if reply.outcome == "lost" or self._abandoned.is_set():
                break
            mark = parts[-1].after if parts else mark
            yield from self._batches(parts, may_go_on=reply.outcome == "epoch")
            if reply.outcome == "dry":
                return self._after_dry_lane(lease, mark, reply.fault)
            left = turn_start + reply.turn_items - mark.offset
            if reply.outcome == "epoch" or left <= 0 or self._is_overdue or time.monotonic() > turn_end:
                following = client.acquire(self._abandoned, mark, is_needed=not self._has_given)
                if isinstance(following, Lease):
                    client.retire(lease, mark.offset, "release")
                self._is_overdue = following == "later"
                if isinstance(following, Lease) or (self._is_overdue and self._has_given):
                    return following
                turn_start, turn_end, left = mark.offset, time.monotonic() + client.hello.turn_seconds, reply.turn_items
            usual = len(parts[-1].items.keys) if client.budget.tokens else client.budget.items
            batches = 1 if self._is_overdue else -(-left // usual)
        return "abandoned"

    @property
    def _pending_items(self) -> int:
        return sum(len(part.items.keys) for part in self._pending)

    def _batches(self, parts: list[Part], *, may_go_on: bool) -> Iterator[list[Part]]:
        """Yield the batches that `parts` complete. If it `may_go_on`, the last waits for the next lane to fill it."""
        budget = self._client.budget
        for part in parts:
            if self._pending_items + len(part.items.keys) > budget.items:  # The rest of another peer's pile.
                yield self._take_pending()
            self._pending.append(part)
            if not (may_go_on and part is parts[-1] and not budget.tokens and self._pending_items < budget.items):
                yield self._take_pending()
        if self._pending and not may_go_on:
            yield self._take_pending()

    def _take_pending(self) -> list[Part]:
        batch, self._pending, self._has_given = self._pending, [], True
        return batch

    def _after_dry_lane(self, lease: Lease, end: Mark, fault: str | None) -> Lease | str:
        lease.fault, lease.is_dry = fault, True
        self._client.retire(lease, end.offset, "release" if fault else "finish")
        if fault:
            _log.warning("lazydata: leaving lane %d, which stops at bad data: %r", lease.lane, fault)
            self._client.report()
        return self._client.acquire(self._abandoned, is_needed=False)
