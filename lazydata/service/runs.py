"""The run that a server goes on with: a new one, the ledger's, or the ledger's with a changed recipe."""

import json
from collections.abc import Sequence
from dataclasses import replace

from lazydata.order.carryover.history import History
from lazydata.order.slots import ALONE, LanePosition, Position
from lazydata.plan.changing.resuming import Wording, resumed
from lazydata.plan.job import Job
from lazydata.plan.state import dump
from lazydata.service.ledger import ORDER_KEY, LaneRecord, Ledger


def take_up_run(job: Job, ledger: Ledger, allow: Sequence[str]) -> tuple[Job, Position]:
    """Return the job and its position, and record both in the ledger, which alone has the lanes' later progress."""
    records: list[LaneRecord] = []
    if ledger.has_run:
        job, position, records = _resume_run(job, ledger, allow)
    else:
        position = job.start(ALONE)
    notes = {"sources": job.source_arguments, "history": position.history and position.history.text()}
    fingerprint = job.fingerprint | {"lanes": len(position.places), ORDER_KEY: position.order}
    ledger.record(fingerprint, {name: text for name, text in notes.items() if text}, records)
    return job, position


def _resume_run(job: Job, ledger: Ledger, allow: Sequence[str]) -> tuple[Job, Position, list[LaneRecord]]:
    """Resume the ledger as a state with batches of one item. Also return the lanes' records, if they change."""
    fingerprint, notes = ledger.fingerprint, ledger.notes
    records, order = ledger.lanes(fingerprint.pop("lanes")), fingerprint.pop(ORDER_KEY)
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
