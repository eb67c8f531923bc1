"""Adds the pins that `expected/third_release.json` lacks, and leaves the recorded ones as they are.

A pin that fails is never mended by recording it again: users hold states like these.
"""

import json
import re
import shutil
import tempfile
from itertools import islice
from pathlib import Path

import lazydata as ld
from golden_cases import EXPECTED, rows, tokenizer
from golden_corpus import STORED, corpus
from golden_second_cases import digest_of_tokens
from golden_service import served
from golden_surface import arguments, flags, public
from golden_third_cases import CHANGED, UNCHANGED, add_files
from lazydata.export import export_tokens
from record_golden import COMMANDS, as_text, write_ledger
from record_second_release import changed_run, stop_and_sequel

RECORD = EXPECTED / "third_release.json"
SURFACE = EXPECTED / "surface_third.json"
PEER_METHODS = "acknowledge", "announce", "rewind", "receipt", "stats", "close"


def unchanged_run(make):
    with make() as loader:
        start = digest_of_tokens(islice(loader, 5))
    return {"start": start} | stop_and_sequel(make())


def served_run(ledger):
    """A peer takes 3 batches before a change and 3 after it, and keeps the receipt of the last one each time."""
    receipts = {}
    for step, (name, allowing) in enumerate([("before-change", []), ("changed", ["--allow=sources"])], 1):
        with (
            served(name, ledger, ["--lanes=1", *allowing]) as address,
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


def surface():
    """The arguments of all that the API page lists, and the flags of every command."""
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
    names = [f"lazydata:{name}" for name in re.findall(r"`ld\.([\w.]+)\(", page)]
    for module, members in re.findall(r"^\| \[`(lazydata[\w.]+)`.*\| (`.*) \|$", page, re.MULTILINE):
        names += [f"{module}:{member}" for member in re.findall(r"`(\w+)`", members)]
    names += [f"lazydata.service.peer.client:RemoteLoader.{name}" for name in PEER_METHODS]
    names.remove("lazydata.export:Exported")  # Users do not construct it.
    commands = [*COMMANDS, "snapshot", "rollback"]
    return {
        "names": {name: arguments(public(name)) for name in names},
        "commands": {f"lazydata {command}".strip(): flags(command) for command in commands},
    }


def main():
    if not (STORED / "store-3").exists():
        export_tokens(rows("wiki.jsonl").take(60), tokenizer("wordpiece"), STORED / "store-3")
        shutil.copytree(STORED / "store-3", corpus() / "store-3")
    if not SURFACE.exists():
        SURFACE.write_text(as_text(surface(), 2) + "\n", encoding="utf-8")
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
