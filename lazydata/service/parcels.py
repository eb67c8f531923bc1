"""The two ways in which a peer gets a lane's batches: from the server, or by reading the Hub itself."""

from collections import Counter
from collections.abc import Iterator

import pyarrow as pa

from lazydata.errors import LazyDataError
from lazydata.feed.job import Job
from lazydata.forms import Form, forms_of
from lazydata.order.read import sources_of
from lazydata.order.stage import Lane, Run, fits
from lazydata.order.state import check_recipe
from lazydata.service import wire
from lazydata.service.tenant import Lease, Mark, Tenant
from lazydata.sources.base.session import Session
from lazydata.tasks.layout import Layout

FETCH_ITEMS = 512
_FETCH_SECONDS = 300  # The first call on a lane may wait for a whole shuffle window to be built.


class Fetcher:
    def __init__(self, tenant: Tenant, batch_size: int) -> None:
        self._tenant, self._batch_size = tenant, batch_size
        try:
            self.forms = [Form(Layout.from_json(own) if own else None, task) for own, task in tenant.hello.forms]
        except (KeyError, TypeError, ValueError):
            raise LazyDataError(f"the server's batches have an unknown layout; {wire.SAME_RELEASE}") from None
        for layout in {form.layout for form in self.forms if form.layout}:
            layout.prepare()

    def parcels(self, lease: Lease) -> Iterator[tuple[wire.Parcel, Mark]]:
        """The lane's batches, each with the mark after it, until the lane is dry or the lease is over."""
        grant, offset, batches = lease.grant, lease.grant.offset, 1
        while True:
            request = wire.Fetch(
                **self._tenant.identity, lane=grant.lane, fence=grant.fence, offset=offset, batches=batches
            )
            fetched, encoded = self._tenant.channel.call("fetch", request, wire.Fetched, timeout=_FETCH_SECONDS)
            for parcel in map(self._decode, encoded):
                offset += len(parcel.data)
                yield parcel, (offset, lambda: None)
            if fetched.outcome == "lost":
                self._tenant.report()
            if fetched.outcome != "more":
                return
            batches = max(1, min(2 * batches, FETCH_ITEMS // self._batch_size, 64))

    def _decode(self, encoded: pa.Buffer) -> wire.Parcel:
        try:
            parcel = wire.Parcel.decode(encoded)
            sound = len(parcel.data) == len(parcel.keys) == len(parcel.sources)
            if sound and 0 <= parcel.sources.min() <= parcel.sources.max() < len(self.forms):
                return parcel
        except (pa.ArrowException, OSError, KeyError, TypeError, ValueError, StopIteration):
            pass
        raise LazyDataError(f"the server sent a damaged batch; {wire.SAME_RELEASE}")

    def counts(self) -> Counter[str]:
        return Counter()

    def close(self) -> None:
        pass


class SelfReader:
    def __init__(self, hello: wire.Hello, batch_size: int, lanes: int) -> None:
        from lazydata.recipe import from_portable

        self._hello = hello
        self._job = job = Job(from_portable(hello.recipe or {})._plan, batch_size, hello.seed, hello.epochs)
        job.prepare()
        check_recipe(hello.fingerprint or {}, job.recipe, "the server's run")
        self.forms = forms_of(job.plan)
        sources = sources_of(job.plan)
        self._run = Run(sources, Session(open_blocks=lanes * len(sources)))
        self._counts: dict[int, Counter[str]] = {}

    def parcels(self, lease: Lease) -> Iterator[tuple[wire.Parcel, Mark]]:
        job, grant, offset = self._job, lease.grant, lease.grant.offset
        if not fits(job.plan, grant.cursor):
            raise LazyDataError("the server sent a cursor that does not match its recipe")
        counts = self._counts.setdefault(grant.lane, Counter())
        lane = Lane(self._run, grant.lane, self._hello.lanes, job.key(0), job.epochs, counts=counts)
        tap = job.plan.open(lane, grant.cursor)
        while (chunk := tap.take(job.batch_size)) is not None:
            offset += len(chunk)
            yield wire.Parcel.of(chunk), (offset, tap.cursor)

    def counts(self) -> Counter[str]:
        return self._run.counts(list(self._counts.values()))

    def close(self) -> None:
        self._run.close()
