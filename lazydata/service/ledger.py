"""The server's SQLite file: the run's identity, each lane's progress and lease, and the peers' tokens."""

import hashlib
import json
import secrets
import sqlite3
import threading
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.legacy import flat_keys
from lazydata.order.budget import Budget
from lazydata.order.versions import is_known

LEDGER_VERSION = 3
ORDER_KEY = "order version"
_APPLICATION_ID = 0x4C5A4454

_SCHEMA = f"""
BEGIN;
CREATE TABLE run (id TEXT NOT NULL, recipe TEXT NOT NULL);
CREATE TABLE lanes (
    lane INTEGER PRIMARY KEY, acknowledged INTEGER NOT NULL, cursor TEXT NOT NULL, sent INTEGER NOT NULL,
    repeats INTEGER NOT NULL, expiries INTEGER NOT NULL, finished INTEGER NOT NULL, fence INTEGER NOT NULL,
    holder TEXT, account TEXT NOT NULL, name TEXT NOT NULL, batch_size INTEGER NOT NULL,
    max_tokens INTEGER NOT NULL, multiple INTEGER NOT NULL
);
CREATE TABLE tokens (digest TEXT PRIMARY KEY, name TEXT NOT NULL, revoked INTEGER NOT NULL DEFAULT 0);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {LEDGER_VERSION};
COMMIT;
"""


@dataclass(frozen=True)
class LaneRecord:
    lane: int
    acknowledged: int = 0
    cursor: str = "null"
    """This is the cursor after the acknowledged items, as JSON."""
    sent: int = 0
    """The present holder may have got as far as this offset."""
    repeats: int = 0
    expiries: int = 0
    finished: bool = False
    fence: int = 0
    """The fence grows with each grant, so that calls under an earlier lease can be told apart."""
    holder: str | None = None
    account: str = ""
    """The lease counts against this account's limit of leases."""
    name: str = ""
    batch_size: int = 1
    max_tokens: int = 0
    multiple: int = 1

    @property
    def budget(self) -> Budget:
        """The budget of the latest holder's batches."""
        return Budget(self.batch_size, self.max_tokens, self.multiple)


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Ledger:
    """Every write is committed before it returns, and survives the death of the process."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.RLock()
        try:
            self._db = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
        except sqlite3.Error as error:
            raise LazyDataError(f"cannot open the ledger {path}: {error}; check its folder") from error
        if not self._query("SELECT name FROM sqlite_master"):
            self._db.executescript(_SCHEMA)
        if self._query("PRAGMA application_id") != [(_APPLICATION_ID,)]:
            raise LazyDataError(f"{path} is not a lazydata ledger; name another file with --ledger")
        if self._version not in (*flat_keys.FORMATS, LEDGER_VERSION):
            raise LazyDataError(f"the ledger {path} has version {self._version}; upgrade lazydata to open it")
        self._query("PRAGMA journal_mode = WAL")
        self._query("PRAGMA synchronous = NORMAL")

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @property
    def has_run(self) -> bool:
        return bool(self._query("SELECT id FROM run"))

    @property
    def order(self) -> int | None:
        """The order version of the recorded run, if there is one."""
        for (fingerprint,) in self._query("SELECT recipe FROM run"):
            if not is_known(order := json.loads(fingerprint).get(ORDER_KEY)):
                raise LazyDataError(f"the ledger {self.path} has order version {order!r}; upgrade lazydata to open it")
            return order
        return None

    @property
    def fingerprint(self) -> dict[str, Any]:
        """The fingerprint of the recorded run in today's format, with its "lanes" and its `ORDER_KEY`."""
        stored = json.loads(self._query("SELECT recipe FROM run")[0][0])
        if self._version not in flat_keys.FORMATS:
            return stored
        return flat_keys.fingerprint_from(stored) | {name: stored[name] for name in ("lanes", ORDER_KEY)}

    @property
    def _version(self) -> int:
        return self._query("PRAGMA user_version")[0][0]

    @property
    def run_id(self) -> str:
        return self._query("SELECT id FROM run")[0][0]

    @property
    def notes(self) -> dict[str, str]:
        """The notes are what a state has under "sources" and "history", if anything, each as JSON."""
        has_notes = self._query("SELECT 1 FROM sqlite_master WHERE name = 'notes'")
        return dict(self._query("SELECT name, value FROM notes")) if has_notes else {}

    def record(self, fingerprint: dict[str, Any], notes: dict[str, str], lanes: Sequence[LaneRecord] = ()) -> None:
        """Begin a run, or bring it up to date, all at once or not at all."""
        with self._lock, self._db:
            self._query("BEGIN IMMEDIATE")
            if not self.has_run:
                self._query("INSERT INTO run VALUES (?, '')", secrets.token_hex(8))
            self._query("UPDATE run SET recipe = ?", json.dumps(fingerprint))
            for name, value in notes.items():
                self._query("CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT NOT NULL)")
                self._query("REPLACE INTO notes VALUES (?, ?)", name, value)
            present = {name for _, name, *_ in self._query("PRAGMA table_info(lanes)")}
            for column in (column for column in fields(LaneRecord) if column.name not in present):
                self._query(f"ALTER TABLE lanes ADD COLUMN {column.name} INTEGER NOT NULL DEFAULT {column.default}")
            self._query(f"PRAGMA user_version = {LEDGER_VERSION}")
            for record in lanes:
                self.save(record)

    def lanes(self, count: int) -> list[LaneRecord]:
        saved = {row[0]: LaneRecord(*row) for row in self._query("SELECT * FROM lanes")}
        return [saved.get(lane) or LaneRecord(lane) for lane in range(count)]

    def save(self, record: LaneRecord) -> None:
        self._query(f"REPLACE INTO lanes VALUES ({', '.join('?' * len(fields(record)))})", *astuple(record))

    def issue_token(self, name: str) -> str:
        """Return a new token for the peer `name`. Only its digest is kept."""
        if not (name.isprintable() and 0 < len(name) <= 100):
            raise LazyDataError("a peer's name must have 1 to 100 printable characters")
        token = secrets.token_hex(24)
        self._query("INSERT INTO tokens (digest, name) VALUES (?, ?)", digest(token), name)
        return token

    def revoke_tokens(self, name: str) -> None:
        if name not in self.token_names():
            raise LazyDataError(f"the ledger {self.path} has no token for {name!r}; see lazydata token list")
        self._query("UPDATE tokens SET revoked = 1 WHERE name = ?", name)

    def token_names(self) -> dict[str, bool]:
        """Return whether each peer that was ever given a token still has a valid one."""
        return {
            name: not revoked for name, revoked in self._query("SELECT name, MIN(revoked) FROM tokens GROUP BY name")
        }

    @property
    def has_tokens(self) -> bool:
        return bool(self._query("SELECT 1 FROM tokens LIMIT 1"))

    def owner_of(self, token: str) -> str | None:
        found = self._query("SELECT name FROM tokens WHERE digest = ? AND NOT revoked", digest(token))
        return found[0][0] if found else None

    def _query(self, statement: str, *values: Any) -> list[Any]:
        try:
            with self._lock:
                return self._db.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise LazyDataError(f"cannot use the ledger {self.path}: {error}; check the file and its disk") from error
