"""What `lazydata status` shows."""

import time
from collections import Counter
from typing import Any

from lazydata.service.coverage import Coverage
from lazydata.service.leases import REMEDY, Leases
from lazydata.service.ledger import Ledger
from lazydata.service.records import LaneRecord


def run_status(leases: Leases, ledger: Ledger, coverage: Coverage) -> dict[str, Any]:
    (records, terms), faults, now = leases.current(), leases.faults(), time.monotonic()
    ledger.commit()
    peers: dict[str | None, dict[str, Any]] = {}
    for lane, term in terms.items():
        peer = peers.setdefault(records[lane].holder, {"name": records[lane].name, "lanes": []})
        peer["lanes"].append(lane)
        peer["items_per_second"] = leases.speeds.of(records[lane].holder)
        peer["silent_seconds"] = max(now - term.renewed, 0)
    states = Counter(_lane_state(record, faults) for record in records)
    by_fault = {fault: sorted(lane for lane in faults if faults[lane] == fault) for fault in set(faults.values())}
    return {
        "lanes": {state: states[state] for state in ("leased", "free", "finished")} | states,
        "faults": [{"lanes": by_fault[fault], "error": fault, "remedy": REMEDY} for fault in sorted(by_fault)],
        "peers": list(peers.values()),
        "totals": ledger.peer_totals(),
        "items_per_second": sum(peer["items_per_second"] for peer in peers.values()),
        "acknowledged": sum(record.acknowledged for record in records),
        "repeats": sum(record.repeats for record in records),
        "expired_leases": sum(record.expiries for record in records),
        "coverage": coverage.report(records),
    }


def _lane_state(record: LaneRecord, faults: dict[int, str]) -> str:
    if record.finished:
        return "finished"
    if record.holder:
        return "leased"
    return "stopped" if record.lane in faults else "free"
