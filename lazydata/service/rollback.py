"""The past of a ledger: snapshots, the batches of a step, and going back."""

import json
import math
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.service.ledger import LEDGER_VERSION, Ledger
from lazydata.service.records import Change, LaneRecord, Progress

_POSITION_TABLES = "run", "notes", "lanes", "runs", "steps"  # The tokens and the peers' totals never go back.


def write_snapshot(ledger: Ledger, path: Path) -> None:
    """Copy the ledger to `path`, without its tokens. A server may be using it."""
    _require_current(ledger)
    try:
        with TemporaryDirectory(dir=path.parent) as folder:
            ledger.query("VACUUM INTO ?", str((draft := Path(folder, "snapshot")).absolute()))
            with closing(Ledger(draft)) as copy:
                copy.query("PRAGMA secure_delete = ON")
                copy.query("DELETE FROM tokens")
            draft.replace(path)
    except OSError as error:
        raise LazyDataError(f"cannot write the snapshot {path}: {error.strerror}") from error


def undo_path(ledger: Ledger) -> Path:
    """Return where a rollback leaves a snapshot of what it replaced."""
    return ledger.path.with_name(f"{ledger.path.name}.before-rollback")


def roll_back_to_snapshot(ledger: Ledger, path: Path) -> None:
    with ledger.sole_use(), closing(Ledger.existing(path, read_only=True)) as snapshot:
        _require_current(ledger)
        _require_current(snapshot)
        if snapshot.run_id != ledger.run_id:
            raise LazyDataError(f"{path} is a snapshot of another run than that of the ledger {ledger.path}")
        tables = {table: snapshot.query(f"SELECT * FROM {table}") for table in _POSITION_TABLES}
        fence, rollbacks = max(record.fence for record in _records(ledger)), ledger.rollbacks
        write_snapshot(ledger, undo_path(ledger))
        with ledger.transaction():
            for table, rows in tables.items():
                ledger.query(f"DELETE FROM {table}")
                for row in rows:
                    ledger.query(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", *row)
            _end_leases(ledger, rollbacks + 1)
            ledger.save(replace(record, fence=fence + 1) for record in _records(ledger))


def roll_back_to_step(ledger: Ledger, step: int) -> None:
    """Take each lane back to before its items that were acknowledged with a later step."""
    with ledger.sole_use():
        _require_steps(ledger, step + 1)
        write_snapshot(ledger, undo_path(ledger))
        with ledger.transaction():
            _end_leases(ledger, ledger.rollbacks + 1)
            records, [(last_run,)] = _records(ledger), ledger.query("SELECT MAX(number) FROM runs")
            for lane, first in _first_later_entries(ledger, step).items():
                [(run, progress)] = ledger.query("SELECT run, progress FROM steps WHERE id = ?", first)
                if run < last_run:
                    raise LazyDataError(f"the recipe has changed since step {step}; roll back to an earlier snapshot")
                ledger.save(
                    [replace(records[lane], finished=False, **Progress(*json.loads(progress))._asdict()).vacated()]
                )
                ledger.query("DELETE FROM steps WHERE lane = ? AND id >= ?", lane, first)


def _end_leases(ledger: Ledger, rollbacks: int) -> None:
    """Free all lanes, keep what a made step has confirmed, and shut out the peers that are connected."""
    ledger.store([Change(record, *record.with_made_step()) for record in _records(ledger)])
    ledger.save(record.vacated() for record in _records(ledger))
    ledger.query("REPLACE INTO notes VALUES ('rollbacks', ?)", str(rollbacks))


def _first_later_entries(ledger: Ledger, step: int) -> dict[int, int]:
    """Return for each lane the entry from which on it went into later steps, if there is one.

    Whatever came once the run was two steps further is later, even if a peer that joined late counted from 0.
    Where a peer gave too high a number, the entry is the one that leaves the fewest items on the wrong side.
    """
    starts = ledger.query("SELECT MIN(id) FROM steps WHERE step > ? GROUP BY step ORDER BY step LIMIT 2", step)
    surely_later = starts[1][0] if starts[1:] and starts[0] < starts[1] else math.inf
    firsts: dict[int, int] = {}
    balance: Counter[int] = Counter()
    best: Counter[int] = Counter()
    for entry, lane, items, is_later in ledger.query(
        "SELECT id, lane, items, step > ? OR (id >= ? AND NOT is_confirmed) FROM steps ORDER BY id DESC",
        step,
        surely_later,
    ):
        balance[lane] += items if is_later else -items
        if balance[lane] >= best[lane]:
            firsts[lane], best[lane] = entry, balance[lane]
    return firsts


def acknowledged_items(ledger: Ledger) -> int:
    _require_current(ledger)
    return sum(record.acknowledged for record in _records(ledger))


def step_receipts(ledger: Ledger, step: int) -> list[dict[str, Any]]:
    """Return a receipt, with the name of its peer, for each stretch of a lane that went into a step."""
    _require_steps(ledger, step)
    found = []
    entries = "SELECT name, receipt, budget, lane, items, progress FROM steps JOIN runs ON run = number WHERE step = ?"
    for name, common, budget, lane, items, stored in ledger.query(f"{entries} ORDER BY name, id", step):
        progress = Progress(*json.loads(stored))
        part = [lane, progress.acknowledged, items, json.loads(progress.cursor), None]
        found.append(json.loads(common) | {"peer": name, "budget": json.loads(budget), "parts": [part]})
    if not found:
        [(first, last)] = ledger.query("SELECT MIN(step), MAX(step) FROM steps")
        raise LazyDataError(f"the ledger {ledger.path} has no batch of step {step}; it has steps {first} to {last}")
    return found


def _records(ledger: Ledger) -> list[LaneRecord]:
    return ledger.lanes(ledger.fingerprint["lanes"])


def _require_current(ledger: Ledger) -> None:
    if not ledger.has_run or ledger.version != LEDGER_VERSION:
        raise LazyDataError(f"no server of this release has used {ledger.path} yet; start one on it first")


def _require_steps(ledger: Ledger, first: int) -> None:
    """Refuse unless the ledger has every step from `first` on."""
    _require_current(ledger)
    if not ledger.query("SELECT 1 FROM steps LIMIT 1"):
        raise LazyDataError(
            f"the ledger {ledger.path} has no steps; peers record them with loader.acknowledge(step=...)"
        )
    if first <= (forgotten := ledger.last_forgotten_step):
        raise LazyDataError(f"the ledger {ledger.path} has only the steps after {forgotten}; use an earlier snapshot")
