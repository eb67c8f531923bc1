"""What takes long to work out about a tokenizer, kept on disk for later processes.

An entry is a ZIP of plain arrays, whose checksums are checked. Its name digests all that it rests on, the code
included, so none is ever out of date or needs a migration. The folder may be emptied at any time.
"""

import hashlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from lazydata.text.backend import VERSION

Entry = dict[str, Any]
"""What one file of the cache holds. Each value is an array or fits in JSON."""
FOLDER_VARIABLE = "LAZYDATA_TOKENIZER_CACHE"
_MOST_BYTES = 1 << 30
_PLAIN = "json"
_HERE = Path(__file__).parent
# Taken now, since an upgrade may replace the files while this process runs.
_CODE = hashlib.sha256(
    b"".join(map(Path.read_bytes, sorted([*_HERE.rglob("*.py"), *_HERE.parent.glob("base/machine.py")])))
)


def _folder() -> Path | None:
    """Return the cache's folder, or None if the cache is turned off."""
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lazydata", "tokenizers")
    location = os.environ.get(FOLDER_VARIABLE, usual)
    return Path(os.path.expanduser(location)) if location else None


def is_writable() -> bool:
    with suppress(OSError):
        if folder := _folder():
            folder.mkdir(parents=True, exist_ok=True)
            return os.access(folder, os.W_OK)
    return False


def path_for(*key: object) -> Path | None:
    """Return the path of the entry for `key`, or None if the cache is turned off."""
    identity = repr((_CODE.hexdigest(), VERSION, sys.version_info[:2], key))
    folder = _folder()
    return folder and folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.lazydata.npz"


def read(path: Path | None) -> Entry | None:
    """Return the entry at `path`, or None if it is missing or damaged."""
    if path is None:
        return None
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            entry = dict(arrays)
        return json.loads(entry.pop(_PLAIN).tobytes()) | entry
    except Exception:  # zipfile and NumPy have many types for a damaged file, which is simply made again.
        return None


def write(path: Path | None, entry: Entry) -> None:
    """Store `entry` at `path`, and keep the cache within its size. A folder that cannot be written only costs time."""
    if path is None or not is_writable():
        return
    arrays: Entry = {name: value for name, value in entry.items() if isinstance(value, np.ndarray)}
    plain = json.dumps({name: value for name, value in entry.items() if name not in arrays})
    arrays[_PLAIN] = np.frombuffer(plain.encode(), np.uint8)
    draft = path.with_name(f"{uuid4().hex}.lazydata.npz")
    with suppress(OSError):
        try:
            np.savez(draft, **arrays)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        _remove_oldest(path.parent)


def _remove_oldest(folder: Path) -> None:
    """Keep the newest entries that fit in the cache's size, and remove the others."""
    stats = {path: path.stat() for path in folder.glob("*.lazydata.npz")}
    total_bytes = 0
    for path in sorted(stats, key=lambda path: -stats[path].st_mtime):
        total_bytes += stats[path].st_size
        if total_bytes > _MOST_BYTES:
            path.unlink()
