"""Adds the pins that `expected/third_release.json` lacks, and leaves the recorded ones as they are.

A pin that fails is never mended by recording it again: users hold states like these.
"""

import json
import tempfile
from itertools import islice
from pathlib import Path

import lazydata as ld
from golden_cases import EXPECTED
from golden_corpus import corpus
from golden_second_cases import digest_of_tokens
from golden_service import served
from golden_third_cases import CHANGED, UNCHANGED, add_files
from record_golden import write_ledger
from record_second_release import changed_run, stop_and_sequel

RECORD = EXPECTED / "third_release.json"


def unchanged_run(make):
    with make() as loader:
        start = digest_of_tokens(islice(loader, 5))
    return {"start": start} | stop_and_sequel(make())


def served_run(ledger):
    """A peer takes 3 batches before a change and 3 after it, and keeps the receipt of the last one each time."""
    receipts = {}
    for step, (name, flags) in enumerate([("before-change", []), ("changed", ["--allow=sources"])], 1):
        with (
            served(name, ledger, ["--lanes=1", *flags]) as address,
            ld.connect(address, 8, acknowledge="manual", name="ada") as peer,
        ):
            *_, batch = islice(peer, 3)
            receipts[name] = {"receipt": peer.receipt(), "digest": digest_of_tokens([batch])}
            peer.acknowledge(step=step)
    write_ledger(ledger, "third")
    path = EXPECTED / "ledger_third.sql"
    path.write_text(path.read_text(encoding="utf-8").replace(str(corpus()), "/corpus"), encoding="utf-8")
    with served("changed", ledger, ["--lanes=1"]) as address, ld.connect(address, 8) as peer:
        return {"count": 60, "digest": digest_of_tokens(islice(peer, 60)), "receipts": receipts}


def main():
    add_files()
    record = json.loads(RECORD.read_text(encoding="utf-8")) if RECORD.exists() else {}
    record |= {name: unchanged_run(make) for name, make in UNCHANGED.items() if name not in record}
    record |= {
        key: changed_run(*change) for name, change in CHANGED.items() if (key := f"changed {name}") not in record
    }
    if "ledger" not in record:
        with tempfile.TemporaryDirectory() as scratch:
            record["ledger"] = served_run(Path(scratch, "run.ledger"))
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(pin, separators=(',', ':'))}" for name, pin in record.items())
    RECORD.write_text(f"{{\n{lines}\n}}\n".replace(str(corpus()), "/corpus"), encoding="utf-8")


if __name__ == "__main__":
    main()
