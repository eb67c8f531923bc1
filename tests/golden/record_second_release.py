"""Rewrites `expected/second_release.json` and its ledger. Run it against commit 0e6905b, and against no other:

    git worktree add ../second-release 0e6905b
    PYTHONPATH=../second-release python tests/golden/record_second_release.py

That is for adding a pin. A pin that fails is never mended by recording it again: users hold states like these.
"""

import sqlite3
import tempfile
from contextlib import closing
from itertools import islice
from pathlib import Path

import lazydata as ld
from golden_cases import EXPECTED, legs, state_of
from golden_corpus import corpus
from golden_second_cases import CHANGED, UNCHANGED, add_files, digest_of_tokens
from golden_service import served
from record_golden import as_text, require_release, write_ledger

RELEASE = "0e6905b"


def stop_and_sequel(loader, before=5):
    """The state after some batches, and the digest of those that follow it."""
    with loader:
        batches = iter(loader)
        list(islice(batches, before))
        return {"state": state_of(loader), "count": 25, "digest": digest_of_tokens(islice(batches, 25))}


def changed_run(before, after, allow):
    """The stop at which the run is changed, and one soon after, while the state still lists the unfinished rows."""
    [stop] = legs(before(), [5])

    def changed():
        loader = after()
        loader.load_state_dict(stop["state"], allow=allow)
        return loader

    return {
        "before": stop_and_sequel(changed(), before=0) | {"state": stop["state"]},
        "after": stop_and_sequel(changed(), before=2),
    }


def changed_ledger(ledger):
    """A peer takes 3 batches before the change and 3 after it. Returns the digest of the 60 that come next."""
    for name, flags in ("before-change", ["--lanes=1"]), ("changed", ["--lanes=1", "--allow=sources"]):
        with served(name, ledger, flags) as address, ld.connect(address, 8) as peer:
            list(islice(peer, 3))
            peer.acknowledge()
    with closing(sqlite3.connect(ledger)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)
    write_ledger(ledger, "changed")
    with served("changed", ledger, ["--lanes=1"]) as address, ld.connect(address, 8) as peer:
        return {"count": 60, "digest": digest_of_tokens(islice(peer, 60))}


def main():
    require_release(RELEASE)
    add_files()
    with tempfile.TemporaryDirectory() as scratch:
        record = {
            "unchanged": {name: stop_and_sequel(make()) for name, make in UNCHANGED.items()},
            "changed": {name: changed_run(*change) for name, change in CHANGED.items()},
            "ledger": changed_ledger(Path(scratch, "changed.ledger")),
        }
    (EXPECTED / "second_release.json").write_text(as_text(record, 3) + "\n", encoding="utf-8")
    # The state of a mix names its sources' paths, which no checksum covers.
    for path in EXPECTED / "second_release.json", EXPECTED / "ledger_changed.sql":
        path.write_text(path.read_text(encoding="utf-8").replace(str(corpus()), "/corpus"), encoding="utf-8")


if __name__ == "__main__":
    main()
