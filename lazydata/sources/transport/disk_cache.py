"""Fetched bytes kept in a folder that any number of processes share.

An entry is a file named `<start>-<stop>` that holds that range of a remote file, then a checksum. A read takes what the
entries cover and fetches the gaps, so it does not matter how the earlier reads were cut.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock

from lazydata.sources.base.files import File, Range, is_http, shown
from lazydata.sources.base.names import format_of
from lazydata.sources.base.session import KB, MB

_log = logging.getLogger("lazydata")

# An entry is verified whole, so none crosses a multiple of this.
_ENTRY_BYTES = MB
# Each stretch of a file has its own folder, which keeps listings short.
_FOLDER_BYTES = 64 * MB
_DISK_BLOCK_BYTES = 4 * KB
_CHECKSUM_BYTES = 4
# Eviction lists the whole cache, so it makes room for many entries at a time.
_FULL_AFTER_EVICTION = 0.9
_LOCK_SECONDS = 10.0
_FOLDER_NAME = re.compile(r"[0-9a-f]{32}-\d+")
_ENTRY_NAME = re.compile(r"(\d+)-(\d+)")
_AT_A_COMMIT = re.compile(r"/resolve/[0-9a-f]{40}/")
# The query parameters with which S3, Google Cloud Storage, CloudFront and Azure sign a URL.
_SIGNING = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid|access_token"
    r"|sig|s[eprtv]|spr|sk(oid|tid|[tesv]))=",
    re.IGNORECASE,
)


class DiskCache:
    """A folder of fetched ranges, which holds nothing open.

    Reading takes no lock; writers take turns. Trouble with the folder only costs a fetch.
    """

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int) -> None:
        # What is evicted is in a folder of its own, apart from anything else that the user keeps there.
        self._root = Path(os.path.expanduser(folder), "ranges-v1")
        self._max_bytes = max_bytes

    def read(self, file: File, start: int, stop: int, fetch: Callable[[int, int], bytes]) -> tuple[bytes, int]:
        """Return the bytes of a range, and how many of them came from the disk. `fetch` is called for each gap."""
        key = _key(file)
        if key is None:
            _warn_once("a server tells no ETag or modification time, so its files are not kept in the disk cache")
            return fetch(start, stop), 0
        parts = []
        position = start
        bytes_from_disk = 0
        for first, data in [*self._cached_parts(key, start, stop), (stop, b"")]:
            if position < first:
                parts.append(fetch(position, first))
                self._keep(key, position, parts[-1])
            parts.append(data)
            position = first + len(data)
            bytes_from_disk += len(data)
        return b"".join(parts), bytes_from_disk

    def _cached_parts(self, key: str, start: int, stop: int) -> Iterator[tuple[int, bytes]]:
        """Yield the sound bytes within a range, with their offsets, in order and without overlap."""
        for stretch in range(start // _FOLDER_BYTES, (stop - 1) // _FOLDER_BYTES + 1):
            folder = self._root / f"{key}-{stretch}"
            for first, last in sorted(_entries(folder), key=lambda entry: (entry[0], -entry[1])):
                if max(first, start) < min(last, stop) and (data := _load(folder / f"{first}-{last}", last - first)):
                    yield max(first, start), data[max(0, start - first) : stop - first]
                    start = last

    def _keep(self, key: str, start: int, data: bytes) -> None:
        """Store `data` as the entries from byte `start` on. A failure to write is only logged."""
        stop = start + len(data)
        cuts = [start, *range(start - start % _ENTRY_BYTES + _ENTRY_BYTES, stop, _ENTRY_BYTES), stop]
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self._root / "lock").acquire(timeout=_LOCK_SECONDS, poll_interval=0.005):
                for first, last in pairwise(cuts):
                    path = self._root / f"{key}-{first // _FOLDER_BYTES}" / f"{first}-{last}"
                    if not path.exists() and self._reserve(_size_on_disk(last - first + _CHECKSUM_BYTES)):
                        self._write(path, memoryview(data)[first - start : last - start])
        except OSError as error:
            cause = error.strerror or "another process does not let go of it"
            _warn_once(f"cannot write to the disk cache {shown(str(self._root.parent))}: {cause}; reading goes on")

    def _write(self, path: Path, data: memoryview) -> None:
        # With one name for all writers, the next one clears away what a killed one left.
        unfinished = self._root / "unfinished"
        try:
            with unfinished.open("wb") as stream:
                stream.write(data)
                stream.write(_checksum(path, data))
            path.parent.mkdir(exist_ok=True)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _reserve(self, size: int) -> bool:
        """Count `size` bytes as used before they are written, so that the count is never too low."""
        if size > self._max_bytes:
            return False
        path = self._root / "used"
        path.touch()
        count = _load(path, 8)
        used = int.from_bytes(count) if count else None
        if used is None or used + size > self._max_bytes:
            used = self._evict(min(int(self._max_bytes * _FULL_AFTER_EVICTION), self._max_bytes - size))
        if used + size > self._max_bytes:
            return False
        count = (used + size).to_bytes(8)
        with path.open("r+b") as stream:
            stream.write(count + _checksum(path, count))
            stream.truncate()
        return True

    def _evict(self, target: int) -> int:
        """Remove what was used longest ago until at most `target` bytes are left. Returns how many are."""
        folders = [folder for folder in self._root.iterdir() if _FOLDER_NAME.fullmatch(folder.name)]
        entries = []
        for folder in folders:
            for first, last in _entries(folder):
                with contextlib.suppress(FileNotFoundError):  # Another process has found it damaged.
                    status = os.stat(path := f"{folder}/{first}-{last}")
                    entries.append((status.st_mtime_ns, _size_on_disk(status.st_size), path))
        used = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if used <= target:
                break
            with contextlib.suppress(PermissionError):  # Windows keeps a file that someone is reading.
                Path(path).unlink(missing_ok=True)
                used -= size
        for folder in folders:
            with contextlib.suppress(OSError):  # Only the empty ones go.
                folder.rmdir()
        return used


def _key(file: File) -> str | None:
    """Return a name for this version of the file, whatever credentials reach it.

    The result is None if the file's versions cannot be told apart.
    """
    if not (file.version or _AT_A_COMMIT.search(file.resolver or file.location)):
        return None
    # Any other parameter may choose the file. So may a `token`, unless the path names a data file.
    query = [
        parameter
        for parameter in (urlsplit(file.location).query.split("&") if is_http(file.location) else [])
        if parameter and not _SIGNING.match(parameter)
        if not (parameter.startswith("token=") and format_of(file.name))
    ]
    location = shown(file.resolver or file.location)
    identity = [location, query, file.stored and file.stored[0].address, file.size, file.version]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]


def _entries(folder: Path) -> list[Range]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [(int(match[1]), int(match[2])) for match in map(_ENTRY_NAME.fullmatch, names) if match]


def _load(path: Path, size: int) -> bytes | None:
    """Return the `size` bytes in a file, which is marked as used. None if it is gone or damaged."""
    try:
        with path.open("rb") as stream:
            data, checksum = stream.read(min(size, _ENTRY_BYTES)), stream.read(_CHECKSUM_BYTES)
    except OSError:
        return None
    sound = len(data) == size and checksum == _checksum(path, data)
    with contextlib.suppress(OSError):  # The folder may be read-only.
        if sound:
            os.utime(path)
        elif _ENTRY_NAME.fullmatch(path.name):
            path.unlink()
    return data if sound else None


def _checksum(path: Path, data: bytes | memoryview) -> bytes:
    """Return a checksum of `data` and of its file's name, so that bytes in the wrong place count as damage."""
    return zlib.crc32(data, zlib.crc32(f"{path.parent.name}/{path.name}".encode())).to_bytes(_CHECKSUM_BYTES)


def _size_on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES


@lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    _log.warning("%s", message)
