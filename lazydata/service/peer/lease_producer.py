"""The producer of the service's client: leased lanes in, collated batches out."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lazydata.base.errors import Closed, LazyDataError
from lazydata.base.values.schemas import of_one_schema
from lazydata.feed.collate import Batch, Collator
from lazydata.feed.producer import Prefetcher, Producer
from lazydata.feed.stats import Stats
from lazydata.service import wire
from lazydata.service.peer.draw import Draw, Part
from lazydata.service.peer.fetched import FetchedItems, usual_batches_ahead
from lazydata.service.peer.lease_client import LeaseClient

_log = logging.getLogger("lazydata")
_ASK_SECONDS = 0.5


class NoLaneFree(Exception):
    """A peer that may idle has no batch for now."""


class _Pipeline(NamedTuple):
    abandoned: threading.Event
    drawn: Prefetcher[list[Part]]
    collated: Prefetcher[tuple[list[Part], Batch]]


class LeaseProducer(Producer):
    """Draws on up to `lanes` lanes in turn. Each has a thread that fetches or builds, and one that collates."""

    def __init__(self, client: LeaseClient, stats: Stats, *, lanes: int, wait: bool, idle: bool, device: Any) -> None:
        self.client, self._lanes, self._wait, self._idle = client, lanes, wait, idle
        if client.hello.recipe:
            from lazydata.service.peer.built import BuiltItems

            self._items: FetchedItems | BuiltItems = BuiltItems(client.hello, client.budget, lanes)
        else:
            self._items = FetchedItems(client)
        self._collator = Collator(self._items.forms, device, source_ids=client.gives_source_ids)
        self._active: deque[_Pipeline] = deque()
        self._delivered: deque[list[Part]] = deque()  # Those that may not be acknowledged.
        self._rewound: deque[list[Part]] = deque()
        self._asked = 0.0
        self._waiting_since: float | None = None
        self.latest: list[Part] = []
        """The parts of the batch that was delivered last."""
        stats.attach(counts := partial(_counts, client, self._items.counts))
        super().__init__(
            interrupt=[client.stop, self._items.close], finish=[client.leave, partial(stats.detach, counts)]
        )

    def take(self) -> Batch | None:
        """Return the next batch, or None when this peer has nothing more to do."""
        while self._rewound:
            if self._deliver(self._rewound[0], again=True):
                return self._received(_collate(self._collator, self._rewound.popleft()))
            self._start_afresh()
        while True:
            if len(self._active) < self._lanes and not self._add_lane():
                return None
            if not self._active:
                continue
            pipeline = self._active[0]
            made = None if pipeline.abandoned.is_set() else self._next_of(pipeline)
            if self.client.channel.stopped.is_set():
                raise Closed("the loader was closed")
            if made is not None and self._deliver(made[0]):
                self._active.rotate(-1)
                return self._received(made[1])
            self._end(self._active.popleft())

    def rewind(self) -> None:
        """Have `take` give the unacknowledged batches again."""
        self._forget_acknowledged()
        self._rewound.extendleft(reversed(self._delivered))
        self._delivered.clear()
        self.client.rewind()

    def _next_of(self, pipeline: _Pipeline) -> tuple[list[Part], Batch] | None:
        self.client.is_awaited = True
        try:
            return next(pipeline.collated, None)
        finally:
            self.client.is_awaited = False

    def _deliver(self, parts: list[Part], *, again: bool = False) -> bool:
        marks, items = [(part.lease, part.after) for part in parts], sum(len(part.items.keys) for part in parts)
        if not self.client.deliver(marks, items, again=again):
            return False
        self._forget_acknowledged()
        self._delivered.append(parts)
        self.latest = parts
        return True

    def _received(self, batch: Batch) -> Batch:
        self._collator.transfer.receive(batch.values, batch.copied)
        return batch

    def _forget_acknowledged(self) -> None:
        while self._delivered and all(
            part.after.offset <= part.lease.acknowledged.offset or part.lease.is_over for part in self._delivered[0]
        ):
            self._delivered.popleft()

    def _start_afresh(self) -> None:
        """Drop all that was not delivered, as it follows a batch that has gone to another peer."""
        self.client.abandon()
        for parts in self._rewound:
            for part in parts:
                part.lease.reached = part.lease.delivered.offset
        self._rewound.clear()

    def _end(self, pipeline: _Pipeline) -> None:
        pipeline.abandoned.set()
        self.stop(pipeline.collated)
        self.stop(pipeline.drawn)

    def _add_lane(self) -> bool:
        """Start on another lane if there is one. Return False if there is nothing to wait for."""
        client, abandoned = self.client, threading.Event()
        if self._active and (client.is_crowded or time.monotonic() < self._asked + _ASK_SECONDS):
            return True
        client.report()  # Hands in the lanes that are done.
        self._asked, kept = time.monotonic(), client.abandoned_lease()
        answer = client.acquire(abandoned, kept.delivered if kept else None, is_needed=True)
        if isinstance(answer, str) and kept:
            answer, kept.abandoned, kept.last = kept, abandoned, None
        if isinstance(answer, str):
            return bool(self._active) or self._waits_after(answer)
        self._waiting_since = None
        items, usual = self._items, usual_batches_ahead(client.budget)
        drawn = self.start(Draw(client, items.open, answer), lambda: items.batches_ahead, _size)
        collated = self.start(_collate_each(drawn, self._collator), usual, lambda made: made[1].nbytes)
        self._active.append(_Pipeline(abandoned, drawn, collated))
        return True

    def _waits_after(self, answer: str) -> bool:
        client = self.client
        if answer == "limit":
            raise LazyDataError(
                f"this peer or its token holds {wire.MAX_LEASES} lanes, the most allowed; a lane is held until its "
                "batches are acknowledged, so call loader.acknowledge() more often"
            )
        # Two peers that each waited while owing the last acknowledgement of a lane would wait for each other.
        is_in_last_step = client.owes_acknowledgement and client.hello.epochs is not None
        if answer == "finished" and not client.granted:
            _log.warning("lazydata: the server's run has ended, so there is no batch; a new run needs a new ledger")
        if answer == "finished" or (is_in_last_step and (answer != "lapsing" or self._idle)):
            return False
        if self._idle:
            raise NoLaneFree
        waited = time.monotonic() - (self._waiting_since or time.monotonic())
        if not (client.granted or self._wait or (answer in ("soon", "lapsing") and waited < client.channel.patience)):
            raise LazyDataError(
                f"all {client.hello.lanes} lanes of the server are taken or finished; try again later, pass wait=True, "
                "or start the run with more --lanes"
            )
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
            _log.warning("lazydata: every unfinished lane is taken; waiting for one to come free, or for the end")
        client.channel.stopped.wait(_ASK_SECONDS)
        return True


def _size(parts: list[Part]) -> int:
    return sum(part.items.data.nbytes for part in parts)


def _collate(collator: Collator, parts: list[Part]) -> Batch:
    if len(parts) == 1:
        return collator.collate(*parts[0].items)
    data, keys, sources = zip(*(part.items for part in parts), strict=True)
    return collator.collate(pa.concat_batches(of_one_schema(data)), np.concatenate(keys), np.concatenate(sources))


def _collate_each(drawn: Iterator[list[Part]], collator: Collator) -> Iterator[tuple[list[Part], Batch]]:
    for parts in drawn:
        yield parts, _collate(collator, parts)


def _counts(client: LeaseClient, of_items: Callable[[], Counter[str]]) -> Counter[str]:
    return of_items() + Counter({"leases.granted": client.granted, "leases.lost": client.lost})
