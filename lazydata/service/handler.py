"""What the server does for each call, apart from the network."""

import json
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from lazydata.base.errors import BadData, LazyDataError, RunChanged
from lazydata.order.budget import Budget
from lazydata.order.carryover.history import History
from lazydata.order.stages.shuffle import USUAL_WINDOW
from lazydata.plan.forms import require_instances
from lazydata.recipe import load, portable
from lazydata.service import wire
from lazydata.service.builders import Builders, is_full
from lazydata.service.coverage import Coverage
from lazydata.service.items import Items
from lazydata.service.leases import Leases, check_lead
from lazydata.service.ledger import Ledger, digest
from lazydata.service.records import Announcement, LaneRecord, Progress
from lazydata.service.runs import Run, Settings
from lazydata.service.status import run_status
from lazydata.service.vetting import vetted_mark
from lazydata.stream import Stream

_EXPECTED_PEERS = 16


class CallHandler:
    """Answers calls from any thread. `account` is the name on the caller's own token, if it has one."""

    def __init__(self, served: Stream | str | os.PathLike[str], ledger: Ledger, settings: Settings) -> None:
        stream = served if isinstance(served, Stream) else load(served)
        handed_out = portable(Path(served)) if settings.peers_read and not isinstance(served, Stream) else None
        run = Run.of(stream, ledger, settings)
        self._job, self._history = job, history = run.job, run.position.history
        self._ledger, self._settings = ledger, settings
        with ExitStack() as on_failure:
            self._runtime = job.open(run.position, active_lanes=min(settings.lanes, _EXPECTED_PEERS))
            on_failure.callback(self._runtime.close)
            if not settings.peers_read:
                run.try_data(self._runtime)
            run.record()
            on_failure.pop_all()
        self._run_id = f"{ledger.run_id}-{ledger.rollbacks}" if ledger.rollbacks else ledger.run_id
        history = history and History(history.changes[-1:], history.pasts)
        self.hello = wire.Hello(
            protocol=wire.PROTOCOL,
            release=wire.RELEASE,
            run=f"{self._run_id}.{history.count}" if history else self._run_id,
            lease_seconds=settings.lease_seconds,
            turn_items=settings.turn_items,
            turn_seconds=settings.turn_seconds,
            lanes=settings.lanes,
            seed=settings.seed,
            epochs=settings.epochs,
            labels=job.labels,
            forms=[(layout.to_json() if layout else None, task) for layout, task, _ in job.forms],
            runs_on=[number for number, form in enumerate(job.forms) if form.runs_on],
            info=job.info(),
            recipe=handed_out,
            fingerprint=handed_out and job.fingerprint,
            order=run.position.order,
            history=json.loads(history.text()) if handed_out and history else None,
            batching=stream._batching,
            receipt=run.receipt,
        )
        self._builders = Builders(job.plan, self._runtime, settings.memory_mb << 20)
        self._coverage = Coverage(job, self._runtime)
        self._leases = Leases(
            ledger,
            settings.lanes,
            lease_seconds=settings.lease_seconds,
            stall_seconds=settings.stall_seconds,
            max_rate=settings.max_rate,
            peers_read=settings.peers_read,
        )

    def close(self) -> None:
        self._builders.close()
        self._runtime.close()

    def acquire(self, request: wire.Acquire, account: str | None) -> wire.Grant:
        holder = self._holder(request)
        require_instances(Budget(request.batch_size, request.max_tokens, request.multiple), self._job.forms)
        named = request.model_copy(update={"name": account or request.name})
        grant = self._leases.acquire(named, holder, f"token {account}" if account else holder)
        self._ledger.commit()
        return grant

    def heartbeat(self, request: wire.Heartbeat) -> wire.Renewal:
        holder = self._holder(request)
        leases = [self._leases.renew(report.lane, report.fence, holder) for report in request.reports]
        for lease, report in zip(leases, request.reports, strict=True):
            if lease and report.fault and self._settings.peers_read:
                self._leases.note_fault(report.lane, f"{lease[0].name} reports: {report.fault}")
        if request.step:
            self._leases.decide(request.step, holder)
        allowed = [
            lease and self._settle(*lease, report, request.step)
            for lease, report in zip(leases, request.reports, strict=True)
        ]
        self._ledger.commit()
        lost = [index for index, offset in enumerate(allowed) if offset is None]
        return wire.Renewal(lost=lost, allowed=[offset or 0 for offset in allowed], is_crowded=self._leases.is_crowded)

    def fetch(self, request: wire.Fetch) -> tuple[wire.Fetched, list[Items]]:
        if self._settings.peers_read:
            raise LazyDataError("this server hands out its recipe and builds nothing")
        if (lease := self._leases.renew(request.lane, request.fence, self._holder(request))) is None:
            return wire.Fetched(outcome="lost"), []
        record, fetched = lease
        if not record.acknowledged <= request.offset <= fetched:
            raise LazyDataError(f"offset {request.offset} is outside what was sent and not yet acknowledged")
        if (items := request.batches * record.budget.usual_items) > wire.MAX_FETCH_ITEMS:
            raise LazyDataError(f"one call fetches at most {wire.MAX_FETCH_ITEMS} items")
        check_lead(record, request.offset + items)
        self._builders.trim(lambda: self._leases.current()[1])
        build = partial(
            self._builders.builder(record.lane).pieces, record, request.offset, request.batches, request.room
        )
        pieces, fault = self._builders.in_turn(build)
        if fault:
            self._leases.note_fault(record.lane, fault)
        if not self._leases.note_fetched(record, pieces[-1].after.offset if pieces else request.offset):
            return wire.Fetched(outcome="lost"), []
        reply = wire.Fetched(outcome="dry", fault=fault, notes=[piece.note for piece in pieces])
        if is_full(pieces, request.batches):
            reply.outcome = "epoch" if pieces[-1].ends_epoch else "more"
            reply.turn_items = self._turn_items(record.lane, pieces[-1].after)
        return reply, [piece.items for piece in pieces]

    def status(self) -> dict[str, Any]:
        mode = {"mode": "recipe" if self._settings.peers_read else "instances"}
        changes = {"changes": self._history.changes} if self._history else {}
        return mode | run_status(self._leases, self._ledger, self._coverage) | changes

    def _turn_items(self, lane: int, mark: wire.Mark) -> int:
        shortest = USUAL_WINDOW if self._builders.is_tight else 1  # A lane that was closed makes its window again.
        level = self._coverage.turn_items(lane, mark, self._leases.peer_count)
        return int(min(max(level, shortest), self._settings.turn_items))

    def _holder(self, request: wire.Acquire | wire.Heartbeat | wire.Fetch) -> str:
        if request.run != self.hello.run and request.run.partition(".")[0] == self._run_id:
            raise RunChanged("the server's recipe has changed; connect again")
        if request.run != self.hello.run:
            raise LazyDataError(
                "the server now runs with another ledger, or its run was rolled back; "
                "load the model from which the run goes on, and connect again"
            )
        return digest(request.peer)

    def _settle(self, record: LaneRecord, fetched: float, report: wire.Report, step: wire.Step | None) -> int | None:
        """Check and apply a report. Return how far the peer may deliver, or None if the lease is no longer its own."""
        possible = record.acknowledged + (wire.MAX_CLAIM if self._settings.peers_read else wire.MAX_UNACKNOWLEDGED)
        if not report.acknowledged <= report.delivered <= min(fetched, possible):
            raise LazyDataError(f"a report on lane {record.lane} claims more than was sent or delivered")
        report.claim, coming = min(report.claim, possible), None
        try:
            progress = self._progress(record, wire.Mark(report.acknowledged, report.cursor, report.epoch))
            if step and step.event == "announced" and report.delivered > report.acknowledged:
                ahead = self._progress(record, wire.Mark(report.delivered, *report.announced))
                coming = ahead and Announcement(step.number, ahead)
            if report.ending == "finish" and not self._may_finish(record, report):
                raise LazyDataError(self._leases.faults().get(record.lane) or f"lane {record.lane} is not at its end")
        except BadData as error:
            # After a restart the reported batches are built again, and the data may have changed meanwhile.
            self._leases.note_fault(record.lane, str(error))
            self._leases.settle(record, report.model_copy(update={"ending": "release"}), None, None, None)
            return None
        made = step.number if step and step.event == "made" else None
        return self._leases.settle(record, report, progress, made, coming)

    def _progress(self, record: LaneRecord, claimed: wire.Mark) -> Progress | None:
        """Return the place to which a peer would move its lane, or None if that moves nothing."""
        if claimed.offset <= record.acknowledged:
            return None
        if self._settings.peers_read:
            mark = vetted_mark(self._job, self._runtime.lane(record.lane), record, claimed)
        else:
            mark = self._builders.builder(record.lane).mark(record, claimed.offset)
        return Progress(mark.offset, json.dumps(mark.cursor), mark.epoch, self._coverage.places(mark.cursor))

    def _may_finish(self, record: LaneRecord, report: wire.Report) -> bool:
        if self._job.epochs is None or report.acknowledged < report.delivered:
            return False
        if self._settings.peers_read:
            return True
        return self._builders.builder(record.lane).pieces(record, report.acknowledged, 1, None) == ([], None)
