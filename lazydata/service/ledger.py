"""The server's SQLite file: the run's identity, each lane's progress and lease, the steps, and the peers."""

import hashlib
import json
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import filelock

from lazydata.base.errors import LazyDataError
from lazydata.legacy import flat_keys
from lazydata.order.versions import is_known
from lazydata.service.records import Change, LaneRecord

LEDGER_VERSION = 3
ORDER_KEY = "order version"
_APPLICATION_ID = 0x4C5A4454
_STEP_ENTRIES, _PEERS_LISTED = 500_000, 2000

# A new ledger begins with these, and gains its other tables and columns as one of an earlier format does.
_FIRST_TABLES = f"""
BEGIN;
CREATE TABLE run (id TEXT NOT NULL, recipe TEXT NOT NULL);
CREATE TABLE lanes (lane INTEGER PRIMARY KEY);
CREATE TABLE tokens (digest TEXT PRIMARY KEY, name TEXT NOT NULL, revoked INTEGER NOT NULL DEFAULT 0);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {LEDGER_VERSION};
COMMIT;
"""
_LATER_TABLES = (
    "notes (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "peers (name TEXT PRIMARY KEY, acknowledged INTEGER, repeats INTEGER, expiries INTEGER, last_seen REAL)",
    # What the receipts of the run have in common, anew after each change of its recipe.
    "runs (number INTEGER PRIMARY KEY, receipt TEXT NOT NULL)",
    # The items that were acknowledged with a step's number, and the lane's progress before them. If they were
    # announced and then confirmed by another peer, the entry may be written long after its step.
    "steps (id INTEGER PRIMARY KEY, step INTEGER, run INTEGER, name TEXT, lane INTEGER, items INTEGER, budget TEXT,"
    " progress TEXT, is_confirmed INTEGER)",
)
_ADD_STEPS = """
INSERT INTO steps (run, step, name, lane, items, budget, progress, is_confirmed)
SELECT (SELECT MAX(number) FROM runs), * FROM ({})
"""
_ADD_TO_PEERS = """
INSERT INTO peers {} ON CONFLICT (name) DO UPDATE SET
    acknowledged = acknowledged + excluded.acknowledged, repeats = repeats + excluded.repeats,
    expiries = expiries + excluded.expiries,
    last_seen = CASE WHEN excluded.expiries THEN last_seen ELSE excluded.last_seen END
"""


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Ledger:
    """What is committed survives the death of the process and the loss of power."""

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self.path, self._lock = path, threading.RLock()
        self._staged: list[Change] = []
        self._committing = threading.Condition()
        self._is_committing, self._committed = False, 0
        try:
            place = f"{path.absolute().as_uri()}?mode={'rw' if read_only else 'rwc'}"  # A reader undoes a crash.
            self._db = sqlite3.connect(place, timeout=30, isolation_level=None, check_same_thread=False, uri=True)
        except sqlite3.Error as error:
            raise LazyDataError(f"cannot open the ledger {path}: {error}; check its folder") from error
        self.query(f"PRAGMA query_only = {read_only}")
        if not (self.query("SELECT name FROM sqlite_master") or read_only):
            self._db.executescript(_FIRST_TABLES)
        if self.query("PRAGMA application_id") != [(_APPLICATION_ID,)]:
            raise LazyDataError(f"{path} is not a lazydata ledger; name another file with --ledger")
        if self.version not in (*flat_keys.FORMATS, LEDGER_VERSION):
            raise LazyDataError(f"the ledger {path} has version {self.version}; upgrade lazydata to open it")
        if not read_only:  # The write-ahead log of earlier formats needs shared memory, which a network's disk lacks.
            self.query("PRAGMA journal_mode = DELETE")
            self.query("PRAGMA synchronous = FULL")

    @classmethod
    def existing(cls, path: Path, *, read_only: bool = False) -> "Ledger":
        if not path.exists():
            raise LazyDataError(f"there is no ledger at {path}; the server names its ledger when it starts")
        return cls(path, read_only=read_only)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextmanager
    def sole_use(self) -> Iterator[None]:
        """Keep servers away from the ledger."""
        lock = filelock.FileLock(f"{self.path.resolve()}.lock", blocking=False, thread_local=False)
        try:
            held = lock.acquire()
        except filelock.Timeout:
            raise LazyDataError(f"another server is using the ledger {self.path}; stop it first") from None
        with held:
            yield

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make the queries in the block all at once or not at all."""
        with self._lock, self._db:
            self.query("BEGIN IMMEDIATE")
            yield
            self.query("COMMIT")

    def query(self, statement: str, *values: Any) -> list[Any]:
        try:
            with self._lock:
                return self._db.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise LazyDataError(f"cannot use the ledger {self.path}: {error}; check the file and its disk") from error

    @property
    def has_run(self) -> bool:
        return bool(self.query("SELECT id FROM run"))

    @property
    def order(self) -> int | None:
        """The order version of the recorded run, if there is one."""
        for (fingerprint,) in self.query("SELECT recipe FROM run"):
            if not is_known(order := json.loads(fingerprint).get(ORDER_KEY)):
                raise LazyDataError(f"the ledger {self.path} has order version {order!r}; upgrade lazydata to open it")
            return order
        return None

    @property
    def fingerprint(self) -> dict[str, Any]:
        """The fingerprint of the recorded run in today's format, with its "lanes" and its `ORDER_KEY`."""
        stored = json.loads(self.query("SELECT recipe FROM run")[0][0])
        if self.version not in flat_keys.FORMATS:
            return stored
        return flat_keys.fingerprint_from(stored) | {name: stored[name] for name in ("lanes", ORDER_KEY)}

    @property
    def version(self) -> int:
        return self.query("PRAGMA user_version")[0][0]

    @property
    def run_id(self) -> str:
        return self.query("SELECT id FROM run")[0][0]

    @property
    def rollbacks(self) -> int:
        return int(self.notes.get("rollbacks", 0))

    @property
    def notes(self) -> dict[str, str]:
        """Each note is JSON. They include what a state has under "sources" and "history", if anything."""
        has_notes = self.query("SELECT 1 FROM sqlite_master WHERE name = 'notes'")
        return dict(self.query("SELECT name, value FROM notes")) if has_notes else {}

    def record(
        self, fingerprint: dict[str, Any], notes: dict[str, str], receipt: str, lanes: Sequence[LaneRecord] = ()
    ) -> None:
        """Begin a run, or bring it up to date. `receipt` is what its receipts have in common."""
        with self.transaction():
            self._upgrade()
            if not self.has_run:
                self.query("INSERT INTO run VALUES (?, '')", secrets.token_hex(8))
            self.query("UPDATE run SET recipe = ?", json.dumps(fingerprint))
            if lanes or not self.query("SELECT 1 FROM runs"):
                self.query("INSERT INTO runs (receipt) VALUES (?)", receipt)
            for name, value in notes.items():
                self.query("REPLACE INTO notes VALUES (?, ?)", name, value)
            self.save(lanes)

    def _upgrade(self) -> None:
        for table in _LATER_TABLES:
            self.query(f"CREATE TABLE IF NOT EXISTS {table}")
        present = {name for _, name, *_ in self.query("PRAGMA table_info(lanes)")}
        for column in fields(LaneRecord):
            if column.name not in present:
                kind = "INTEGER" if isinstance(column.default, int) else "TEXT"
                default = "NULL" if column.default is None else repr(column.default)
                self.query(f"ALTER TABLE lanes ADD COLUMN {column.name} {kind} DEFAULT {default}")
        self.query(f"PRAGMA user_version = {LEDGER_VERSION}")

    def lanes(self, count: int) -> list[LaneRecord]:
        saved = {row[0]: LaneRecord(*row) for row in self.query("SELECT * FROM lanes")}
        return [saved.get(lane) or LaneRecord(lane) for lane in range(count)]

    def save(self, records: Iterable[LaneRecord]) -> None:
        self._add_rows("REPLACE INTO lanes {}", [list(vars(record).values()) for record in records])

    def stage(self, change: Change) -> None:
        """Have the next commit store a change. This never waits for the disk."""
        self._staged.append(change)

    def commit(self) -> None:
        """Store all that was staged. Callers that come meanwhile share the next wait for the disk."""
        with self._committing:
            needed = self._committed + len(self._staged)
            self._committing.wait_for(lambda: self._committed >= needed or not self._is_committing)
            if self._committed >= needed:
                return
            self._is_committing, changes = True, self._staged[:]
        stored = 0
        try:
            with self.transaction():
                self.store(changes)
            stored = len(changes)
        finally:
            with self._committing:
                del self._staged[:stored]
                self._is_committing, self._committed = False, self._committed + stored
                self._committing.notify_all()

    def store(self, changes: Sequence[Change]) -> None:
        """Write changes within a transaction."""
        totals, entries = [], []
        for before, after, step in changes:
            items = after.acknowledged - before.acknowledged
            if any(gains := (items, after.repeats - before.repeats, after.expiries - before.expiries)):
                totals.append([after.name, *gains, time.time()])
            if items and step is not None:
                is_confirmed = bool(before.announcement and before.announcement.is_made)
                place = map(json.dumps, (after.budget, before.progress))
                entries.append([step, after.name, after.lane, items, *place, is_confirmed])
        self.save({change.after.lane: change.after for change in changes}.values())
        self._add_rows(_ADD_TO_PEERS, totals)
        self._add_rows(_ADD_STEPS, entries)
        if entries and self.query("SELECT last_insert_rowid() % 1000")[0][0] < len(entries):
            self._forget_early_steps()

    def _add_rows(self, statement: str, rows: list[list[Any]]) -> None:
        """Run `statement` with a SELECT of `rows` in it. Row by row, each would wait for the GIL in a busy server."""
        if rows:
            values = ", ".join(f"json_extract(value, '$[{column}]')" for column in range(len(rows[0])))
            self.query(statement.format(f"SELECT {values} FROM json_each(?) WHERE true"), json.dumps(rows))

    def _forget_early_steps(self) -> None:
        early = f"FROM steps WHERE id <= (SELECT MAX(id) FROM steps) - {_STEP_ENTRIES}"
        for (step,) in self.query(f"SELECT step {early} ORDER BY id DESC LIMIT 1"):
            self.query("REPLACE INTO notes VALUES ('forgotten', ?)", str(step + 1))  # A peer may be a step ahead.
            self.query(f"DELETE {early}")

    @property
    def last_forgotten_step(self) -> int:
        """The latest step of which the ledger no longer has every entry, or -1."""
        return int(self.notes.get("forgotten", -1))

    def peer_totals(self) -> list[dict[str, Any]]:
        """Return the totals of the peers that have acknowledged most."""
        rows = self.query(f"SELECT * FROM peers ORDER BY acknowledged DESC, name LIMIT {_PEERS_LISTED}")
        names = "name", "acknowledged", "repeats", "expired_leases", "last_seen"
        return [dict(zip(names, row, strict=True)) for row in rows]

    def issue_token(self, name: str) -> str:
        """Return a new token for the peer `name`. Only its digest is kept."""
        if not (name.isprintable() and 0 < len(name) <= 100):
            raise LazyDataError("a peer's name must have 1 to 100 printable characters")
        token = secrets.token_hex(24)
        self.query("INSERT INTO tokens (digest, name) VALUES (?, ?)", digest(token), name)
        return token

    def revoke_tokens(self, name: str) -> None:
        if name not in self.token_names():
            raise LazyDataError(f"the ledger {self.path} has no token for {name!r}; see lazydata token list")
        self.query("UPDATE tokens SET revoked = 1 WHERE name = ?", name)

    def token_names(self) -> dict[str, bool]:
        """Return whether each peer that was ever given a token still has a valid one."""
        return {
            name: not revoked for name, revoked in self.query("SELECT name, MIN(revoked) FROM tokens GROUP BY name")
        }

    @property
    def has_tokens(self) -> bool:
        return bool(self.query("SELECT 1 FROM tokens LIMIT 1"))

    def owner_of(self, token: str) -> str | None:
        found = self.query("SELECT name FROM tokens WHERE digest = ? AND NOT revoked", digest(token))
        return found[0][0] if found else None
