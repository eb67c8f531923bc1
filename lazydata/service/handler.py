"""What the server does for each call, apart from the network."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lazydata.base.errors import BadData, LazyDataError, RunChanged
from lazydata.order.budget import Budget
from lazydata.order.carryover.history import History
from lazydata.order.checks import MARK
from lazydata.order.chunk import Cursor
from lazydata.order.piles import top_stage
from lazydata.order.slots import ALONE
from lazydata.order.stage import fits
from lazydata.order.stages.read import source_cursors
from lazydata.order.versions import NEWEST_ORDER
from lazydata.plan.forms import require_instances
from lazydata.plan.job import Job
from lazydata.recipe import load, portable
from lazydata.service import wire
from lazydata.service.builders import Builders, is_full
from lazydata.service.items import Items
from lazydata.service.leases import REMEDY, Leases, check_lead
from lazydata.service.ledger import LaneRecord, Ledger, digest
from lazydata.service.runs import take_up_run
from lazydata.sources.formats.damage import Damage

_EXPECTED_PEERS = 16


@dataclass(frozen=True, kw_only=True)
class Settings:
    lanes: int = 64
    seed: int = 0
    epochs: int | None = None
    order: int | None = None
    peers_read: bool = False
    lease_seconds: float = 30
    stall_seconds: float = 3600
    turn_items: int = 50_000
    turn_seconds: float = 600
    allow: Sequence[str] = ()


class CallHandler:
    """Answers calls from any thread. `account` is the name on the caller's own token, if it has one."""

    def __init__(self, recipe: str | os.PathLike[str], ledger: Ledger, settings: Settings) -> None:
        handed_out = portable(Path(recipe)) if settings.peers_read else None
        stream = load(recipe)
        order = NEWEST_ORDER if ledger.order else settings.order or NEWEST_ORDER  # A stored run brings its own.
        job = Job.checked(
            stream._plan, Budget(1), seed=settings.seed, epochs=settings.epochs, lanes=settings.lanes, order=order
        )
        if not (settings.peers_read or ledger.has_run):
            _try_first_item(job)
        job, position = take_up_run(job, ledger, settings.allow)
        job.prepare()
        self._job, self._settings, self._run_id, self._history = job, settings, ledger.run_id, position.history
        history = self._history and History(self._history.changes[-1:], self._history.pasts)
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
            forms=[(layout.to_json() if layout else None, task) for layout, task in job.forms],
            info=job.info(),
            recipe=handed_out,
            fingerprint=handed_out and job.fingerprint,
            order=position.order,
            history=json.loads(history.text()) if handed_out and history else None,
            batching=stream._batching,
        )
        self._runtime = job.open(position, active_lanes=min(settings.lanes, _EXPECTED_PEERS))
        self._builders = Builders(job.plan, self._runtime)
        self._leases = Leases(
            ledger, settings.lanes, lease_seconds=settings.lease_seconds, stall_seconds=settings.stall_seconds
        )

    def close(self) -> None:
        self._runtime.close()

    def acquire(self, request: wire.Acquire, account: str | None) -> wire.Grant:
        holder = self._holder(request)
        require_instances(Budget(request.batch_size, request.max_tokens, request.multiple), self._job.forms)
        named = request.model_copy(update={"name": account or request.name})
        grant = self._leases.acquire(named, holder, f"token {account}" if account else holder)
        if grant.outcome == "granted" and not self._settings.peers_read:
            self._builders.trim(self._leases.snapshot()[0])
        return grant

    def heartbeat(self, request: wire.Heartbeat) -> wire.Renewal:
        holder = self._holder(request)
        records = [self._leases.renew(report.lane, report.fence, holder) for report in request.reports]
        for record, report in zip(records, request.reports, strict=True):
            if record and report.fault and self._settings.peers_read:
                self._leases.note_fault(record.lane, f"{record.name} reports: {report.fault}")
        kept = [
            record is not None and self._settle(record, report)
            for record, report in zip(records, request.reports, strict=True)
        ]
        return wire.Renewal(lost=[index for index, is_kept in enumerate(kept) if not is_kept])

    def fetch(self, request: wire.Fetch) -> tuple[wire.Fetched, list[Items]]:
        if self._settings.peers_read:
            raise LazyDataError("this server hands out its recipe and builds nothing")
        if (record := self._leases.renew(request.lane, request.fence, self._holder(request))) is None:
            return wire.Fetched(outcome="lost"), []
        if not record.acknowledged <= request.offset <= record.sent:
            raise LazyDataError(f"offset {request.offset} is outside what was sent and not yet acknowledged")
        if (items := request.batches * record.budget.usual_items) > wire.MAX_FETCH_ITEMS:
            raise LazyDataError(f"one call fetches at most {wire.MAX_FETCH_ITEMS} items")
        check_lead(record, request.offset + items)
        chunks, fault = self._builders.builder(record.lane).batches(record, request.offset, request.batches)
        if fault:
            self._leases.note_fault(record.lane, fault)
        if not self._leases.note_sent(record, request.offset + sum(map(len, chunks))):
            return wire.Fetched(outcome="lost"), []
        outcome = wire.Fetched(outcome="more" if is_full(chunks, request.batches) else "dry", fault=fault)
        return outcome, [Items(chunk.data, chunk.keys, chunk.sources) for chunk in chunks]

    def status(self) -> dict[str, Any]:
        records, rates = self._leases.snapshot()
        silences = self._leases.silences()
        peers: dict[str | None, dict[str, Any]] = {}
        for lane, rate in rates.items():
            peer = peers.setdefault(
                records[lane].holder, {"name": records[lane].name, "lanes": [], "items_per_second": 0}
            )
            peer["lanes"].append(lane)
            peer["items_per_second"] += rate
            peer["silent_seconds"] = silences.get(lane, 0.0)
        faults = self._leases.faults()
        states = Counter(_lane_state(record, faults) for record in records)
        by_fault = {fault: sorted(lane for lane in faults if faults[lane] == fault) for fault in set(faults.values())}
        return {
            "mode": "recipe" if self._settings.peers_read else "instances",
            "lanes": {state: states[state] for state in ("leased", "free", "finished")} | states,
            "faults": [{"lanes": by_fault[fault], "error": fault, "remedy": REMEDY} for fault in sorted(by_fault)],
            "peers": list(peers.values()),
            "items_per_second": sum(rates.values()),
            "acknowledged": sum(record.acknowledged for record in records),
            "repeats": sum(record.repeats for record in records),
            "expired_leases": sum(record.expiries for record in records),
            "coverage": self._coverage(records),
        } | ({"changes": self._history.changes} if self._history else {})

    def _coverage(self, records: list[LaneRecord]) -> dict[str, dict[str, float]]:
        covered: dict[str, list[float]] = {label: [] for label in self._job.labels.values()}
        for record in records:
            lane = self._runtime.lane(record.lane)
            stored = json.loads(record.cursor)
            for read, source_lane, cursor in source_cursors(top_stage(self._job.plan, stored), lane, stored):
                if record.finished or not any(cursor):
                    epochs = float((self._job.epochs or 0) if record.finished else 0)
                else:
                    epochs = float(cursor[0])
                    with suppress(BadData):
                        epochs = read.epochs_covered(source_lane, cursor)
                covered[self._runtime.label(source_lane.path)].append(epochs)
        return {
            name: {"epochs": sum(by_lane) / len(by_lane), "slowest_lane": min(by_lane)}
            for name, by_lane in covered.items()
        }

    def _holder(self, request: wire.Acquire | wire.Heartbeat | wire.Fetch) -> str:
        if request.run != self.hello.run and request.run.partition(".")[0] == self._run_id:
            raise RunChanged("the server's recipe has changed; connect again")
        if request.run != self.hello.run:
            raise LazyDataError("the server now runs with another ledger; connect again")
        return digest(request.peer)

    def _settle(self, record: LaneRecord, report: wire.Report) -> bool:
        """Check and apply a report, and return whether the lease was still the peer's."""
        try:
            cursor = self._checked_cursor(record, report)
        except BadData as error:
            # After a restart the reported batches are built again, and the data may have changed meanwhile.
            self._leases.note_fault(record.lane, str(error))
            release = report.model_copy(update={"acknowledged": record.acknowledged, "ending": "release"})
            self._leases.settle(record, release, None)
            return False
        return self._leases.settle(record, report, cursor)

    def _checked_cursor(self, record: LaneRecord, report: wire.Report) -> Cursor:
        """Return the cursor to which a report moves its lane, or None if it moves nothing."""
        possible = record.acknowledged + wire.MAX_CLAIM if self._settings.peers_read else record.sent
        if not report.acknowledged <= report.delivered <= possible:
            raise LazyDataError(f"a report on lane {record.lane} claims more than was sent or delivered")
        if report.ending == "finish" and not self._may_finish(record, report):
            raise LazyDataError(self._leases.faults().get(record.lane) or f"lane {record.lane} is not at its end")
        if report.acknowledged <= record.acknowledged:
            return None
        if not self._settings.peers_read:
            return self._builders.builder(record.lane).cursor(record, report.acknowledged)
        return self._vetted_cursor(record, report.cursor)

    def _vetted_cursor(self, record: LaneRecord, claimed: Cursor) -> Cursor:
        """Return what to store of the cursor from a peer that reads for itself, or refuse it."""
        plan, lane, stored = self._job.plan, self._runtime.lane(record.lane), json.loads(record.cursor)
        if claimed is None or not fits(top_stage(plan, claimed), claimed):
            raise LazyDataError(f"the cursor for lane {record.lane} does not match the recipe")
        # The server cannot verify a check without reading, and a wrong one would stop the lane for every later holder.
        cursor = _without_checks(claimed)
        if _largest_number(cursor) > _largest_number(stored) + wire.MAX_CLAIM:
            raise LazyDataError(f"the cursor for lane {record.lane} is further on than one report can take it")
        before, after = (source_cursors(top_stage(plan, place), lane, place) for place in (stored, cursor))
        for (_, _, old), (_, _, new) in zip(before, after, strict=True):
            old_place, old_remainder = old[:4], old[4:]
            place, remainder = new[:4], new[4:]
            if remainder not in ([], old_remainder):
                raise LazyDataError(f"the cursor for lane {record.lane} does not match the recipe")
            is_past_end = self._job.epochs is not None and place[0] >= self._job.epochs
            if place < old_place or is_past_end:
                raise LazyDataError(f"the cursor for lane {record.lane} goes backwards or past the last epoch")
        return cursor

    def _may_finish(self, record: LaneRecord, report: wire.Report) -> bool:
        if self._job.epochs is None or report.acknowledged < max(report.delivered, record.sent):
            return False
        if self._settings.peers_read:
            return True
        return self._builders.builder(record.lane).batches(record, report.acknowledged, 1) == ([], None)


def _lane_state(record: LaneRecord, faults: dict[int, str]) -> str:
    if record.finished:
        return "finished"
    if record.holder:
        return "leased"
    return "stopped" if record.lane in faults else "free"


def _try_first_item(job: Job) -> None:
    """Build one item, so that a wrong column stops the server, and not each peer, before a ledger records it.

    A damaged file is left to the lane that meets it.
    """
    job.prepare()
    with suppress(Damage):
        job.is_empty(job.start(ALONE))


def _without_checks(cursor: Cursor) -> Cursor:
    if not isinstance(cursor, list):
        return cursor
    return [_without_checks(part) for part in cursor if not (isinstance(part, str) and part.startswith(MARK))]


def _largest_number(cursor: Cursor) -> int:
    if isinstance(cursor, list):
        return max(map(_largest_number, cursor), default=0)
    return cursor if isinstance(cursor, int) else 0
