"""A lane's batches as a peer builds them itself, from the server's recipe."""

from dataclasses import replace

from lazydata.base.errors import BadData, LazyDataError
from lazydata.order.budget import Budget
from lazydata.order.carryover.history import History
from lazydata.order.piles import top_stage
from lazydata.order.slots import ALONE
from lazydata.order.stage import fits
from lazydata.order.versions import is_known
from lazydata.plan.changing.matching import as_stored
from lazydata.plan.changing.stored_plan import stored_plan
from lazydata.plan.fingerprint import check_fingerprint
from lazydata.plan.job import Job
from lazydata.service import wire
from lazydata.service.peer.draw import Part, Reader
from lazydata.service.peer.fetched import usual_batches_ahead
from lazydata.service.peer.lease_client import Lease
from lazydata.service.pieces import PieceCutter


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
        self.forms, self._hello = job.forms, hello
        self._runtime = job.open(replace(job.start(ALONE), history=history), active_lanes=lanes)
        self.batches_ahead = usual_batches_ahead(budget)
        self.counts, self.close = self._runtime.counts, self._runtime.close

    def open(self, lease: Lease) -> Reader:
        job, start = self._job, lease.delivered
        if not fits(top_stage(job.plan, start.cursor), start.cursor):
            raise LazyDataError("the server sent a cursor that does not match its recipe")
        lane = self._runtime.lane(lease.lane)
        cutter = PieceCutter(job.plan, lane, start, job.budget)

        def read(mark: wire.Mark, batches: int, room: int | None) -> tuple[wire.Fetched, list[Part]]:
            try:
                piece = cutter.cut(room)
            except BadData as error:
                return wire.Fetched(outcome="dry", fault=str(error)), []
            if piece is None:
                return wire.Fetched(outcome="dry"), []
            reply = wire.Fetched(outcome="epoch" if piece.ends_epoch else "more", turn_items=self._hello.turn_items)
            return reply, [Part(lease, piece.items, piece.note, piece.after)]

        return read
