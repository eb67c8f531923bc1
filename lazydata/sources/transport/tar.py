"""The members of a tar archive as handles, read in one pass from its start."""

import io
import posixpath
import tarfile
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa

from lazydata.sources.base.files import File, Range, shown
from lazydata.sources.base.session import MB
from lazydata.sources.transport.handle import Handle, PositionedReader

_MEMORY_BYTES = 4 * MB  # A larger member is copied to a temporary file.
_MAGIC_PLACE = slice(257, 263)
HEAD_BYTES = _MAGIC_PLACE.stop


def begins_like_tar(head: bytes) -> bool:
    """Return whether a file's first `HEAD_BYTES` are a tar header. The zero bytes that pad one are in no text."""
    return head[_MAGIC_PLACE] in (b"ustar\0", b"ustar ") and b"\0" in head[: _MAGIC_PLACE.start]


def list_members(archive: Handle) -> dict[str, tuple[int, int]]:
    """Return the number and size of each file by its path. Of two with one path the later counts, as on unpacking."""
    with _open_archive(archive, ()) as tar:
        members = enumerate(_files_in(tar, archive))
        return {_path_of(member): (number, member.size) for number, member in members}


def open_members(archive: Handle, numbers: Collection[int]) -> Iterator[tuple[str, Handle]]:
    """Yield the path and a handle of each file with one of these numbers. A handle lasts until the next is taken."""
    with _open_archive(archive, [(0, archive.file.size)]) as tar:
        for number, member in enumerate(_files_in(tar, archive)):
            if number in numbers:
                stored = tar.extractfile(member)
                assert stored is not None
                with io.BytesIO() if member.size <= _MEMORY_BYTES else tempfile.TemporaryFile() as copy:
                    while copy.write(stored.read(MB)):
                        archive.session.check()
                    yield _path_of(member), _Member(archive, _path_of(member), member.size, copy)


def _path_of(member: tarfile.TarInfo) -> str:
    return posixpath.normpath(member.name).lstrip("/")


class _StrictHeader(tarfile.TarInfo):
    """A header that raises an error if it is bad, where `tarfile` would pass over it or take it for the end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from None


@contextmanager
def _open_archive(archive: Handle, ranges: Iterable[Range]) -> Iterator[tarfile.TarFile]:
    """Open an archive for one pass, and report its faults as damage.

    Reading on past zeros reaches archives that were joined with `cat`, and the checksum of a compressed one.
    """
    mode: Any = "r:*" if archive.seekable else "r|*"
    try:
        with (
            archive.inflate(ranges) as stream,
            tarfile.open(fileobj=stream, mode=mode, tarinfo=_StrictHeader, ignore_zeros=True) as tar,
        ):
            yield tar
    except tarfile.TarError as error:
        raise OSError(f"it is no sound tar archive: {error}") from None  # This is how Arrow's codecs report damage.


def _files_in(tar: tarfile.TarFile, archive: Handle) -> Iterator[tarfile.TarInfo]:
    end_of_last = 0
    while (member := tar.next()) is not None:
        archive.session.check()
        tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
        end_of_last = tar.offset
        if member.isfile():
            yield member
    if tar.offset == end_of_last:
        raise tarfile.ReadError("it lacks the zeros that mark its end")


class _Member(Handle):
    """A file of an archive. It is read from a copy, since formats open a file several times and seek in it."""

    def __init__(self, archive: Handle, path: str, size: int, copy: IO[bytes]) -> None:
        file = File(f"{shown(archive.file.location)}, member {path}", size, posixpath.basename(path))
        super().__init__(file, archive.session, archive.policy)
        self.remote = False
        self.batch_bytes = archive.batch_bytes
        self._copy = copy

    def open(self, ranges: Iterable[Range] = ()) -> pa.NativeFile:
        if isinstance(self._copy, io.BytesIO):
            return pa.BufferReader(self._copy.getvalue())
        return pa.PythonFile(_View(self._copy, self.file.size), mode="r")


class _View(PositionedReader):
    """A reader of a shared file with a position of its own, which leaves the file open when it is closed."""

    def __init__(self, shared: IO[bytes], size: int) -> None:
        super().__init__(size)
        self._shared = shared

    def read(self, size: int = -1) -> bytes:
        self._shared.seek(self._position)
        data = self._shared.read(size)
        self._position += len(data)
        return data
