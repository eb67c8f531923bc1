"""The run that a server goes on with: a new one, the ledger's, or the ledger's with a changed recipe."""

import json
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from lazydata.base.errors import BadData, LazyDataError, whole_number
from lazydata.order.budget import Budget
from lazydata.order.carryover.history import History
from lazydata.order.lane import Runtime
from lazydata.order.slots import ALONE, LanePosition, Position
from lazydata.order.stages.read import source_cursors
from lazydata.order.versions import NEWEST_ORDER
from lazydata.plan.changing.resuming import WORDS, Wording, resumed
from lazydata.plan.job import Job
from lazydata.plan.receipt import MOST_LANES, common_fields
from lazydata.plan.state import dump
from lazydata.service.ledger import ORDER_KEY, Ledger
from lazydata.service.records import LaneRecord
from lazydata.sources.formats.damage import Damage
from lazydata.stream import Stream


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `lazydata serve` that do not concern the network."""

    lanes: int = 64
    seed: int = 0
    epochs: int | None = None
    order: int | None = None
    peers_read: bool = False
    lease_seconds: float = 30
    stall_seconds: float = 3600
    turn_items: int = 50_000
    turn_seconds: float = 600
    max_rate: float | None = None
    memory_mb: int = 2048
    allow: Sequence[str] = ()

    def __post_init__(self) -> None:
        if whole_number("lanes", self.lanes) > MOST_LANES:
            raise LazyDataError(f"a server may have up to {MOST_LANES:,} lanes")
        whole_number("memory_mb", self.memory_mb)
        whole_number("turn_items", self.turn_items)
        least = {"lease_seconds": 1, "stall_seconds": 1, "turn_seconds": 0, "max_rate": 0.001}
        for name, value in vars(self).items():
            is_usable = name not in least or (isinstance(value, int | float) and value >= least[name])
            if not is_usable and (name, value) != ("max_rate", None):
                raise LazyDataError(f"{name}={value!r} is not usable; pass a number of at least {least[name]}")


@dataclass(frozen=True)
class Run:
    """A run as it would go on. Only `record` writes to the ledger, which alone has the lanes' later progress."""

    ledger: Ledger
    job: Job
    position: Position
    changed_lanes: list[LaneRecord]
    """The lanes' new records, if the recipe differs from the ledger's."""
    receipt: dict[str, Any]
    """What all receipts of the run have in common."""

    @classmethod
    def of(cls, stream: Stream, ledger: Ledger, settings: Settings) -> "Run":
        order = NEWEST_ORDER if ledger.order else settings.order or NEWEST_ORDER  # A stored run brings its own.
        job = Job.checked(
            stream._plan, Budget(1), seed=settings.seed, epochs=settings.epochs, lanes=settings.lanes, order=order
        )
        job, position, lanes = (
            _resume_run(job, ledger, settings.allow) if ledger.has_run else (job, job.start(ALONE), [])
        )
        job.prepare()
        return cls(ledger, job, position, lanes, common_fields(stream._plan, job, position))

    def try_data(self, runtime: Runtime) -> None:
        """Meet the faults that would stop every lane, so that they stop the server before any peer has joined.

        Those are a bad line in a source that is held in memory, and in a new run a wrong column. Any other damage is
        left to the lane that meets it.
        """
        for read, lane, _ in source_cursors(self.job.plan, runtime.lane(0), None):
            if fault := read.fault_in_memory(lane):
                raise BadData(f"{fault}. The server holds this source in memory, so every lane would stop there")
        if not self.ledger.has_run:
            with suppress(Damage):
                self.job.has_item(runtime)

    def record(self) -> None:
        position = self.position
        notes = {"sources": self.job.source_arguments, "history": position.history and position.history.text()}
        fingerprint = self.job.fingerprint | {"lanes": len(position.places), ORDER_KEY: position.order}
        kept = {name: text for name, text in notes.items() if text}
        self.ledger.record(fingerprint, kept, json.dumps(self.receipt), self.changed_lanes)


def proposed_change(stream: Stream, ledger: Ledger, settings: Settings) -> dict[str, Any] | None:
    """Return the entry that the stream would add to the ledger's changes, or None if it is the ledger's own."""
    words = [word for word in WORDS if word != "repeats" or word in settings.allow]
    run = Run.of(stream, ledger, replace(settings, allow=words))
    if not settings.peers_read:
        with closing(run.job.open(run.position, active_lanes=1)) as runtime:
            run.try_data(runtime)
    return run.position.history.changes[-1] if run.changed_lanes and run.position.history else None


def _resume_run(job: Job, ledger: Ledger, allow: Sequence[str]) -> tuple[Job, Position, list[LaneRecord]]:
    """Resume the ledger as a state with batches of one item. Also return the lanes' records, if they change."""
    fingerprint, notes = ledger.fingerprint, ledger.notes
    records = [record.with_made_step()[0] for record in ledger.lanes(fingerprint.pop("lanes"))]
    order = fingerprint.pop(ORDER_KEY)
    history = History.from_json(json.loads(notes["history"])) if "history" in notes else None
    places = [LanePosition(record.lane, 0, record.cursor) for record in records]
    before = Position(places, order, slot=sum(record.acknowledged for record in records), history=history)
    wording = Wording(
        f"the ledger {ledger.path}",
        lambda words: f"pass {' '.join(f'--allow {word}' for word in words)} to go on with the change",
        "delete it or pass --ledger to start anew",
    )
    state = dump(before, fingerprint=json.dumps(fingerprint), budget=job.budget, sources=notes.get("sources", ""))
    job, position = resumed(job, state, allow, wording=wording)
    position.history = position.history and position.history.summed()
    if position.history is None or position.history.count == (history.count if history else 0):
        return job, position, []
    return job, position, [_record_after_change(records, position, lane) for lane in range(len(position.places))]


def _record_after_change(records: list[LaneRecord], position: Position, lane: int) -> LaneRecord:
    """Return a lane's record after a change, which ends its lease as if that had expired.

    The lanes that one lane is split into share its count of items, so totals stay as they were.
    """
    child, parent = divmod(lane, len(records))
    old, siblings = records[parent], len(range(parent, len(position.places), len(records)))
    items = len(range(child, old.acknowledged, siblings))
    new = LaneRecord(lane, items, position.places[lane].cursor_json(), sent=items, fence=old.fence + 1)
    repeats = old.repeats + max(old.sent - old.acknowledged, 0)
    return new if child else replace(new, repeats=repeats, expiries=old.expiries)
