"""Access to the bytes of a file, wherever it is kept."""

import io
import lzma
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import islice

import pyarrow as pa

from lazydata.sources.base.cache import Cache
from lazydata.sources.base.files import File, Range, is_url, store_errors
from lazydata.sources.base.policy import Policy
from lazydata.sources.base.session import KB, Session

_MERGE_GAP = 8 * KB
_MIN_REQUEST = 64 * KB
_MOST_PIECES_AT_ONCE = 3
# Between blocks, a gap is fetched along if it is this small a part of the next block, or no dearer than a request.
_GAP_SHARE, _HEADER_BYTES = 16, KB
_noted: ContextVar["list[tuple[Handle, Range]] | None"] = ContextVar("noted", default=None)


class Handle:
    """The bytes of one file. It holds nothing open itself."""

    encoding: str | None = None
    """That of a text file which is not in UTF-8."""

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
        self.file.check_unchanged()
        return pa.OSFile(self.file.location)

    @property
    def seekable(self) -> bool:
        """Whether what `inflate` gives can seek."""
        return not (self.file.compression or self.encoding)

    def inflate(self, plan: Iterable[Range] = ()) -> pa.NativeFile:
        """Like `open`, but decompressed, and converted to UTF-8 from any other `encoding`."""
        stream = self.open(plan)
        if self.file.compression == "xz":
            stream = pa.PythonFile(lzma.LZMAFile(stream), mode="r")  # noqa: SIM115 - The caller closes it.
        elif self.file.compression:
            stream = pa.CompressedInputStream(stream, self.file.compression)
        return pa.transcoding_input_stream(stream, self.encoding, "utf-8") if self.encoding else stream

    def prefetch(self, plan: Iterable[Range]) -> None:
        """Start to fetch the beginning of what `open(plan)` would read; within `noting_hints`, only note it all."""
        if (noted := _noted.get()) is not None:
            noted += [(self, piece) for piece in self._pieces(plan)]
        else:
            self.fetch_ahead(self._pieces(plan)[:1])

    def fetch_ahead(self, pieces: Iterable[Range]) -> None:
        """Request in the background those of `pieces` that are not at hand, neighbours together."""
        session = self.session
        keys = [(self.file, piece) for piece in sorted(pieces)]
        missing = [key[1] for key in keys if key not in session.unread and key not in session.fetched]
        # Which gaps are bridged depends on timing, so a later run would miss some of them in a disk cache.
        for run in _neighbours(missing, session.request_bytes, with_gaps=self.policy.cache is None):
            request = _Request(self._download, run[0][0], max(stop for _, stop in run))
            for start, stop in run:
                session.unread.put((self.file, (start, stop)), request, stop - start + KB)
            session.read_ahead(request.send)

    def fetch(self, piece: Range) -> bytes:
        def take() -> bytes:
            request = self.session.unread.pop((self.file, piece)) or _Request(self._download, *piece)
            data = request.send() if request.done else self.session.call(request.send)
            self.session.note_use(piece[1] - piece[0])
            return data[piece[0] - request.start : piece[1] - request.start]

        return self.session.fetched.load((self.file, piece), take, len)

    def _download(self, start: int, stop: int) -> bytes:
        if self.policy.cache is None:
            return self._request(start, stop)
        from lazydata.sources.transport.disk_cache import DiskCache

        data, found = DiskCache(self.policy.cache, self.policy.cache_bytes).read(self.file, start, stop, self._request)
        self.session.count("bytes_from_cache", found)
        return data

    def _request(self, start: int, stop: int) -> bytes:
        if self.file.stored:
            store, path = self.file.stored
            return store.read(self.file, path, start, stop, self.session)
        from lazydata.sources.transport.http import HttpClient

        return self.session.client(HttpClient).read(self.file, start, stop, self.policy.patience)

    def _pieces(self, plan: Iterable[Range]) -> list[Range]:
        return _requests_for(((start, min(stop, self.file.size)) for start, stop in plan), self.session.request_bytes)


def read_metadata(file: File) -> bytes:
    """All the stored bytes of a small file."""
    with store_errors(file.location), closing(Session()) as session, Handle(file, session).open() as stored:
        return bytes(stored.read(file.size))


def _requests_for(ranges: Iterable[Range], request_bytes: int) -> list[Range]:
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


@contextmanager
def noting_hints() -> Iterator[list[tuple[Handle, Range]]]:
    """Collects the pieces that this thread's calls of `Handle.prefetch` ask for, in place of fetching them."""
    noted: list[tuple[Handle, Range]] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def _neighbours(pieces: list[Range], request_bytes: int, *, with_gaps: bool) -> list[list[Range]]:
    """Sorted pieces in runs that are worth one request each."""
    runs: list[list[Range]] = []
    for start, stop in pieces:
        gap = max((stop - start) // _GAP_SHARE, _HEADER_BYTES) if with_gaps else 0
        if runs and start <= runs[-1][-1][1] + gap and stop - runs[-1][0][0] <= request_bytes:
            runs[-1].append((start, stop))
        else:
            runs.append([(start, stop)])
    return runs


class _Request:
    """One download, made by whichever thread asks first, so that a needed one never waits in the backlog."""

    def __init__(self, download: Callable[[int, int], bytes], start: int, stop: int) -> None:
        self.start = start
        self.done = False
        self._download = partial(download, start, stop)
        self._result = Cache(stop - start)

    def send(self) -> bytes:
        data = self._result.load(None, self._download, len)
        self.done = True
        return data


class _RemoteFile(io.RawIOBase):
    def __init__(self, handle: Handle, planned: list[Range]) -> None:
        self._handle = handle
        self._planned = planned
        self._taken: set[Range] = set()
        self._hinted: set[Range] = set()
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
            self._taken.add(self._planned[after - 1])
            self._hinted.discard(self._planned[after - 1])
            self._look_ahead(after, stop)
            return self._planned[after - 1]
        return self._position, min(max(stop, self._position + _MIN_REQUEST), self._handle.file.size)

    def _look_ahead(self, first: int, stop: int) -> None:
        """Request the pieces from `first` on that fit in the window, which is wider for a read that needs more."""
        session = self._handle.session
        room = session.window_bytes - sum(end - start for start, end in self._hinted)
        wanted: list[Range] = []
        for start, end in islice(self._planned, first, None):
            if (start, end) not in self._taken and (start, end) not in self._hinted:
                needed_now = start < stop and len(self._hinted) + len(wanted) < _MOST_PIECES_AT_ONCE
                room -= end - start
                if room < 0 and not needed_now:
                    break
                wanted.append((start, end))
        self._hinted.update(wanted)
        self._handle.fetch_ahead(wanted)
