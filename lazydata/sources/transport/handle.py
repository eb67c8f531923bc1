"""Access to the bytes of a file, wherever it is kept."""

import io
import lzma
import os
import re
import zipfile
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import closing
from functools import cached_property
from itertools import islice
from typing import IO

import pyarrow as pa

from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import File, Range, is_url, shown, store_errors, zip_remedy
from lazydata.sources.base.policy import Policy
from lazydata.sources.base.session import KB, MB, Session
from lazydata.sources.transport.download import Downloader
from lazydata.sources.transport.gzip_stream import GzipStream
from lazydata.sources.transport.read_ahead import ReadAhead, Wanted

_MIN_REQUEST = 64 * KB
_CODEC_BYTES: dict[str | None, int] = {"bz2": 4 * MB, "xz": 8 * MB}
_ZSTD_BUFFER_BYTES = MB // 2
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class Handle:
    """The bytes of one file. It holds nothing open itself."""

    encoding: str | None = None
    """The encoding of a text file which is not in UTF-8."""

    def __init__(self, file: File, session: Session, policy: Policy | None = None) -> None:
        self.file = file
        self.policy = policy or Policy()
        self.session = session
        self.remote = is_url(file.location)
        self.batch_bytes = session.batch_bytes

    def open(self, ranges: Iterable[Range] = ()) -> pa.NativeFile:
        """Return the stored bytes, seekable. `ranges` announces what will be read, so that it is fetched ahead.

        Read it on the calling thread only: Arrow's own threads can hang at exit when they call into Python.
        """
        if self.remote:
            return pa.PythonFile(_RemoteFile(Downloader(self.file, self.session, self.policy), ranges), mode="r")
        self.file.check_unchanged()
        if self.session.keeps_files_open:
            return pa.OSFile(self.file.location)
        return pa.PythonFile(_ReopenedFile(self.file), mode="r")

    @property
    def seekable(self) -> bool:
        """Whether what `inflate` gives can seek."""
        return not (self.file.compression or self.encoding)

    def inflate(self, ranges: Iterable[Range] = ()) -> pa.NativeFile:
        """Return a stream as `open` does, but decompressed, and converted to UTF-8 from any other `encoding`."""
        stream, is_stored_run = self.open(ranges), self.session.block_sizes.is_lenient
        if self.file.compression == "xz":
            stream = pa.PythonFile(lzma.LZMAFile(stream), mode="r")  # noqa: SIM115 - The caller closes it.
        elif self.file.compression == "zip":
            stream = pa.PythonFile(self._only_member(zipfile.ZipFile(stream)), mode="r")
        # Skipping gives the rows that the decoder made before it failed, and orders 1 and 2 count on Arrow's.
        elif self.file.compression == "gzip" and not (self.policy.on_error == "skip" and is_stored_run):
            stream = pa.PythonFile(GzipStream(stream, self.file.size), mode="r")
        elif self.file.compression:
            stream = pa.CompressedInputStream(stream, self.file.compression)
        return pa.transcoding_input_stream(stream, self.encoding, "utf-8") if self.encoding else stream

    def _only_member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        members = [member for member in archive.infolist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", member.filename)]
        if len(members) != 1:
            raise LazyDataError(f"{shown(self.file.location)} holds {len(members)} files; {zip_remedy(self.file)}")
        try:
            return archive.open(members[0])
        except RuntimeError as error:  # A password, or a method that Python lacks.
            raise LazyDataError(f"cannot open {shown(self.file.location)}: {str(error)!r:.200}; unpack it") from error

    @property
    def buffer_bytes(self) -> int:
        """About how much memory an open stream holds."""
        return self.codec_bytes + (self.session.request_bytes if self.remote else 0)

    @cached_property
    def codec_bytes(self) -> int:
        """The memory of a decompressor, which is mostly its window of earlier text."""
        if self.file.compression != "zstd":
            return _CODEC_BYTES.get(self.file.compression, 0)
        with self.open() as stored:
            head = stored.read(min(6, self.file.size))
        if len(head) < 6 or head[:4] != _ZSTD_MAGIC or head[4] & 0x20:  # With this bit, the window is the whole text.
            return min(8 * self.file.size, 8 * MB)
        return min(1 << 10 + (head[5] >> 3), 8 * self.file.size) + _ZSTD_BUFFER_BYTES


def read_metadata(file: File) -> bytes:
    """Return all the stored bytes of a small file."""
    with store_errors(file.location), closing(Session()) as session, Handle(file, session).open() as stored:
        return bytes(stored.read(file.size))


class PositionedReader(io.RawIOBase):
    """A file of known size whose subclass reads from `_position`, and moves it on."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position


class _ReopenedFile(PositionedReader):
    """A local file that is open only during each read, so that thousands can be read side by side."""

    def __init__(self, file: File) -> None:
        super().__init__(file.size)
        self._file = file

    def read(self, size: int = -1) -> bytes:
        with open(self._file.location, "rb") as stored:
            stored.seek(self._position)
            data = stored.read(size)
        self._file.check_unchanged()
        self._position += len(data)
        return data


class _RemoteFile(PositionedReader):
    def __init__(self, downloader: Downloader, ranges: Iterable[Range]) -> None:
        super().__init__(downloader.file.size)
        self._downloader = downloader
        self._divided = [
            Wanted(turn, downloader, byte_range) for turn, byte_range in enumerate(downloader.divide(ranges))
        ]
        self._ahead = ReadAhead(lambda: downloader.session.stream_ahead_bytes)
        downloader.session.streams.add(self)
        self._taken: set[int] = set()
        self._start, self._data = 0, b""

    def read(self, size: int = -1) -> bytes:
        stop = self._size if size < 0 else min(self._position + size, self._size)
        parts = []
        while self._position < stop:
            if not 0 <= self._position - self._start < len(self._data):
                wanted = self._next_range(stop)
                self._start, self._data = wanted[0], self._downloader.fetch(wanted)
            parts.append(memoryview(self._data)[self._position - self._start : stop - self._start])
            self._position += len(parts[-1])
        return b"".join(parts)

    def _next_range(self, stop: int) -> Range:
        """Return the range that holds the position. If it was announced, those after it are requested as well."""
        turn = bisect_right(self._divided, self._position, key=lambda wanted: wanted.range[0]) - 1
        if turn < 0 or self._position >= self._divided[turn].range[1]:
            return self._position, min(max(stop, self._position + _MIN_REQUEST), self._size)
        # Parquet reads its columns side by side, so ranges are not taken in order.
        self._taken.add(turn)
        self._ahead.pending = [wanted for wanted in self._ahead.pending if wanted.turn != turn]
        asked = self._taken | {wanted.turn for wanted in self._ahead.pending}
        self._ahead.request((wanted for wanted in islice(self._divided, turn, None) if wanted.turn not in asked), stop)
        return self._divided[turn].range
