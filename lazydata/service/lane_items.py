"""The two ways in which a peer gets a lane's batches: from the server, or by reading the Hub itself."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from lazydata.base.errors import BadData, LazyDataError
from lazydata.order.budget import Budget
from lazydata.order.carryover.history import History
from lazydata.order.cutter import BatchCutter
from lazydata.order.piles import top_stage
from lazydata.order.slots import ALONE
from lazydata.order.stage import fits
from lazydata.order.versions import is_known
from lazydata.plan.changing.matching import as_stored
from lazydata.plan.changing.stored_plan import stored_plan
from lazydata.plan.fingerprint import check_fingerprint
from lazydata.plan.forms import Form
from lazydata.plan.job import Job
from lazydata.service import wire
from lazydata.service.items import Items, decode
from lazydata.service.lease_client import Lease, LeaseClient, Mark
from lazydata.tasks.layout import Layout

FETCH_ITEMS = 512
_FETCH_SECONDS = 300  # The first call on a lane may wait for a whole shuffle window to be built.


class FetchedItems:
    def __init__(self, client: LeaseClient) -> None:
        self._client = client
        try:
            self.forms = [
                Form(Layout.from_json(layout) if layout else None, task).under(client.budget)
                for layout, task in client.hello.forms
            ]
        except (KeyError, TypeError, ValueError):
            raise LazyDataError(f"the server's batches have an unknown layout; {wire.SAME_RELEASE}") from None
        for layout in {form.layout for form in self.forms if form.layout}:
            layout.prepare()

    def batches(self, lease: Lease) -> Iterator[tuple[Items, Mark]]:
        """Yield the lane's batches, each with the mark after it, until the lane is dry or the lease is over."""
        grant, offset, count = lease.grant, lease.grant.offset, 1
        while True:
            request = wire.Fetch(
                **self._client.identity, lane=grant.lane, fence=grant.fence, offset=offset, batches=count
            )
            fetched, encoded = self._client.channel.call("fetch", request, wire.Fetched, timeout=_FETCH_SECONDS)
            for items in self._decode(encoded):
                offset += len(items.data)
                yield items, (offset, lambda: None)
            lease.fault = fetched.fault
            if fetched.outcome == "lost":
                self._client.report()
            if fetched.outcome != "more":
                return
            count = max(1, min(2 * count, FETCH_ITEMS // self._client.budget.usual_items, 64))

    def _decode(self, encoded: list[pa.Buffer]) -> list[Items]:
        with suppress(ValueError):
            batches = decode(encoded)
            if all(0 <= items.sources.min() <= items.sources.max() < len(self.forms) for items in batches):
                return batches
        raise LazyDataError(f"the server sent a damaged batch; {wire.SAME_RELEASE}")

    def counts(self) -> Counter[str]:
        return Counter()

    def close(self) -> None:
        pass


class BuiltItems:
    def __init__(self, hello: wire.Hello, budget: Budget, lanes: int) -> None:
        from lazydata.recipe import from_portable

        if not is_known(hello.order):
            raise LazyDataError(f"the server's run has an unknown order version; {wire.SAME_RELEASE}")
        plan = from_portable(hello.recipe or {})._plan
        job = Job(plan, budget, hello.seed, hello.epochs, lanes=hello.lanes, order=hello.order)
        served = hello.fingerprint or {}
        self._job = job = replace(job, plan=as_stored(plan, stored_plan(served.get("plan", {})), job.order))
        job.prepare()
        history = History.from_json(hello.history) if hello.history else None
        check_fingerprint(served, job.fingerprint, "the server's run")
        self.forms = job.forms
        self._runtime = job.open(replace(job.start(ALONE), history=history), active_lanes=lanes)
        self.counts, self.close = self._runtime.counts, self._runtime.close

    def batches(self, lease: Lease) -> Iterator[tuple[Items, Mark]]:
        job, grant, offset = self._job, lease.grant, lease.grant.offset
        if not fits(top_stage(job.plan, grant.cursor), grant.cursor):
            raise LazyDataError("the server sent a cursor that does not match its recipe")
        cutter = BatchCutter(job.plan, self._runtime.lane(grant.lane), grant.cursor, job.budget)
        try:
            for chunk in cutter:
                offset += len(chunk)
                yield Items(chunk.data, chunk.keys, chunk.sources), (offset, cutter.cursor)
        except BadData as error:
            lease.fault = str(error)
