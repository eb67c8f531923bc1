"""A lane's batches as the server builds and sends them."""

import time
from collections import Counter
from contextlib import suppress
from typing import Any

import pyarrow as pa

from lazydata.base.errors import LazyDataError
from lazydata.order.budget import Budget
from lazydata.plan.forms import Form
from lazydata.service import wire
from lazydata.service.items import Items, decode
from lazydata.service.peer.draw import Part, Reader
from lazydata.service.peer.lease_client import Lease, LeaseClient
from lazydata.tasks.layout import Layout

_FETCH_ITEMS = 512
# A loop that waits although the server answers at once is held up by the calls themselves, so those get larger.
_RUSH_ITEMS, _QUICK_SECONDS = 2048, 0.1
_TIMEOUT_SECONDS = 600  # The first call on a lane may wait for a whole shuffle window to be built.
_FETCH_SECONDS = 1  # Other answers queue up behind a fetch, so on a slow link it asks for no more than takes this long.


def usual_batches_ahead(budget: Budget) -> int:
    return max(min(_FETCH_ITEMS // budget.usual_items, 64), 1)


class FetchedItems:
    def __init__(self, client: LeaseClient) -> None:
        self._client, self._count, self._is_slow = client, 1, False
        self.batches_ahead = usual_batches_ahead(client.budget)
        """The most batches that one call asks for. As many may wait to be collated."""
        runs_on = set(client.hello.runs_on)
        try:
            self.forms = [
                Form(Layout.from_json(layout).deferring() if layout else None, task, n in runs_on).under(client.budget)
                for n, (layout, task) in enumerate(client.hello.forms)
            ]
        except (KeyError, TypeError, ValueError):
            raise LazyDataError(f"the server's batches have an unknown layout; {wire.SAME_RELEASE}") from None

    def open(self, lease: Lease) -> Reader:
        return lambda mark, batches, room: self._fetch(lease, mark, min(batches, self._count), room)

    def _fetch(self, lease: Lease, mark: wire.Mark, count: int, room: int | None) -> tuple[wire.Fetched, list[Part]]:
        if self._is_slow:
            self._client.wait_for_report()
        place: dict[str, Any] = {"lane": lease.lane, "fence": lease.fence, "offset": mark.offset}
        request, started = wire.Fetch(**self._client.identity, **place, batches=count, room=room), time.monotonic()
        reply, encoded = self._client.channel.call("fetch", request, wire.Fetched, timeout=_TIMEOUT_SECONDS)
        seconds = max(time.monotonic() - started, 1e-3)
        self._is_slow = seconds > _FETCH_SECONDS
        budget, is_rushed = self._client.budget, self._client.is_awaited and seconds < _QUICK_SECONDS
        self.batches_ahead = max(_RUSH_ITEMS // budget.usual_items, 1) if is_rushed else usual_batches_ahead(budget)
        self._count = max(min(int(count * _FETCH_SECONDS / seconds), 2 * self._count, self.batches_ahead), 1)
        parts = []
        for items, note in zip(self._decode(encoded, len(reply.notes)), reply.notes, strict=True):
            mark = wire.Mark(mark.offset + len(items.keys), None, note.epoch)
            parts.append(Part(lease, items, note, mark))
        return reply, parts

    def _decode(self, encoded: list[pa.Buffer], count: int) -> list[Items]:
        with suppress(ValueError):
            batches = decode(encoded)
            are_known = (0 <= items.sources.min() <= items.sources.max() < len(self.forms) for items in batches)
            if len(batches) == count and all(are_known):
                return batches
        raise LazyDataError(f"the server sent a damaged batch; {wire.SAME_RELEASE}")

    def counts(self) -> Counter[str]:
        return Counter()

    def close(self) -> None:
        pass
