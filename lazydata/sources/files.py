"""A data file, wherever it is kept, and access to its bytes."""

import io
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

from lazydata.errors import LazyDataError
from lazydata.sources.policy import Policy
from lazydata.sources.session import KB, Session

Range = tuple[int, int]
# Arrow's gzip codec reads zlib streams too.
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zlib": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_MERGE_GAP = 8 * KB
_MIN_REQUEST = 64 * KB
_PIECES_AHEAD = 2


def is_url(location: str) -> bool:
    return "://" in location


def is_http(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def shown(location: str) -> str:
    """A location as messages give it: without a password, a signed query or control characters."""
    if is_url(location):
        location = re.sub(r"://[^/]*@", "://", location)
        location = re.sub(r"(?is)(https?://[^?#]*).*", r"\1", location)
    return location if location.isprintable() else repr(location)


@dataclass(frozen=True, slots=True)
class File:
    location: str = field(repr=False)
    size: int
    name: str
    """The base name, which tells the format."""
    version: str | None = None
    """An ETag or a modification time, by which a change during the run is noticed."""
    headers: Callable[[], dict[str, str]] | None = field(default=None, compare=False, repr=False)
    """Gives the credentials for the host of `location`."""

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(os.path.splitext(self.name)[1].lower())

    def changed(self) -> LazyDataError:
        return LazyDataError(f"{shown(self.location)} changed while it was being read; restore it, or start a new run")


class Handle:
    """The bytes of one file. It holds nothing open itself."""

    def __init__(self, file: File, session: Session, policy: Policy | None = None) -> None:
        self.file = file
        self.policy = policy or Policy()
        self.session = session
        self.remote = is_url(file.location)

    def open(self, plan: Iterable[Range] = ()) -> pa.NativeFile:
        """The stored bytes, seekable. `plan` says which ranges will be read, so that they are fetched ahead.

        Read it on the calling thread only: Arrow's own threads can hang at exit when they call into Python.
        """
        if self.remote:
            return pa.PythonFile(_RemoteFile(self, self._pieces(plan)), mode="r")
        status = os.stat(self.file.location)
        if status.st_size != self.file.size:
            raise self.file.changed()
        return pa.OSFile(self.file.location)

    def inflate(self, plan: Iterable[Range] = ()) -> pa.NativeFile:
        """Like `open`, but a compressed file comes decompressed and cannot seek."""
        stored = self.open(plan)
        return pa.CompressedInputStream(stored, self.file.compression) if self.file.compression else stored

    def prefetch(self, plan: Iterable[Range]) -> None:
        """Start to fetch the beginning of what `open(plan)` would read."""
        self.fetch_ahead(self._pieces(plan)[:_PIECES_AHEAD])

    def fetch_ahead(self, pieces: Iterable[Range]) -> None:
        for piece in pieces:
            if (self.file, piece) not in self.session.fetched:
                self.session.read_ahead(partial(self.fetch, piece))

    def fetch(self, piece: Range) -> bytes:
        download = partial(self.session.call, partial(self._download, *piece))
        return self.session.fetched.load((self.file, piece), download, len)

    def _download(self, start: int, stop: int) -> bytes:
        if is_http(self.file.location):
            return self.session.http.read(self.file, start, stop)
        filesystem, path = open_filesystem(self.file.location)
        with store_errors(self.file.location):
            data = filesystem.cat_file(path, start=start, end=stop)
        self.session.count("requests")
        self.session.count("bytes_fetched", len(data))
        if len(data) != stop - start:
            raise self.file.changed()
        return data

    def _pieces(self, plan: Iterable[Range]) -> list[Range]:
        return pieces(((start, min(stop, self.file.size)) for start, stop in plan), self.session.request_bytes)


@contextmanager
def store_errors(location: str) -> Iterator[None]:
    """Names the location in whatever a file system raises; each of fsspec's has its own kinds of error."""
    try:
        yield
    except LazyDataError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise LazyDataError(
            f"cannot read {shown(location)}: {cause}; check that it exists and that you may read it"
        ) from error


def open_filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise LazyDataError(
            f"cannot open {shown(url)}: {error}. Check the URL's scheme, and install fsspec's package for it"
        ) from None


def pieces(ranges: Iterable[Range], request_bytes: int) -> list[Range]:
    """Requests that cover `ranges`: neighbours are merged, and long runs are cut evenly near `request_bytes`."""
    runs: list[list[int]] = []
    for start, stop in sorted(ranges):
        if runs and start <= runs[-1][1] + _MERGE_GAP:
            runs[-1][1] = max(runs[-1][1], stop)
        elif start < stop:
            runs.append([start, stop])
    cut = []
    for start, stop in runs:
        count = max(1, round((stop - start) / request_bytes))
        cut += [(start + (stop - start) * i // count, start + (stop - start) * (i + 1) // count) for i in range(count)]
    return cut


class _RemoteFile(io.RawIOBase):
    def __init__(self, handle: Handle, planned: list[Range]) -> None:
        self._handle = handle
        self._planned = planned
        self._position = 0
        self._start, self._data = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._handle.file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = self._handle.file.size if size < 0 else min(self._position + size, self._handle.file.size)
        parts = []
        while self._position < stop:
            if not 0 <= self._position - self._start < len(self._data):
                piece = self._next_piece(stop)
                self._start, self._data = piece[0], self._handle.fetch(piece)
            parts.append(memoryview(self._data)[self._position - self._start : stop - self._start])
            self._position += len(parts[-1])
        return b"".join(parts)

    def _next_piece(self, stop: int) -> Range:
        after = bisect_right(self._planned, self._position, key=lambda piece: piece[0])
        if after and self._position < self._planned[after - 1][1]:
            self._handle.fetch_ahead(self._planned[after : after + _PIECES_AHEAD])
            return self._planned[after - 1]
        return self._position, min(max(stop, self._position + _MIN_REQUEST), self._handle.file.size)
